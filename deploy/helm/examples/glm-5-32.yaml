# GLM-5 on four nodes of eight H100s: two prefill, and two decode. Each worker spans nodes, so
# add your RDMA devices to the limits.
model: zai-org/GLM-5-FP8
settings: {kv_cache_dtype: fp8_ds_mla}
prefill:
  tensorParallel: 8
  pipelineParallel: 2
  resources:
    requests: {cpu: 64, memory: 768Gi}
    limits: {memory: 768Gi} # up to a third of it holds cached prefixes
decode:
  tensorParallel: 2
  dataParallel: 8
  expertParallel: true
  resources:
    requests: {cpu: 64, memory: 768Gi}
    limits: {memory: 768Gi} # up to a third of it holds cached prefixes
sharedMemory: 32Gi
