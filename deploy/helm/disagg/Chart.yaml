apiVersion: v2
name: disagg
description: Disaggregated inference for models built on KDA and sparse MLA, on KubeRay
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
