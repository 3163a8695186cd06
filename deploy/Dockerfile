# From the project's root, with cuda, rocm or cpu:
#
#     docker build -f deploy/Dockerfile --target cuda -t disagg:0.1.0-cuda .
#
# PyTorch's wheels bring CUDA's or ROCm's libraries, and the node brings the driver.
ARG ROCM_IMAGE=rocm/dev-ubuntu-24.04:7.2-complete

FROM python:3.12-slim-bookworm AS base
# Triton compiles a launcher for each kernel as it runs.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -r /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home disagg
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1
EXPOSE 50051 8000
ENTRYPOINT ["disagg"]

FROM scratch AS source
COPY pyproject.toml README.md LICENSE /
COPY disagg /disagg
COPY kernels /kernels

FROM base AS cpu
RUN pip install torch --index-url https://download.pytorch.org/whl/cpu
RUN --mount=from=source,target=/source pip install /source
USER 1000

# AITER compiles its HIP kernels as they are first called, so this one needs ROCm's compiler.
FROM ${ROCM_IMAGE} AS rocm
ARG TORCH_INDEX=https://download.pytorch.org/whl/rocm7.2
ARG AITER_COMMIT=e4048607a535ace3a2b51ded31b1c8c2d45c0879
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1 PATH=/opt/venv/bin:/opt/rocm/bin:$PATH
RUN apt-get update && apt-get install -y --no-install-recommends g++ git python3-dev python3-venv \
    && rm -r /var/lib/apt/lists/* \
    && (id 1000 || useradd --uid 1000 --create-home disagg) \
    && python3 -m venv /opt/venv \
    && pip install torch --index-url "$TORCH_INDEX"
# The dependencies bring the CUDA build of Triton, which overwrites the one that came with torch.
RUN --mount=from=source,target=/source \
    own=$(pip list --format=freeze | grep -i 'triton') \
    && pip install /source \
    && pip uninstall -y triton \
    && pip install --force-reinstall --no-deps $own --index-url "$TORCH_INDEX"
# From its source: PyPI's `aiter` is another project.
RUN git clone https://github.com/ROCm/aiter /opt/aiter \
    && cd /opt/aiter \
    && git checkout "$AITER_COMMIT" \
    && git submodule update --init --recursive \
    && pip install --requirement requirements.txt packaging 'setuptools<80' setuptools_scm wheel \
    && AITER_USE_SYSTEM_TRITON=1 GPU_ARCHS='gfx942;gfx950' python3 setup.py develop
EXPOSE 50051 8000
ENTRYPOINT ["disagg"]
USER 1000

FROM base AS cuda
# NCCL and NIXL find RDMA adapters through these libraries.
RUN apt-get update && apt-get install -y --no-install-recommends libibverbs1 ibverbs-providers \
    && rm -r /var/lib/apt/lists/*
# GKE mounts the driver there, and adds it to no path.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
RUN pip install torch
ARG EXTRAS=nixl,otel
RUN --mount=from=source,target=/source pip install "/source[$EXTRAS]"
USER 1000
