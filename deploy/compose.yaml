# Two nodes behind nginx, on Redis and PostgreSQL. docs/cluster.md explains the settings.
# This file has never been run: the project's tests have no Docker engine. They do check it with
# `docker compose config`, its settings with `keepwire check`, and run its nginx configuration.
#
# Put POSTGRES_PASSWORD, REDIS_PASSWORD and KEEPWIRE_ADMIN_TOKEN in deploy/.env (`openssl rand -hex 24` each).
# Build the holders' image once:
#   docker build -f deploy/Dockerfile -t keepwire-holder .
# Then, now and for each new release, which keeps every connection (see docs/deploying.md):
#   docker compose -f deploy/compose.yaml up -d --build
# Clients connect to 127.0.0.1:6001, and the console is on 127.0.0.1:6002.

name: keepwire

# A holder owns its node's address and ports. Any change to it, or to its image, closes that node's connections.
x-holder: &holder
  image: keepwire-holder  # It has no `build`, or `up --build` would change it.
  pull_policy: never
  command: [hold]
  restart: unless-stopped
  healthcheck: { disable: true }  # The image's check asks the server.
  ulimits:
    nofile: 1048576

x-node: &node
  build: { context: .., dockerfile: deploy/Dockerfile }
  restart: unless-stopped
  environment:
    KEEPWIRE_REDIS: redis://:${REDIS_PASSWORD:?}@redis
    KEEPWIRE_DATABASE: postgresql://keepwire:${POSTGRES_PASSWORD:?}@postgres/keepwire
    KEEPWIRE_ADMIN_TOKEN: ${KEEPWIRE_ADMIN_TOKEN:?}
    KEEPWIRE_PUBLIC_URL: http://127.0.0.1:6001
    KEEPWIRE_TRUSTED_PROXIES: 172.30.60.0/24
    KEEPWIRE_DRAIN_WINDOW: 20s
    KEEPWIRE_STOP_GRACE: 28s
  stop_grace_period: 30s
  ulimits:
    nofile: 1048576
  depends_on:
    postgres: { condition: service_healthy }
    redis: { condition: service_started }

services:
  holder-1:
    <<: *holder
    networks: { default: { aliases: [node-1] } }
    volumes: [node-1:/data]
    ports: ["127.0.0.1:6002:6002"]

  node-1:
    <<: *node
    network_mode: service:holder-1
    volumes: [node-1:/data]

  holder-2:
    <<: *holder
    networks: { default: { aliases: [node-2] } }
    volumes: [node-2:/data]

  node-2:
    <<: *node
    network_mode: service:holder-2
    volumes: [node-2:/data]

  proxy:
    image: nginx:1.28
    restart: unless-stopped
    ports: ["127.0.0.1:6001:6001"]
    configs: [{ source: nginx, target: /etc/nginx/nginx.conf }]
    ulimits:
      nofile: 1048576
    depends_on: [node-1, node-2]

  redis:
    image: valkey/valkey:8
    restart: unless-stopped
    # It saves nothing: nodes put presence back by themselves, and history gets a new epoch at any restart.
    command: [valkey-server, --save, "", --requirepass, "${REDIS_PASSWORD:?}"]

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: keepwire
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, keepwire]
      interval: 2s
      retries: 30

configs:
  nginx:
    content: |
      events { worker_connections 65536; }
      http {
        access_log off;
        map $$http_upgrade $$keepwire_connection { default upgrade; "" ""; }
        resolver 127.0.0.11 valid=2s;  # Docker's own: a container may come back at another address.
        upstream nodes {
          zone nodes 64k;
          least_conn;
          server node-1:6001 resolve;
          server node-2:6001 resolve;
          keepalive 32;
        }
        server {
          listen 6001 sndbuf=16k;  # Or keepwire cannot tell that a client is slow.
          location / {
            proxy_pass http://nodes;
            proxy_http_version 1.1;
            proxy_set_header Host $$host;
            proxy_set_header Upgrade $$http_upgrade;
            proxy_set_header Connection $$keepwire_connection;
            proxy_set_header X-Forwarded-For $$proxy_add_x_forwarded_for;
            proxy_buffering off;
            proxy_read_timeout 120s;
            client_max_body_size 8m;  # A full batch, after JSON escaping.
          }
        }
      }

networks:
  default:
    ipam:
      config: [{ subnet: 172.30.60.0/24 }]

volumes:
  node-1:
  node-2:
  postgres:
