# A coordinator and a worker on one machine, with TLS and a worker token that are made on the first start.
#   docker compose --file deploy/docker/compose.yaml up --build --detach
name: muster

x-muster: &muster
  image: muster:0.1.0
  pull_policy: never
  init: true
  environment:
    MUSTER_ADDR: coordinator:7470
    MUSTER_TLS_DIR: /etc/muster/tls
    MUSTER_TOKEN_FILE: /var/lib/muster/admin.token

services:
  certificates:
    <<: *muster
    build: {context: ../.., dockerfile: deploy/docker/Dockerfile}
    pull_policy: build
    command:
      - sh
      - -ec
      - |
        test -e /mnt/authority/ca.key || muster tls init /mnt/authority coordinator worker
        for host in coordinator worker; do cp -RT /mnt/authority/hosts/$$host /mnt/$$host/tls; done
    volumes:
      - authority:/mnt/authority
      - coordinator-secrets:/mnt/coordinator
      - worker-secrets:/mnt/worker

  coordinator:
    <<: *muster
    command: [muster-coordinator, --state-dir, /var/lib/muster, --listen, "0.0.0.0:7470", --http, "0.0.0.0:7471"]
    restart: unless-stopped
    depends_on:
      certificates: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, muster, nodes]
      interval: 5s
    ports: ["127.0.0.1:7470:7470", "127.0.0.1:7471:7471"]
    volumes:
      - coordinator-secrets:/etc/muster:ro
      - coordinator-state:/var/lib/muster
      - work:/work

  worker-token:
    <<: *muster
    command:
      - sh
      - -ec
      - test -s /etc/muster/worker.token || muster token create nodes --role worker --to /etc/muster/worker.token
    depends_on:
      coordinator: {condition: service_healthy}
    volumes:
      - coordinator-state:/var/lib/muster:ro
      - worker-secrets:/etc/muster

  worker:
    <<: *muster
    command: [muster-worker, --name, worker, --advertise, worker, --token-file, /etc/muster/worker.token]
    restart: unless-stopped
    stop_grace_period: 11m
    shm_size: 1gb
    depends_on:
      worker-token: {condition: service_completed_successfully}
      coordinator: {condition: service_healthy}
    volumes:
      - worker-secrets:/etc/muster:ro
      - worker-state:/var/lib/muster
      - work:/work

volumes:
  authority:
  coordinator-secrets:
  coordinator-state:
  work:
  worker-secrets:
  worker-state:
