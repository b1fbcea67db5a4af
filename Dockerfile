# One image runs every service. `--target gpu` builds the variant for workers on an NVIDIA GPU.
FROM python:3.14-slim AS base

ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1
WORKDIR /opt/segsearch
COPY . .
RUN pip install --constraint constraints.txt ".[opencv]"

# A new volume inherits the owner of its mount point.
RUN useradd --uid 10001 --create-home segsearch \
    && install -d -o segsearch -g segsearch \
        /var/lib/segsearch /var/lib/segsearch/secrets /var/lib/segsearch/index /var/cache/segsearch
ENV SEGSEARCH_DATA=/var/lib/segsearch XDG_CACHE_HOME=/var/cache/segsearch
# Make glibc reuse pixel buffers instead of mapping new ones, which halves a gateway's decoding time.
ENV MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=67108864

EXPOSE 8000
# A worker's first start downloads the model: 1.6 GB for the default.
HEALTHCHECK --interval=10s --timeout=10s --start-period=30m CMD ["python", "-c", \
    "import httpx; httpx.get('http://127.0.0.1:8000/readyz', trust_env=False).raise_for_status()"]
CMD ["segsearch", "gateway", "--host", "0.0.0.0", "--port", "8000"]


FROM base AS gpu

# onnxruntime and onnxruntime-gpu overwrite each other's files, so uninstall first. The extras install
# the CUDA and cuDNN versions that this build requires. The host supplies only the driver.
RUN pip uninstall --yes onnxruntime \
    && pip install --constraint constraints.txt \
        "onnxruntime-gpu[cuda,cudnn]==$(sed -n 's/^onnxruntime==//p' constraints.txt)"
ENV SEGSEARCH_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
CMD ["segsearch", "worker", "--host", "0.0.0.0", "--port", "8000"]


FROM base AS cpu

USER 10001:10001
