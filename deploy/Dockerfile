# From the root of the checkout: docker build -f deploy/Dockerfile -t quarry .

FROM mambaorg/micromamba:2-debian12-slim AS build
USER root
SHELL ["/bin/bash", "-euo", "pipefail", "-c"]
# The programs find their libraries, and those the root certificates, by this absolute path.
ENV QUARRY_DEV_CACHE=/opt/quarry/env
# 1 for GPU workers.
ARG CUDA=0
WORKDIR /src
COPY . .
RUN QUARRY_DEV_CUDA=$CUDA ./dev build && deploy/collect /image

FROM debian:12-slim
COPY --from=build /image/ /
RUN useradd --uid 10001 --user-group --home-dir /var/lib/quarry --create-home quarry
ENV PATH=/opt/quarry/bin:$PATH QUARRY_HOME=/var/lib/quarry/home HF_HOME=/var/lib/quarry/hub
USER 10001:10001
WORKDIR /var/lib/quarry
EXPOSE 7463 7464
ENTRYPOINT ["quarry"]
