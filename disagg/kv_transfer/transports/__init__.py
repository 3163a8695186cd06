"""KV transfer transports: gRPC and NIXL between hosts, shared memory and CUDA IPC within one."""
