{{- define "disagg.headPod" -}}
metadata: {{- include "disagg.podMetadata" (list . "head") | nindent 2 }}
spec:
  {{- include "disagg.podBasics" . | nindent 2 }}
  {{- pick .Values.head "nodeSelector" "tolerations" "affinity" | toYaml | nindent 2 }}
  terminationGracePeriodSeconds: {{ add .Values.drainSeconds 30 }}
  containers:
    # Owns the fleet. Its own gateway serves the workers' metrics, and takes no traffic.
    - name: ray
      {{- include "disagg.containerBasics" . | nindent 6 }}
      command: [bash, -ec]
      args:
        - >-
          {{ include "disagg.rayStart" "ray start --head --port=6379" }}
          --num-gpus=0 --include-dashboard=false --disable-usage-stats;
          exec disagg serve --config /run/disagg/config/serve.yaml --watch-config
          --ray-address $POD_IP:6379 --pools --controller-port 7000
          --host 0.0.0.0 --grpc-port 50052 --http-port 8001
          --api-key-file /run/disagg/keys/api-key
          --cluster-secret-file /run/disagg/keys/cluster-secret
      env: {{- include "disagg.rayEnv" . | nindent 8 }}
      ports:
        - {name: gcs-server, containerPort: 6379}
        - {name: controller, containerPort: 7000}
        - {name: disagg-fleet, containerPort: 8001}
      resources: {{ toJson .Values.head.resources }}
      startupProbe: {httpGet: {path: /health, port: 8001}, periodSeconds: 5, failureThreshold: 120}
      livenessProbe: {httpGet: {path: /health, port: 8001}, timeoutSeconds: 10, failureThreshold: 12}
      # Or KubeRay adds one of its own. The gateway's decides whether the pod gets traffic.
      readinessProbe: {tcpSocket: {port: 8001}, timeoutSeconds: 10, failureThreshold: 12}
      lifecycle: &untilUnlisted
        preStop: {exec: {command: [sleep, "5"]}} # while the Service still sends requests here
      volumeMounts:
        {{- include "disagg.rayMounts" . | nindent 8 }}
        - {name: config, mountPath: /run/disagg/config, readOnly: true}
        - {name: keys, mountPath: /run/disagg/keys, readOnly: true}
    - name: gateway
      {{- include "disagg.containerBasics" . | nindent 6 }}
      command: [disagg, gateway]
      args:
        - --controller=$(POD_IP):7000
        - --host=0.0.0.0
        - --config=/run/disagg/config/gateway.yaml
        - --api-key-file=/run/disagg/keys/api-key
        - --cluster-secret-file=/run/disagg/keys/cluster-secret
      env:
        - name: POD_IP
          valueFrom: {fieldRef: {fieldPath: status.podIP}}
      ports:
        - {name: disagg-grpc, containerPort: 50051}
        - {name: disagg-http, containerPort: 8000}
      resources: {{ toJson .Values.gateway.resources }}
      livenessProbe: {httpGet: {path: /health, port: 8000}, timeoutSeconds: 10, failureThreshold: 6}
      # Slow to fail: while a decode worker restarts, this is where requests should wait.
      readinessProbe: {httpGet: {path: /ready, port: 8000}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 12}
      lifecycle: *untilUnlisted
      volumeMounts:
        - {name: gateway-tmp, mountPath: /tmp}
        - {name: config, mountPath: /run/disagg/config, readOnly: true}
        - {name: keys, mountPath: /run/disagg/keys, readOnly: true}
  volumes:
    {{- include "disagg.rayVolumes" . | nindent 4 }}
    - {name: gateway-tmp, emptyDir: {}}
    - {name: config, configMap: {name: {{ include "disagg.name" . }}}}
    - name: keys
      projected:
        defaultMode: 288 # 0440
        sources:
          {{- range $path, $secret := dict "api-key" "apiKey" "cluster-secret" "clusterSecret" }}
          {{- $ref := include "disagg.secretKeyRef" (list $ $secret) | fromYaml }}
          - secret: {name: {{ $ref.name }}, items: [{key: {{ $ref.key }}, path: {{ $path }}}]}
          {{- end }}
{{- end }}
