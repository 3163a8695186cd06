{{/* Takes the root and the role. A worker's ranks in each of its pods, as placement cuts it: the most
that divide it equally, in whole tensor-parallel groups if a node can hold one. */}}
{{- define "disagg.podRanks" -}}
{{- $pool := get (first .).Values (last .) -}}
{{- $tensor := int $pool.tensorParallel -}}
{{- $ranks := mul $pool.dataParallel $tensor $pool.pipelineParallel -}}
{{- $node := eq (first .).Values.accelerator "cpu" | ternary $ranks (first .).Values.gpusPerNode | int -}}
{{- $most := 1 -}}
{{- range $n := untilStep 1 (add1 $node | int) 1 -}}
{{- $uneven := le $tensor $node | ternary (mod $n $tensor) (mod $tensor $n) -}}
{{- if not (or $uneven (mod $ranks $n)) }}{{ $most = $n }}{{ end -}}
{{- end -}}
{{- $most -}}
{{- end }}

{{/* Takes the root and the role. */}}
{{- define "disagg.workerPod" -}}
{{- $root := first . -}}
{{- $role := last . -}}
{{- $pool := get $root.Values $role -}}
{{- $resources := deepCopy $pool.resources -}}
{{- $tolerations := $pool.tolerations -}}
{{- $ranks := include "disagg.podRanks" . | int -}}
{{- $gpus := 0 -}}
{{- if ne $root.Values.accelerator "cpu" -}}
{{- $gpu := printf "%s.com/gpu" $root.Values.accelerator -}}
{{- $gpus = $ranks -}}
{{- $resources = mergeOverwrite $resources (dict "limits" (dict $gpu $gpus)) -}}
{{- $tolerations = append $tolerations (dict "key" $gpu "operator" "Exists" "effect" "NoSchedule") -}}
{{- end -}}
metadata: {{- include "disagg.podMetadata" . | nindent 2 }}
spec:
  {{- include "disagg.podBasics" $root | nindent 2 }}
  {{- pick $pool "nodeSelector" "affinity" | toYaml | nindent 2 }}
  tolerations: {{ toJson $tolerations }}
  terminationGracePeriodSeconds: {{ add $root.Values.drainSeconds 30 }}
  containers:
    - name: ray
      {{- include "disagg.containerBasics" $root | nindent 6 }}
      command: [bash, -ec]
      args:
        - >-
          {{ include "disagg.rayStart" "exec ray start --block --address=$FQ_RAY_IP:6379" }}
          --num-gpus={{ $gpus }} --resources='{{ dict $role $ranks | toJson }}'
      env:
        {{- include "disagg.rayEnv" $root | nindent 8 }}
        # On SIGTERM Ray waits this long for the controller to drain the worker.
        - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: {{ add $root.Values.drainSeconds 10 | quote }}}
        {{- if $root.Values.head.storage.enabled }}
        - {name: RAY_gcs_rpc_server_reconnect_timeout_s, value: {{ int $root.Values.head.reconnectSeconds | quote }}}
        # Or Ray holds a connection to a head whose node has vanished for two minutes.
        - {name: RAY_grpc_client_keepalive_timeout_ms, value: "10000"}
        {{- end }}
        {{- with $pool.env }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      resources: {{ toJson $resources }}
      # The controller watches the worker, and the kubelet only Ray. KubeRay's own probes would
      # ask Ray's HTTP agent.
      readinessProbe: &{{ $role }}Raylet
        exec: {command: [sh, -c, "grep -qs '^[0-9]* (raylet) [^Z]' /proc/[0-9]*/stat"]}
        timeoutSeconds: 10
        failureThreshold: 12
      livenessProbe: *{{ $role }}Raylet
      volumeMounts: {{- include "disagg.rayMounts" $root | nindent 8 }}
  volumes: {{- include "disagg.rayVolumes" $root | nindent 4 }}
{{- end }}
