# From the project's root, with cuda, rocm or cpu:
#
#     docker build -f deploy/Dockerfile --target cuda -t disagg:0.1.0-cuda .
#
# PyTorch's wheels bring CUDA's or ROCm's libraries, and the node brings the driver.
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

FROM base AS rocm
ARG TORCH_INDEX=https://download.pytorch.org/whl/rocm7.2
RUN apt-get update && apt-get install -y --no-install-recommends libatomic1 libnuma1 \
    && rm -r /var/lib/apt/lists/* \
    && pip install torch --index-url "$TORCH_INDEX"
# The dependencies bring the CUDA build of Triton, which overwrites the one that came with torch.
RUN --mount=from=source,target=/source \
    own=$(pip list --format=freeze | grep -i 'triton') \
    && pip install /source \
    && pip uninstall -y triton \
    && pip install --force-reinstall --no-deps $own --index-url "$TORCH_INDEX"
USER 1000

FROM base AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN pip install torch
RUN --mount=from=source,target=/source pip install /source
USER 1000
