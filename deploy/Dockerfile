# From the checkout's root:
#   docker build -f deploy/Dockerfile -t flowsieve:0.1.0 .                            no extra
#   docker build -f deploy/Dockerfile --target console -t flowsieve-console:0.1.0 .   adds the store and the console
#   docker build -f deploy/Dockerfile --target trainer -t flowsieve-trainer:0.1.0 .   adds training to that
#   docker build -f deploy/Dockerfile --target llm -t flowsieve-llm:0.1.0 .           console, and runs a GGUF file
# With --build-arg EXTRAS=pcap, each target can also read captures and capture on an interface.
# The targets share their layers. A change to the source rebuilds only the `package` stage, once for all of them.
FROM python:3.11.14-slim-bookworm AS base
# The base image has no bytecode for the standard library, and a read-only root could not keep any.
RUN python3 -m compileall -q -j 0 -x '/(site-packages|tests?|lib2to3|idlelib|tkinter|turtledemo)/' \
      "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" \
    && useradd --uid 10001 --user-group --no-create-home --home-dir /tmp flowsieve \
    && install -d -o flowsieve -g flowsieve /models /traffic /state \
      /secrets/console /secrets/grafana /secrets/postgres /secrets/store
ENV PATH=/opt/flowsieve/bin:$PATH
ENTRYPOINT ["flowsieve"]
CMD ["--help"]

# Only these lists reach the library stages, so other edits of pyproject.toml leave them cached.
FROM base AS requirements
ARG EXTRAS=
COPY pyproject.toml constraints.txt deploy/list_requirements.py deploy/install-libraries /src/
RUN cd /src && mkdir /setup && cp constraints.txt install-libraries /setup \
    && python3 list_requirements.py pyproject.toml "$EXTRAS" >/setup/detector.txt \
    && python3 list_requirements.py pyproject.toml console >/setup/console.txt \
    && python3 list_requirements.py pyproject.toml console,train >/setup/trainer.txt

FROM base AS detector-libraries
COPY --from=requirements /setup /setup
RUN --mount=type=cache,target=/root/.cache/pip \
    apt-get update && apt-get install -y --no-install-recommends binutils \
    && /setup/install-libraries /opt/flowsieve /setup/detector.txt /setup/constraints.txt \
    && apt-get purge -y --auto-remove binutils && apt-get clean && rm -rf /var/lib/apt/lists/*

FROM detector-libraries AS console-libraries
RUN --mount=type=cache,target=/root/.cache/pip \
    /setup/install-libraries /opt/flowsieve /setup/console.txt /setup/constraints.txt

FROM console-libraries AS trainer-libraries
RUN --mount=type=cache,target=/root/.cache/pip \
    apt-get update && apt-get install -y --no-install-recommends libgomp1 \
    && /setup/install-libraries /opt/flowsieve /setup/trainer.txt /setup/constraints.txt \
    && apt-get clean && rm -rf /var/lib/apt/lists/*

FROM base AS llm-requirements
COPY pyproject.toml constraints.txt deploy/list_requirements.py /src/
RUN cd /src && mkdir /setup && python3 list_requirements.py pyproject.toml llm >/setup/llm.txt \
    && grep '^llama-cpp-python==' constraints.txt >/setup/llama.txt

# Compiling llama.cpp takes minutes, so only its own version reaches this stage. Like the kernels, it is compiled for a
# baseline CPU and not for the builder's.
FROM base AS llama-wheel
COPY --from=llm-requirements /setup/llama.txt /setup/
RUN apt-get update && apt-get install -y --no-install-recommends g++ make && python3 -m venv /build \
    && CMAKE_ARGS=-DGGML_NATIVE=OFF /build/bin/pip wheel --no-deps --wheel-dir /wheels --requirement /setup/llama.txt

FROM console-libraries AS llm-libraries
COPY --from=llm-requirements /setup/llm.txt /setup/
RUN --mount=type=cache,target=/root/.cache/pip --mount=from=llama-wheel,source=/wheels,target=/wheels \
    apt-get update && apt-get install -y --no-install-recommends libgomp1 \
    && PIP_FIND_LINKS=/wheels /setup/install-libraries /opt/flowsieve /setup/llm.txt /setup/constraints.txt \
    && install -d -o flowsieve -g flowsieve /llm && apt-get clean && rm -rf /var/lib/apt/lists/*
ENV HF_HOME=/llm

FROM detector-libraries AS package
RUN /opt/flowsieve/venv/bin/python -m ensurepip
COPY . /src
RUN --mount=type=cache,target=/root/.cache/pip --mount=type=cache,id=flowsieve-kernels,target=/kernels,sharing=locked \
    /src/deploy/install-package /opt/flowsieve /kernels && mkdir /package && cd /opt/flowsieve \
    && cp -a --parents bin kernels venv/bin/flowsieve venv/lib/*/site-packages/flowsieve* /package

FROM trainer-libraries AS trainer
COPY --from=package /package /opt/flowsieve
USER 10001:10001

FROM llm-libraries AS llm
COPY --from=package /package /opt/flowsieve
USER 10001:10001

FROM console-libraries AS console
COPY --from=package /package /opt/flowsieve
USER 10001:10001

FROM detector-libraries AS detector
COPY --from=package /package /opt/flowsieve
USER 10001:10001
