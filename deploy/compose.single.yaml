# One server, whose connections stay open when its container is replaced. docs/deploying.md explains it.
# This file has never been run: the project's tests have no Docker engine. They do check it with
# `docker compose config`, and replace a server in containers that are laid out like these.
#
# From the root of a checkout, build the holder's image once:
#   docker build -f deploy/Dockerfile -t keepwire-holder .
# Then, now and for each new release:
#   docker compose -f deploy/compose.single.yaml up -d --build

name: keepwire

services:
  # Any change here, or to its image, replaces both containers and closes every connection.
  holder:
    image: keepwire-holder  # It has no `build`, or `up --build` would change it.
    pull_policy: never
    command: [hold]
    restart: unless-stopped
    healthcheck: { disable: true }  # The image's check asks the server.
    ports: ["6001:6001", "127.0.0.1:6002:6002"]
    volumes: [data:/data]
    ulimits:
      nofile: 1048576

  keepwire:
    build: { context: .., dockerfile: deploy/Dockerfile }
    network_mode: service:holder
    restart: unless-stopped
    stop_grace_period: 15s
    volumes: [data:/data]
    ulimits:
      nofile: 1048576

volumes:
  data:
