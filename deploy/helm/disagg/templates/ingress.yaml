{{- if .Values.ingress.enabled }}
{{- $host := required "name the ingress's host: --set ingress.host=NAME" .Values.ingress.host }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "disagg.name" . }}
  labels:
    {{- include "disagg.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.ingress.annotations }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .Values.ingress.tlsSecret }}
  tls: [{hosts: [{{ quote $host }}], secretName: {{ quote . }}}]
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          {{- /* Not /metrics, which needs no key, nor the administrative routes. */}}
          {{- range list "/v1" "/tokenize" "/detokenize" }}
          - path: {{ . }}
            pathType: Prefix
            backend: {service: {name: {{ include "disagg.name" $ }}, port: {name: http}}}
          {{- end }}
{{- end }}
