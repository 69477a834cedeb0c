# The CUDA libraries come in torch's wheels, so a plain base serves every image.
# --build-arg TORCH=cu126 gives a CUDA 12 build, for older drivers and cards, and TORCH=cpu the small image.
ARG BASE=python:3.12.8-slim-bookworm
FROM ${BASE}

# tini is PID 1, where a signal without a handler would be ignored; torch.compile needs the compilers.
# Debian drops superseded versions from its mirrors, so pinning them would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ tini \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH

# The dependencies have a layer of their own, which a change to the source leaves cached.
ARG TORCH=cuda
ARG CPU_INDEX=https://download.pytorch.org/whl/cpu
ARG CUDA_INDEX=https://download.pytorch.org/whl/${TORCH}
WORKDIR /opt/gcnn-lm
COPY constraints.txt pyproject.toml ./
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" > requirements.txt \
    && case "$TORCH" in \
        cuda) ;; \
        cpu) pip install --no-cache-dir --no-deps --index-url "$CPU_INDEX" --constraint constraints.txt torch ;; \
        *) pip install --no-cache-dir --index-url "$CUDA_INDEX" "$(grep '^torch==' constraints.txt)" ;; \
    esac \
    && pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt

COPY README.md LICENSE ./
COPY configs configs
COPY gcnn_lm gcnn_lm
RUN pip install --no-cache-dir --no-deps . \
    && install --directory --mode 1777 /data /cache /runs

# Any uid works: nothing needs a passwd entry or a home, and all that is written goes to the volumes or /tmp.
ENV HOME=/tmp \
    USER=gcnn \
    GCNN_LM_CACHE=/cache/corpora \
    HF_HOME=/cache/huggingface \
    TORCHINDUCTOR_CACHE_DIR=/cache/inductor \
    TRITON_CACHE_DIR=/cache/triton \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and leaves it to the image to look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin
VOLUME ["/data", "/cache", "/runs"]
# The default output folder, runs/NAME, then lies in the volume.
WORKDIR /
USER 10001:10001
ENTRYPOINT ["tini", "--", "gcnn-lm"]
CMD ["--help"]
