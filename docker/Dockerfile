# The server. Trainers can start from it too: it holds the client, and the demo's trainer.
# `--target build` keeps the C compiler, for `envserver build`.
FROM python:3.11 AS build
RUN python -m venv /opt/envserver
ENV PATH=/opt/envserver/bin:$PATH
COPY pyproject.toml CMakeLists.txt README.md LICENSE /source/
COPY native /source/native
COPY envserver /source/envserver
# Whatever else the envs need, such as "ale-py" for the Atari games.
ARG PACKAGES=""
RUN pip install --no-cache-dir /source $PACKAGES

FROM python:3.11-slim
# A new volume takes the owner and the mode of the directory that it is mounted on.
RUN groupadd --gid 10001 envserver \
    && useradd --create-home --uid 10001 --gid envserver envserver \
    && install -d -o envserver -g envserver -m 0700 /var/lib/envserver \
    && install -d -o envserver -g envserver -m 0750 /run/envserver
COPY --from=build /opt/envserver /opt/envserver
ENV PATH=/opt/envserver/bin:$PATH \
    ENVSERVER_STATE_DIR=/var/lib/envserver \
    ENVSERVER_SOCKET=/run/envserver/socket
USER 10001:10001
WORKDIR /home/envserver
HEALTHCHECK --interval=5s --timeout=15s --start-period=60s \
    CMD python -m envserver.server.monitoring.health "$ENVSERVER_SOCKET"
CMD ["envserver", "serve"]
