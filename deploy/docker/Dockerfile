# From the root of the checkout: docker build --file deploy/docker/Dockerfile --tag muster:0.1.0 .
# For GPUs, add --build-arg DEVICE=cuda.
FROM mambaorg/micromamba:2.3.2 AS build
# This stage is thrown away.
# hadolint ignore=DL3002
USER 0
SHELL ["/bin/bash", "-euo", "pipefail", "-c"]
ARG DEVICE=cpu
ENV MUSTER_CACHE_DIR=/opt/muster
WORKDIR /src

# The dependencies first, so that a change to the source does not install them again.
COPY environment*.yml ./
COPY scripts/environment.sh scripts/
# hadolint ignore=SC1091
RUN . scripts/environment.sh && use_environment "$DEVICE"

COPY . .
ENV PATH=/opt/muster/env-$DEVICE/bin:$PATH
RUN libraries="/opt/muster/env-$DEVICE" \
    && cmake -S . -B build -G Ninja -DCMAKE_CXX_COMPILER=g++ -DCMAKE_LINKER_TYPE=MOLD \
        -DCMAKE_PREFIX_PATH="$libraries;$libraries/targets/x86_64-linux" -DTORCH_CUDA_ARCH_LIST=9.0 \
        -DMUSTER_CUDA="$(if [ "$DEVICE" = cuda ]; then echo ON; else echo OFF; fi)" \
    && cmake --build build --parallel "$(nproc)" \
    && cmake --install build --prefix /opt/muster

FROM debian:12-slim
COPY --from=build /opt/muster /opt/muster
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
# A new volume takes the owner of the folder that it is mounted on.
RUN useradd --uid 10001 --home-dir /var/lib/muster muster \
    && install --directory --owner muster --group muster /var/lib/muster /work /etc/muster \
        /mnt/authority /mnt/coordinator /mnt/worker
ENV PATH=/opt/muster/bin:$PATH
USER 10001
WORKDIR /work
EXPOSE 7470 7471
CMD ["muster", "--help"]
