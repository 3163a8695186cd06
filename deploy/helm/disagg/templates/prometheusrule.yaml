{{- if include "disagg.monitors" (list . .Values.monitoring.rules "PrometheusRule") }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "disagg.name" . }}
  labels:
    {{- include "disagg.labels" . | nindent 4 }}
    {{- with .Values.monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- $job := printf `job="%s/%s"` .Release.Namespace (include "disagg.name" .) }}
  {{- .Files.Get "alerts.yaml" | replace `job="disagg"` $job | fromYaml | toYaml | nindent 2 }}
{{- end }}
