{{- if include "disagg.monitors" (list . .Values.monitoring.podMonitor "PodMonitor") }}
{{- range $suffix, $label := dict "" "disagg/fleet" "-sidecars" "disagg/sidecar-of" }}
{{- with $ }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "disagg.name" . }}{{ $suffix }}
  labels:
    {{- include "disagg.labels" . | nindent 4 }}
    {{- with .Values.monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels: { {{- $label }}: {{ include "disagg.name" . }}}
  podMetricsEndpoints:
    {{- range $port := empty $suffix | ternary (list "disagg-fleet" "disagg-http") (list "disagg-http") }}
    - port: {{ $port }}
      interval: {{ $.Values.monitoring.interval }}
      {{- if and $.Values.tls.gatewaySecret (empty $suffix) (eq $port "disagg-http") }}
      scheme: https
      tlsConfig:
        serverName: {{ include "disagg.name" $ }}
        ca: {secret: {name: {{ quote $.Values.tls.gatewaySecret }}, key: ca.crt}}
      {{- end }}
      # Alerts and dashboards tell fleets apart by job.
      relabelings: [{targetLabel: job, replacement: {{ $.Release.Namespace }}/{{ include "disagg.name" $ }}}]
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
