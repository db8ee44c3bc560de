# An image for `oarlock k8s`. Add your own code and packages in an image built FROM this one.
# For GPUs: docker build --build-arg TORCH_INDEX=https://pypi.org/simple .
FROM python:3.11-slim

ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY constraints.txt /tmp/oarlock/
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" "$(grep '^torch==' /tmp/oarlock/constraints.txt)"

# A CUDA build of torch brings Triton, which needs a C compiler when it runs.
RUN if pip show --quiet triton; then \
        apt-get update \
        && apt-get install --yes --no-install-recommends gcc libc6-dev \
        && rm -r /var/lib/apt/lists; \
    fi

COPY pyproject.toml README.md LICENSE /tmp/oarlock/
COPY src /tmp/oarlock/src
RUN pip install --no-cache-dir --constraint /tmp/oarlock/constraints.txt '/tmp/oarlock[serve]' \
    && useradd --uid 10001 --create-home oarlock

USER 10001
WORKDIR /home/oarlock
ENTRYPOINT ["oarlock"]
