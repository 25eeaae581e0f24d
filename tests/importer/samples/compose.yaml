# A Laravel project with Soketi beside it.
x-limits: &limits
  SOKETI_DEFAULT_APP_MAX_CONNS: 500
  SOKETI_DEFAULT_APP_ENABLE_CLIENT_MESSAGES: true
  SOKETI_DEFAULT_APP_MAX_CLIENT_EVENTS_PER_SEC: 50

services:
  web:
    image: shop
    environment:
      PORT: 80
  sockets:
    image: quay.io/soketi/soketi:1.6-16-debian
    environment:
      <<: *limits
      SOKETI_DEFAULT_APP_ID: "007"
      SOKETI_DEFAULT_APP_KEY: ${SHOP_KEY:-shopkey}
      SOKETI_DEFAULT_APP_SECRET: "pa$$word #1"
      SOKETI_ADAPTER_DRIVER: redis
      SOKETI_DB_REDIS_HOST: cache
    ports:
      - "127.0.0.1:${SOCKETS_PORT:-7001}:6001"
      - "9601:9601"
  cache:
    image: redis:7
