# From the top of the checkout:
#   make wheel && docker build -f examples/deploy/Dockerfile -t bucketwheel dist
# The image's Python must be the version that built the wheel.
ARG PYTHON=3.11
FROM python:${PYTHON}-slim

RUN --mount=target=/wheels pip install --no-cache-dir --only-binary :all: /wheels/*.whl
RUN useradd --uid 10001 bucketwheel && install -d -o bucketwheel -m 700 /data
USER 10001
VOLUME /data

# As variables, so that `docker exec ... bucketwheel status` finds the server too.
ENV BUCKETWHEEL_DATA_DIR=/data/bucketwheel BUCKETWHEEL_HOST=0.0.0.0 BUCKETWHEEL_HEALTH_PORT=7452
EXPOSE 7450 7452
HEALTHCHECK --interval=10s --timeout=5s \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:7452/readyz')"]

# With no shell in between, so that SIGTERM reaches the server and starts its drain.
ENTRYPOINT ["bucketwheel", "serve"]
