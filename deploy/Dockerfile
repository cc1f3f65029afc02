# Build from the repository's root: docker build -f deploy/Dockerfile -t streamens .
FROM python:3.14-slim

# Kernels are cached for one kind of processor. This level runs on nearly any x86-64 server, so
# that the cache from the build still serves elsewhere. On Arm, pass "generic".
ARG CPU=x86-64-v3
ENV NUMBA_CPU_NAME=${CPU} NUMBA_CPU_FEATURES="" NUMBA_CACHE_DIR=/var/cache/streamens

COPY pyproject.toml constraints.txt README.md /source/
COPY streamens /source/streamens
COPY connectors /source/connectors
COPY scenarios /source/scenarios
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[s3]" \
    && useradd --uid 10001 --create-home streamens \
    && install -d -o streamens /var/cache/streamens /var/lib/streamens

USER 10001
WORKDIR /var/lib/streamens
ARG MODELS="mixture forest"
RUN for model in ${MODELS}; do streamens replay segments --model "$model" || exit 1; done

EXPOSE 9464
ENTRYPOINT ["streamens"]
CMD ["run", "/etc/streamens/config.toml"]
