# One image for the learner and the actors. `make image` builds it, from the repository's root.
ARG BASE=python:3.11-slim-bookworm
ARG DEVICE=cpu

FROM ${BASE} AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV TORCH_INDEX=${TORCH_INDEX}

# PyPI's torch 2.13 brings CUDA 13.0. The node's driver, 580 or later, is mounted when the container starts.
FROM ${BASE} AS cuda
ARG TORCH_INDEX=https://pypi.org/simple
ENV TORCH_INDEX=${TORCH_INDEX}
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM ${DEVICE}
# g++ builds the native gradient step. As process 1, tini passes signals on and collects orphans.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ tini \
    && rm -r /var/lib/apt/lists/*
RUN useradd --uid 10001 --user-group --home-dir /tmp distrl \
    && install --directory --owner distrl --group distrl /data /keys /keys/learner /keys/actor

ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
ARG TORCH_VERSION=2.13.0
RUN python3 -m venv /opt/venv && pip install "torch==${TORCH_VERSION}" --index-url "${TORCH_INDEX}"

ARG EXTRAS=
COPY . /opt/distrl
RUN pip install "/opt/distrl[compression${EXTRAS:+,${EXTRAS}}]"

# Modules in the working directory are found, so your own environment's code goes here.
# Left to WORKDIR, Podman would make the directory for the last USER, and Docker for root.
RUN mkdir /app
WORKDIR /app
# Caches go here, also for a user that /etc/passwd does not list.
ENV HOME=/tmp
USER 10001:10001
ENTRYPOINT ["tini", "--"]
CMD ["distrl", "--help"]
