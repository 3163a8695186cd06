{{- define "disagg.podBasics" -}}
automountServiceAccountToken: false
enableServiceLinks: false
{{- with .Values.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
securityContext: {{ toJson .Values.podSecurityContext }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "disagg.containerBasics" -}}
image: {{ include "disagg.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext: {{ toJson .Values.securityContext }}
{{- end }}

{{/* Takes the root and the component's name. */}}
{{- define "disagg.podMetadata" -}}
{{- $root := first . -}}
labels:
  {{- include "disagg.labels" $root | nindent 2 }}
  app.kubernetes.io/component: {{ last . }}
  disagg/fleet: {{ include "disagg.name" $root }}
annotations:
  {{- /* A change replaces the pods. The sizes are left out: the service follows them as it runs. */}}
  checksum/settings: {{ list (include "disagg.settings" $root) $root.Values.secrets | toJson | sha256sum | quote }}
  {{- with $root.Values.podAnnotations }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "disagg.rayEnv" -}}
- name: POD_IP
  valueFrom: {fieldRef: {fieldPath: status.podIP}}
- name: POD_CPUS
  valueFrom: {resourceFieldRef: {containerName: ray, resource: requests.cpu}}
- {name: HOME, value: /tmp}
- {name: HF_HOME, value: /mnt/models/huggingface}
# Or Ray waits five minutes for a reply that a partition has swallowed.
- {name: RAY_grpc_client_keepalive_time_ms, value: "20000"}
{{- if or .Values.secrets.hubToken.value .Values.secrets.hubToken.existingSecret }}
- name: HF_TOKEN
  valueFrom:
    secretKeyRef: {{- include "disagg.secretKeyRef" (list . "hubToken") | nindent 6 }}
{{- end }}
{{- with .Values.env }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* KubeRay leaves a command alone that has `ray start` in it. Nothing of ours passes through
the object store, and Ray's HTTP agent is not installed. */}}
{{- define "disagg.rayStart" -}}
ulimit -Sn 65536 || true; {{ . }} --node-ip-address=$POD_IP --num-cpus=$POD_CPUS --object-store-memory=100000000 --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0
{{- end }}

{{- define "disagg.rayMounts" -}}
- {name: tmp, mountPath: /tmp}
- {name: shared-memory, mountPath: /dev/shm}
- {name: models, mountPath: /mnt/models}
{{- include "disagg.tlsMount" (list . "cluster") }}
{{- with .Values.extraVolumeMounts }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "disagg.rayVolumes" -}}
{{- $cache := .Values.modelCache -}}
- {name: tmp, emptyDir: {}}
- {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: {{ .Values.sharedMemory }}}}
- name: models
  {{- if and $cache.existingClaim $cache.hostPath }}
  {{- fail "give modelCache.existingClaim or modelCache.hostPath, not both" }}
  {{- else if $cache.existingClaim }}
  persistentVolumeClaim: {claimName: {{ quote $cache.existingClaim }}}
  {{- else if $cache.hostPath }}
  hostPath: {path: {{ quote $cache.hostPath }}, type: Directory}
  {{- else }}
  emptyDir: {}
  {{- end }}
{{- include "disagg.tlsVolume" (list . "cluster") }}
{{- with .Values.extraVolumes }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* What `disagg serve` and `disagg gateway` both read. */}}
{{- define "disagg.commandVolumes" -}}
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

{{- define "disagg.commandMounts" -}}
- {name: config, mountPath: /run/disagg/config, readOnly: true}
- {name: keys, mountPath: /run/disagg/keys, readOnly: true}
{{- end }}

{{/* These two take the root, and gateway or cluster. */}}
{{- define "disagg.tlsVolume" -}}
{{- with get (first .).Values.tls (printf "%sSecret" (last .)) }}
- {name: {{ last $ }}-tls, secret: {secretName: {{ quote . }}, defaultMode: 288}}
{{- end }}
{{- end }}

{{- define "disagg.tlsMount" -}}
{{- if get (first .).Values.tls (printf "%sSecret" (last .)) }}
- {name: {{ last . }}-tls, mountPath: /run/disagg/{{ last . }}-tls, readOnly: true}
{{- end }}
{{- end }}

{{- define "disagg.clusterTlsSettings" -}}
{{- if .Values.tls.clusterSecret }}
cluster_tls_cert: /run/disagg/cluster-tls/tls.crt
cluster_tls_key: /run/disagg/cluster-tls/tls.key
cluster_tls_ca: /run/disagg/cluster-tls/ca.crt
{{- end }}
{{- end }}

{{- define "disagg.settings" -}}
{{- $own := dict
  "model" (required "name a model: --set model=NAME" .Values.model)
  "device" (eq .Values.accelerator "cpu" | ternary "cpu" "cuda")
  "drain_seconds" .Values.drainSeconds -}}
{{- range $role := list "prefill" "decode" -}}
{{- with (get $.Values $role).settings }}{{ $_ := set $own (printf "%s_settings" $role) . }}{{ end -}}
{{- range $kind := list "tensor" "data" "pipeline" "expert" -}}
{{- $_ := set $own (printf "%s_%s_parallel" $role $kind) (get (get $.Values $role) (printf "%sParallel" $kind)) -}}
{{- end -}}
{{- end -}}
{{ merge $own .Values.settings | toYaml }}
{{- include "disagg.clusterTlsSettings" . }}
{{- end }}
