# docker compose up                   the server
# docker compose --profile demo up    and two trainers: on shared memory, and over TCP
# docs/guides/serving.md shows how to open it to other hosts, and to add envs and trainers.

x-image: &image
  build:
    context: .
    dockerfile: docker/Dockerfile
    args:
      PACKAGES: ${ENVSERVER_PACKAGES:-} # ale-py, for the Atari games
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-trainer: &trainer
  <<: *image
  profiles: [demo]
  depends_on:
    server:
      condition: service_healthy
  healthcheck:
    disable: true

services:
  server:
    <<: *image
    restart: unless-stopped
    # Pools and replays live here. It is a limit, and takes no memory until they use it.
    shm_size: ${ENVSERVER_SHM_SIZE:-4gb}
    # It stops at once, unless it has large replays to save.
    stop_grace_period: 10m
    environment:
      ENVSERVER_LISTEN: tcp://0.0.0.0:7557
      ENVSERVER_SHARE_WITH_GROUP: "true"
    ports:
      - ${ENVSERVER_PUBLISH:-127.0.0.1:7557}:7557
    volumes:
      - state:/var/lib/envserver
      - socket:/run/envserver

  shm-trainer:
    <<: *trainer
    command: [python, -m, envserver.demo, --label, shm-trainer]
    network_mode: none
    environment:
      ENVSERVER_ADDRESS: ipc:///run/envserver/socket
    volumes:
      - socket:/run/envserver

  # It reads the key from the server's volume. A real trainer is given ENVSERVER_KEY instead.
  tcp-trainer:
    <<: *trainer
    command:
      - sh
      - -c
      - ENVSERVER_KEY=$$(envserver key) exec python -m envserver.demo --label tcp-trainer
    environment:
      ENVSERVER_ADDRESS: tcp://server:7557
    volumes:
      - state:/var/lib/envserver:ro

  # docker compose --profile gpu up: PPO on a GPU. The trainer starts its copier in this container,
  # so the two share the GPU and the namespaces, as CUDA IPC needs.
  gpu-trainer:
    profiles: [gpu]
    build:
      context: .
      dockerfile: docker/Dockerfile.gpu
    init: true
    depends_on:
      server:
        condition: service_healthy
    environment:
      ENVSERVER_ADDRESS: ipc:///run/envserver/socket
    volumes:
      - socket:/run/envserver
    ulimits:
      memlock: -1
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

volumes:
  state: # The access key, and saved replays.
  socket:
