apiVersion: v1
kind: Service
metadata:
  name: {{ include "disagg.name" . }}
  labels:
    {{- include "disagg.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "disagg.gatewaySelector" . | nindent 4 }}
  ports:
    {{- $plain := empty .Values.tls.gatewaySecret }}
    - {name: grpc, port: {{ .Values.service.grpcPort }}, targetPort: disagg-grpc, appProtocol: {{ ternary "kubernetes.io/h2c" "https" $plain }}}
    - {name: http, port: {{ .Values.service.httpPort }}, targetPort: disagg-http, appProtocol: {{ ternary "http" "https" $plain }}}
