# GLM-5.3-Flash on two nodes of eight H100s: one prefills, and one decodes.
model: zai-org/GLM-5.3-Flash
settings: {kv_cache_dtype: fp8_ds_mla}
prefill:
  tensorParallel: 8
  resources:
    requests: {cpu: 64, memory: 768Gi}
    limits: {memory: 768Gi} # up to a third of it holds cached prefixes
decode:
  tensorParallel: 8
  resources:
    requests: {cpu: 64, memory: 768Gi}
    limits: {memory: 768Gi} # up to a third of it holds cached prefixes
sharedMemory: 32Gi
