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
    - {name: grpc, port: {{ .Values.service.grpcPort }}, targetPort: disagg-grpc, appProtocol: kubernetes.io/h2c}
    - {name: http, port: {{ .Values.service.httpPort }}, targetPort: disagg-http}
