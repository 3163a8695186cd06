apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: {{ include "disagg.name" . }}
  labels:
    {{- include "disagg.labels" . | nindent 4 }}
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token}
  # Or an upgrade would leave the pods as they are. A change of replicas replaces none.
  upgradeStrategy: {type: Recreate}
  headGroupSpec:
    rayStartParams: {}
    # Workers and gateways find the head by this name, even before it is ready.
    headService:
      spec: {clusterIP: None, publishNotReadyAddresses: true}
    template: {{- include "disagg.headPod" . | nindent 6 }}
  workerGroupSpecs:
    {{- range $role := list "prefill" "decode" }}
    - groupName: {{ $role }}
      {{- $pool := get $.Values $role }}
      replicas: {{ $pool.replicas }}
      numOfHosts: {{ div (mul $pool.dataParallel $pool.tensorParallel $pool.pipelineParallel) (include "disagg.podRanks" (list $ $role)) }}
      rayStartParams: {}
      template: {{- include "disagg.workerPod" (list $ $role) | nindent 8 }}
    {{- end }}
