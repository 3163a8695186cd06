apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "disagg.name" . }}
  labels:
    {{- include "disagg.labels" . | nindent 4 }}
data:
  serve.yaml: |
    prefill: {{ .Values.prefill.replicas }}
    decode: {{ .Values.decode.replicas }}
    {{- include "disagg.settings" . | nindent 4 }}
  gateway.yaml: |
    {{- $settings := include "disagg.settings" . | fromYaml }}
    {{- pick $settings "seed" "trust_remote_code" "max_queue" "drain_seconds" "worker_wait_seconds" "log_format" "no_request_log" | toYaml | nindent 4 }}
    {{- with include "disagg.clusterTlsSettings" . }}{{ indent 4 . }}{{ end }}
