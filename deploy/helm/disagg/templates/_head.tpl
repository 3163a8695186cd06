{{- define "disagg.headPod" -}}
{{- $stored := .Values.head.storage.enabled -}}
{{- /* An upgrade that replaces the pods makes a new fleet, which starts with an empty store. */ -}}
{{- $pods := list .Values.head (include "disagg.workerPod" (list . "prefill")) (include "disagg.workerPod" (list . "decode")) -}}
{{- $store := printf "store-%s" (toJson $pods | sha256sum | trunc 16) -}}
metadata: {{- include "disagg.podMetadata" (list . "head") | nindent 2 }}
spec:
  {{- include "disagg.podBasics" . | nindent 2 }}
  {{- pick .Values.head "nodeSelector" "tolerations" "affinity" | toYaml | nindent 2 }}
  terminationGracePeriodSeconds: {{ add .Values.drainSeconds 30 }}
  containers:
    # Starts the fleet, or takes it over. Its own gateway serves the workers' metrics, and is not
    # behind the Service.
    - name: ray
      {{- include "disagg.containerBasics" . | nindent 6 }}
      command: [bash, -ec]
      args:
        - >-
          {{- if $stored }}
          find /mnt/ray -mindepth 1 -maxdepth 1 -name 'store-*' ! -name {{ $store }} -exec rm -r {} +;
          {{- end }}
          {{ include "disagg.rayStart" "ray start --head --port=6379" }}
          --num-gpus=0 --include-dashboard=false --disable-usage-stats;
          exec disagg serve --config /run/disagg/config/serve.yaml --watch-config
          --ray-address $POD_IP:6379 --pools --controller-port 7000
          {{- if $stored }}
          --fleet-name {{ include "disagg.name" . }}
          {{- end }}
          --host 0.0.0.0 --grpc-port 50052 --http-port 8001
          --api-key-file /run/disagg/keys/api-key
          --cluster-secret-file /run/disagg/keys/cluster-secret
      env:
        {{- include "disagg.rayEnv" . | nindent 8 }}
        {{- if $stored }}
        # KubeRay's gcsFaultToleranceOptions would set these two, but only behind a feature gate.
        - {name: RAY_gcs_storage, value: rocksdb}
        - {name: RAY_gcs_storage_path, value: /mnt/ray/{{ $store }}}
        {{- end }}
      ports:
        - {name: gcs-server, containerPort: 6379}
        - {name: controller, containerPort: 7000}
        - {name: disagg-fleet, containerPort: 8001}
      resources: {{ toJson .Values.head.resources }}
      startupProbe: {httpGet: {path: /health, port: 8001}, periodSeconds: 5, failureThreshold: 120}
      livenessProbe: {httpGet: {path: /health, port: 8001}, timeoutSeconds: 10, failureThreshold: 12}
      # Or KubeRay adds one of its own.
      readinessProbe: {tcpSocket: {port: 8001}, timeoutSeconds: 10, failureThreshold: 12}
      volumeMounts:
        {{- include "disagg.rayMounts" . | nindent 8 }}
        {{- include "disagg.commandMounts" . | nindent 8 }}
        {{- if $stored }}
        - {name: ray-store, mountPath: /mnt/ray}
        {{- end }}
  volumes:
    {{- include "disagg.rayVolumes" . | nindent 4 }}
    {{- include "disagg.commandVolumes" . | nindent 4 }}
    {{- if $stored }}
    - {name: ray-store, persistentVolumeClaim: {claimName: {{ include "disagg.name" . }}-head}}
    {{- end }}
{{- end }}
