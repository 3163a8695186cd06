{{- $scheme := empty .Values.tls.gatewaySecret | ternary "HTTP" "HTTPS" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "disagg.name" . }}-gateway
  labels:
    {{- include "disagg.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.gateway.replicas }}
  strategy: {rollingUpdate: {maxUnavailable: 0, maxSurge: 1}}
  selector:
    matchLabels: {{- include "disagg.gatewaySelector" . | nindent 6 }}
  template:
    metadata: {{- include "disagg.podMetadata" (list . "gateway") | nindent 6 }}
    spec:
      {{- include "disagg.podBasics" . | nindent 6 }}
      {{- $own := or .Values.gateway.nodeSelector .Values.gateway.tolerations .Values.gateway.affinity }}
      {{- pick (empty $own | ternary .Values.head .Values.gateway) "nodeSelector" "tolerations" "affinity" | toYaml | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "disagg.gatewaySelector" . | nindent 14 }}
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 30 }}
      containers:
        - name: gateway
          {{- include "disagg.containerBasics" . | nindent 10 }}
          command: [disagg, gateway]
          args:
            - --controller={{ include "disagg.name" . }}-head-svc:7000
            - --host=0.0.0.0
            - --config=/run/disagg/config/gateway.yaml
            - --api-key-file=/run/disagg/keys/api-key
            - --cluster-secret-file=/run/disagg/keys/cluster-secret
            {{- if .Values.tls.gatewaySecret }}
            - --tls-cert=/run/disagg/gateway-tls/tls.crt
            - --tls-key=/run/disagg/gateway-tls/tls.key
            {{- end }}
          ports:
            - {name: disagg-grpc, containerPort: 50051}
            - {name: disagg-http, containerPort: 8000}
          resources: {{ toJson .Values.gateway.resources }}
          livenessProbe:
            httpGet: {path: /health, port: 8000, scheme: {{ $scheme }}}
            timeoutSeconds: 10
            failureThreshold: 6
          # Slow to fail: while a decode worker restarts, this is where requests should wait.
          readinessProbe:
            httpGet: {path: /ready, port: 8000, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 12
          lifecycle:
            preStop: {exec: {command: [sleep, "5"]}} # while the Service still sends requests here
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- include "disagg.commandMounts" . | nindent 12 }}
            {{- range list "cluster" "gateway" }}
            {{- with include "disagg.tlsMount" (list $ .) }}{{ indent 12 . }}{{ end }}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- include "disagg.commandVolumes" . | nindent 8 }}
        {{- range list "cluster" "gateway" }}
        {{- with include "disagg.tlsVolume" (list $ .) }}{{ indent 8 . }}{{ end }}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "disagg.name" . }}-gateway
  labels:
    {{- include "disagg.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.gateway.maxUnavailable }}
  # None is ready while the model loads, which must not hold a node drain up.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "disagg.gatewaySelector" . | nindent 6 }}
