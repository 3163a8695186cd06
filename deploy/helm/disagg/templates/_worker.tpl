{{/* Takes the root and the role. */}}
{{- define "disagg.workerPod" -}}
{{- $root := first . -}}
{{- $role := last . -}}
{{- $pool := get $root.Values $role -}}
{{- $resources := deepCopy $pool.resources -}}
{{- $tolerations := $pool.tolerations -}}
{{- $ranks := mul $pool.dataParallel $pool.tensorParallel $pool.pipelineParallel -}}
{{- $gpus := 0 -}}
{{- if ne $root.Values.accelerator "cpu" -}}
{{- $gpu := printf "%s.com/gpu" $root.Values.accelerator -}}
{{- $gpus = $ranks -}}
{{- if and $pool.replicas (gt $ranks (int $root.Values.gpusPerNode)) -}}
{{- fail (printf "a %s worker has %d ranks, but it is one pod and a node has %d GPUs: lower its tensorParallel, dataParallel or pipelineParallel, or raise gpusPerNode. Workers that span nodes need `ray up` or a Ray cluster of your own" $role $ranks (int $root.Values.gpusPerNode)) -}}
{{- end -}}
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
