# A trainer and two workers on a network of their own. No port is published.
#   docker compose --file deploy/compose.yaml up --build
# TORCH=cpu builds the image without CUDA.
# RUN_FOLDER names a folder with another run.toml. docs/guides/public-runs.md has the rest.
name: rollswarm

x-node: &node
  build:
    context: ..
    args:
      TORCH: ${TORCH:-}
      TORCH_INDEX: ${TORCH_INDEX:-}
      VLLM: ${VLLM:-}
  init: true
  # Status 0 means that the run has ended. Docker cannot tell 75, which a restart may fix, from 77 or 78.
  restart: on-failure:5
  environment:
    ROLLSWARM_LOG_FORMAT: ${ROLLSWARM_LOG_FORMAT:-text}
  stop_grace_period: 30s
  read_only: true
  tmpfs: [/tmp]  # The libp2p daemon's sockets.
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-worker: &worker
  <<: *node
  entrypoint: [sh, -c]
  command: ['exec rollswarm join "$$(cat /invite/invite)" --name "$$(hostname)" --threads 1']
  depends_on:
    invite:
      condition: service_completed_successfully

services:
  trainer:
    <<: *node
    command: train /job/run.toml --dir /data/run --name trainer --workers 0 --listen 4001
    volumes:
      - trainer:/data
      - ${RUN_FOLDER:-../examples/arithmetic}:/job:ro
    networks:
      default:
        ipv4_address: 172.29.41.10  # The invite names it, so it must outlast a restart.
    healthcheck:
      test: [CMD, test, -s, /data/run/invite]
      interval: 5s
      start_period: 1h  # The first start downloads the model.

  # The trainer's folder holds owner.key, so the workers get a copy of the invite and nothing else.
  invite:
    <<: *node
    entrypoint: [cp, /trainer/run/invite, /data/invite]
    network_mode: none
    volumes: ["trainer:/trainer:ro", "invite:/data"]
    depends_on:
      trainer:
        condition: service_healthy

  # Each worker needs a key, and so a volume, of its own: add services, not replicas.
  worker-1:
    <<: *worker
    hostname: worker-1
    volumes: ["worker-1:/data", "invite:/invite:ro"]

  worker-2:
    <<: *worker
    hostname: worker-2
    volumes: ["worker-2:/data", "invite:/invite:ro"]

networks:
  default:
    ipam:
      config:
        - subnet: 172.29.41.0/24
          ip_range: 172.29.41.128/25

volumes:
  trainer:
  invite:
  worker-1:
  worker-2:
