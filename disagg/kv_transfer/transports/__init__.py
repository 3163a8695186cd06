"""KV transfer transports: gRPC between hosts, shared memory and CUDA IPC within one."""
