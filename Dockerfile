# docker build --tag rollswarm .
# Without a GPU, add --build-arg TORCH=cpu. TORCH_INDEX=URL takes torch from any other package index.
# --build-arg VLLM=yes adds vLLM, and the compilers that it needs at run time.
FROM python:3.11-slim AS build

ARG TORCH=
ARG TORCH_INDEX=
ENV PATH=/opt/rollswarm/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source

# torch first, so that a change to the code does not download it again.
COPY constraints.txt ./
RUN python -m venv /opt/rollswarm
RUN case "$TORCH" in \
        "") index=$TORCH_INDEX ;; \
        cpu) index=${TORCH_INDEX:-https://download.pytorch.org/whl/cpu} ;; \
        *) echo "TORCH is \"$TORCH\", but must be cpu or empty." >&2; exit 1 ;; \
    esac \
    && pip install --constraint constraints.txt ${index:+--no-deps --index-url "$index"} torch
COPY . .
RUN pip install --constraint constraints.txt .
# vLLM requires its own versions of torch and transformers, so the constraints do not apply to it.
ARG VLLM=
RUN case "$VLLM" in \
        "") ;; \
        yes) pip install ".[vllm]" ;; \
        *) echo "VLLM is \"$VLLM\", but must be yes or empty." >&2; exit 1 ;; \
    esac

FROM python:3.11-slim

# Under vLLM, Triton compiles C and torch.compile may compile C++. Python's headers are in the base image.
ARG VLLM=
RUN if [ -n "$VLLM" ]; then \
        apt-get update && apt-get install --yes --no-install-recommends gcc g++ libc6-dev \
        && rm -rf /var/lib/apt/lists/*; \
    fi

# A default container cannot run bubblewrap, so the image has none and refuses rewards that execute completions.
# /data is the user's home, so it holds the node's folder and the Hugging Face cache.
RUN useradd --uid 10001 --user-group --create-home --home-dir /data rollswarm
COPY --from=build /opt/rollswarm /opt/rollswarm
ENV PATH=/opt/rollswarm/bin:$PATH PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /data
VOLUME /data

ENTRYPOINT ["rollswarm"]
CMD ["--help"]
