{{- if .Values.networkPolicy.enabled }}
{{- $name := include "disagg.name" . }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "disagg.name" . }}
  labels:
    {{- include "disagg.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {disagg/fleet: {{ $name }}}
  policyTypes: [Ingress]
  ingress:
    # Ray, workers, their caches and torch.distributed all listen on ports that they pick.
    - from:
        - podSelector:
            matchLabels: {disagg/fleet: {{ $name }}}
        - podSelector:
            matchLabels: {disagg/sidecar-of: {{ $name }}}
    - from:
        - podSelector:
            matchLabels: {disagg/test-of: {{ $name }}}
        {{- with .Values.networkPolicy.clients }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      ports: [{port: disagg-grpc}, {port: disagg-http}]
    {{- /* An empty list of peers would let everyone in. */}}
    {{- with .Values.networkPolicy.scrapers }}
    - from: {{- toYaml . | nindent 8 }}
      ports: [{port: disagg-http}, {port: disagg-fleet}]
    {{- end }}
{{- end }}
