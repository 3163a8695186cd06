# A Hugging Face name, or a folder under /mnt/models on modelCache.existingClaim.
model: ""
# nvidia, amd or cpu.
accelerator: nvidia
# The GPUs of a node. A worker with more ranks than this is several pods.
gpusPerNode: 8
# Other keys of `disagg serve --config`, such as {kv_cache_dtype: fp8}.
settings: {}

# Build it from deploy/Dockerfile; none is published.
image:
  repository: disagg
  # Default: the chart's appVersion, then -cuda, -rocm or -cpu.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# A replica is one worker, with a GPU for each of its dataParallel x tensorParallel x
# pipelineParallel ranks. With no prefill replica, decode workers do both.
prefill:
  replicas: 1
  tensorParallel: 1
  dataParallel: 1
  pipelineParallel: 1
  expertParallel: false
  # Over the settings above, such as {chunk_size: 16384}. --prefill-settings lists the keys.
  settings: {}
  # After the env at the end of this file.
  env: []
  # Of each pod, besides its GPUs. RDMA devices go in limits, under their device plugin's name.
  resources:
    requests: {cpu: 4, memory: 16Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
decode:
  replicas: 1
  tensorParallel: 1
  dataParallel: 1
  pipelineParallel: 1
  expertParallel: false
  settings: {}
  env: []
  resources:
    requests: {cpu: 4, memory: 16Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# The head pod needs no GPU. It runs Ray's head and the controller, and no request passes it.
head:
  # A volume for Ray's control store. Without it, losing the head pod ends the workers too.
  storage: {enabled: true, size: 1Gi, storageClassName: ""}
  # With that volume, how long the workers go on serving without a head.
  reconnectSeconds: 3600
  resources:
    requests: {cpu: 1, memory: 4Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
gateway:
  replicas: 2
  # The disruption budget: how many a node drain may take at once.
  maxUnavailable: 1
  resources:
    requests: {cpu: 1, memory: 512Mi}
  # Unless you set one of these three, the head's apply.
  nodeSelector: {}
  tolerations: []
  affinity: {}

service:
  type: ClusterIP
  grpcPort: 50051
  httpPort: 8000
  annotations: {}

# For the inference routes of the HTTP port. Add your ingress controller's pods to networkPolicy.clients.
ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}

# For running requests, when a pod stops.
drainSeconds: 30
# /dev/shm, for NCCL and Ray. What is used of it counts as the pod's memory.
sharedMemory: 8Gi

modelCache:
  # A claim that every pod can mount at once. Without one, each pod downloads its own copy.
  existingClaim: ""
  # A folder of the node in its place, writable by user 1000.
  hostPath: ""

# Each is a `value`, or a `key` of an `existingSecret`. With neither, the API key and the cluster
# secret are drawn at install, and kept over upgrades.
secrets:
  apiKey: {value: "", existingSecret: "", key: api-key}
  clusterSecret: {value: "", existingSecret: "", key: cluster-secret}
  hubToken: {value: "", existingSecret: "", key: hub-token}

# Secrets with tls.crt, tls.key and ca.crt, as cert-manager writes them.
tls:
  # For TLS on the gateways' ports. The Service's name must be one of the certificate's.
  gatewaySecret: ""
  # For mutual TLS inside the fleet. The certificate is for the DNS name disagg, as both server and client.
  clusterSecret: ""

networkPolicy:
  enabled: true
  # Who may reach the gateway, as NetworkPolicy peers. Default: the pods of this namespace.
  clients:
    - podSelector: {}
  # Who may reach /metrics.
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

monitoring:
  # For these two, `auto` means: if the cluster has Prometheus Operator.
  podMonitor: auto
  rules: auto
  # What your Prometheus selects them by, such as {release: kube-prometheus-stack}.
  labels: {}
  interval: 15s
  # A ConfigMap for Grafana's dashboard loader.
  dashboards: true
  dashboardLabels: {grafana_dashboard: "1"}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# An existing one, for every pod. Its token is not mounted: a cloud's workload identity brings its own.
serviceAccountName: ""

# For every Ray container.
env: []
extraVolumes: []
extraVolumeMounts: []
# For every pod of the fleet.
podAnnotations: {}
