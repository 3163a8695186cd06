{{- $tls := empty .Values.tls.gatewaySecret | ternary "" " --tls-ca /run/disagg/gateway-tls/ca.crt" -}}
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "disagg.name" . }}-test
  labels:
    {{- include "disagg.labels" . | nindent 4 }}
    disagg/test-of: {{ include "disagg.name" . }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "disagg.podBasics" . | nindent 2 }}
  {{- pick .Values.head "nodeSelector" "tolerations" | toYaml | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: generate
      {{- include "disagg.containerBasics" . | nindent 6 }}
      command: [bash, -ec]
      args:
        - |
          until disagg status --address {{ include "disagg.name" . }}:{{ .Values.service.httpPort }}{{ $tls }}; do
            ((SECONDS < 240)) && sleep 5 || exit 1
          done
          disagg generate --address {{ include "disagg.name" . }}:{{ .Values.service.grpcPort }}{{ $tls }} --tokens "1 2 3 4" --max-tokens 8
      env:
        - name: DISAGG_API_KEY
          valueFrom:
            secretKeyRef: {{- include "disagg.secretKeyRef" (list . "apiKey") | nindent 14 }}
      resources:
        requests: {cpu: 100m, memory: 128Mi}
  {{- with .Values.tls.gatewaySecret }}
      volumeMounts: {{- include "disagg.tlsMount" (list $ "gateway") | indent 8 }}
  volumes:
    - {name: gateway-tls, secret: {secretName: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}]}}
  {{- end }}
