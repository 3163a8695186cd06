# Kimi-Linear on two H100s: one prefills, and one decodes.
model: moonshotai/Kimi-Linear-48B-A3B-Instruct
settings: {quantization: fp8}
prefill:
  resources:
    requests: {cpu: 8, memory: 96Gi}
    limits: {memory: 96Gi} # up to a third of it holds cached prefixes
decode:
  resources:
    requests: {cpu: 8, memory: 96Gi}
    limits: {memory: 96Gi} # up to a third of it holds cached prefixes
