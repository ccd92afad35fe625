# docs/deployment.md describes the build arguments. tests/packaging/ carries out these steps.
# SQLite comes with the pinned apsw package, so the base image has no effect on it.
FROM python:3.11-slim-bookworm AS base
ENV PATH=/app/venv/bin:$PATH \
    VIRTUAL_ENV=/app/venv \
    PYTHONPYCACHEPREFIX=/app/bytecode \
    PYTHONUNBUFFERED=1 \
    SQL_ENV_CACHE=/app/data \
    HF_HOME=/tmp/huggingface
USER 1000:1000


FROM base AS packages
ENV HOME=/tmp PATH=/tmp/uv/bin:$PATH PYTHONPYCACHEPREFIX=/tmp/bytecode UV_NO_CACHE=1
COPY --chown=1000:1000 pyproject.toml uv.lock /app/
WORKDIR /app
# gradio serves only OpenEnv's stock web page, which this server replaces.
RUN python3 -m pip install --quiet --no-compile --target /tmp/uv uv==0.13.15 \
    && uv venv /app/venv \
    && uv export --quiet --locked --no-default-groups --no-emit-project --prune gradio \
        --output-file /tmp/requirements.txt \
    && uv pip install --quiet --no-deps --requirement /tmp/requirements.txt
COPY --chown=1000:1000 . /tmp/source
RUN uv pip install --no-deps /tmp/source


FROM packages AS build
ENV PYTHONPYCACHEPREFIX=/app/bytecode
ARG POSTGRES=0
RUN [ "$POSTGRES" = 0 ] \
    || { uv export --quiet --locked --no-default-groups --no-emit-project --prune gradio \
            --extra postgres --output-file /tmp/postgres.txt \
        && uv pip install --quiet --no-deps --requirement /tmp/postgres.txt; }
ARG SPIDER=1
ARG SPIDER_URL=
ARG SPIDER_SHA256=
RUN [ "$SPIDER" = 0 ] \
    || sql-env data fetch spider ${SPIDER_URL:+--from "$SPIDER_URL"} \
        ${SPIDER_SHA256:+--sha256 "$SPIDER_SHA256"} \
    || { rm -rf /app/data; printf '%s\n' >&2 \
        '########################################################################' \
        '# WARNING: SPIDER WAS NOT FETCHED. The image serves only built-in tasks.' \
        '########################################################################'; }
ARG TOKENIZER=
RUN [ -z "$TOKENIZER" ] || python -c "import sys, transformers; \
transformers.AutoTokenizer.from_pretrained(sys.argv[1]).save_pretrained('/app/tokenizer')" \
    "$TOKENIZER"
# Making the app proves that the data and tokenizer load, and leaves bytecode for just the modules
# that the server needs, which a read-only root could not keep.
RUN SQL_ENV_TOKENIZER=${TOKENIZER:+/app/tokenizer} python -c "import uvicorn; \
from sql_env.server.app import create_app; create_app()" \
    && chmod -R a+rX /app


FROM base
ARG POSTGRES=0
USER 0:0
# PostgreSQL's initdb needs its user to have a name.
RUN [ "$POSTGRES" = 0 ] \
    || { apt-get update && apt-get install --yes --no-install-recommends postgresql libfaketime \
        && rm -rf /var/lib/apt/lists/* && useradd --uid 1000 --no-create-home sqlenv; }
USER 1000:1000
COPY --from=build /app /app
ARG TOKENIZER=
ENV SQL_ENV_TOKENIZER=${TOKENIZER:+/app/tokenizer} SQL_ENV_HOST=0.0.0.0 PORT=7860
EXPOSE 7860
HEALTHCHECK --interval=30s --timeout=10s --start-period=60s CMD ["python", "-c", \
    "import http.client, os; \
c = http.client.HTTPConnection('127.0.0.1', int(os.getenv('PORT') or 7860)); \
c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
# Loading a tokenizer and running several workers each need a temporary folder.
CMD ["sh", "-c", "[ -w /tmp ] || export TMPDIR=/dev/shm; exec server"]
