# check=skip=FromPlatformFlagConstDisallowed

# docker build --target cpu  -t gambas-bids .
# docker build --target cuda -t gambas-bids:cuda .
# Never publish an image that contains the published models. --build-arg FETCH=0 excludes them.
# ANTsPy has no build for Linux on ARM.
FROM --platform=linux/amd64 python:3.13-slim-bookworm AS base
ENV PATH=/opt/gambas/bin:$PATH GAMBAS_HOME=/opt/gambas-models PYTHONNOUSERSITE=1
LABEL org.opencontainers.image.title=gambas-bids org.opencontainers.image.licenses=Apache-2.0
ENTRYPOINT ["gambas-bids"]

FROM base AS build-cpu
COPY . /source
RUN /source/containers/install.sh /opt/gambas cpu

# Triton compiles a C module when it first runs a kernel.
FROM base AS base-cuda
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

FROM base-cuda AS build-cuda
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
COPY . /source
RUN /source/containers/install.sh /opt/gambas
# --build-arg CUDA_KERNELS=0 excludes mamba-ssm and causal-conv1d.
ARG CUDA_KERNELS=1
ENV PIP_CONSTRAINT=/source/containers/constraints.txt PIP_NO_CACHE_DIR=1
RUN if [ "$CUDA_KERNELS" != 0 ]; then \
      pip install '/source[cuda]' && /source/containers/install_cuda_kernels.sh; \
    fi

FROM build-cpu AS models
ARG FETCH=1
RUN mkdir "$GAMBAS_HOME" \
    && if [ "$FETCH" != 0 ]; then gambas-tools fetch; fi \
    && chmod -R a+rX "$GAMBAS_HOME"

FROM base-cuda AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=build-cuda /opt/gambas /opt/gambas
COPY --from=models /opt/gambas-models /opt/gambas-models

# The last stage is the default target.
FROM base AS cpu
COPY --from=build-cpu /opt/gambas /opt/gambas
COPY --from=models /opt/gambas-models /opt/gambas-models
