# docker compose --file deploy/compose.yaml up --build
name: triptych

services:
  server:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    image: triptych
    # Arguments for `triptych serve`.
    command: ["${SOURCE:-starter}"]
    environment:
      - HF_TOKEN
      - TRIPTYCH_API_KEY
    # Triton has no login, so the ports are published on loopback alone.
    ports:
      - 127.0.0.1:8000:8000
      - 127.0.0.1:8001:8001
      - 127.0.0.1:8002:8002
      - 127.0.0.1:9000:9000
    shm_size: 2g
    volumes:
      - data:/data
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
    # The test is the image's. The first start downloads the model and builds its engines.
    healthcheck:
      start_period: 60m
      interval: 10s
      retries: 6
    init: true
    restart: on-failure:3
    stop_grace_period: 20s

volumes:
  data:
