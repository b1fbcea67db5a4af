# `docker compose up` serves http://127.0.0.1:8000 and prints an admin key. See docs/deployment.md.
# tests/support/services.py runs these commands with these variables.
name: segsearch

x-segsearch: &segsearch
  build:
    context: .
    target: cpu
  environment:
    SEGSEARCH_MODEL: ${SEGSEARCH_MODEL:-}
    SEGSEARCH_CORS_ORIGINS: ${SEGSEARCH_CORS_ORIGINS:-}
    SEGSEARCH_DATABASE_URL: postgresql://segsearch@postgres:5432/segsearch
    SEGSEARCH_REDIS_URL: redis://redis:6379
    SEGSEARCH_SEARCH_URL: http://search:8000
    SEGSEARCH_SECRETS: /var/lib/segsearch/secrets
    SEGSEARCH_DATA: /var/lib/segsearch/index
  volumes:
    - secrets:/var/lib/segsearch/secrets:ro
    - index:/var/lib/segsearch/index
    - models:/var/cache/segsearch
  depends_on:
    init:
      condition: service_completed_successfully
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  stop_grace_period: 30s
  logging: &logging
    driver: local

services:
  gateway:
    <<: *segsearch
    command: [segsearch, gateway, --host, 0.0.0.0, --port, "8000"]
    ports: ["127.0.0.1:${SEGSEARCH_PORT:-8000}:8000"]

  worker:
    <<: *segsearch
    command: [segsearch, worker, --host, 0.0.0.0, --port, "8000"]

  search:
    <<: *segsearch
    command: [segsearch, search-service, --host, 0.0.0.0, --port, "8000"]

  init:
    <<: *segsearch
    command: [segsearch, init]
    depends_on:
      postgres:
        condition: service_healthy
      redis:
        condition: service_started
    # The admin key is printed to the terminal of `docker compose up` and is not logged.
    logging:
      driver: none
    healthcheck:
      disable: true
    restart: "no"

  secrets:
    <<: *segsearch
    # Postgres and Redis run as other users, so the files are world-readable within the volume.
    command:
      - sh
      - -euc
      - |
        cd "$$SEGSEARCH_SECRETS"
        for name in database_password redis_password service_token; do
          test -s segsearch_$$name || od -An -N24 -tx1 /dev/urandom | tr -d ' \n' >segsearch_$$name
        done
    volumes: ["secrets:/var/lib/segsearch/secrets"]
    depends_on: {}
    healthcheck:
      disable: true
    restart: "no"

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: segsearch
      POSTGRES_DB: segsearch
      POSTGRES_PASSWORD_FILE: /var/lib/segsearch/secrets/segsearch_database_password
    command: [postgres, -c, max_connections=300]
    volumes:
      - secrets:/var/lib/segsearch/secrets:ro
      - postgres:/var/lib/postgresql/data
    depends_on: &after-secrets
      secrets:
        condition: service_completed_successfully
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, segsearch]
      interval: 3s
      start_period: 5m
    shm_size: 256mb
    restart: unless-stopped
    logging: *logging

  redis:
    image: redis:8
    user: redis
    # Persistence is off: the data is disposable, and a snapshot would retain queued images.
    command:
      - sh
      - -euc
      - |
        password=$$(cat /var/lib/segsearch/secrets/segsearch_redis_password)
        exec redis-server --bind 0.0.0.0 --port 6379 --save '' --requirepass "$$password"
    volumes: ["secrets:/var/lib/segsearch/secrets:ro"]
    depends_on: *after-secrets
    restart: unless-stopped
    logging: *logging

volumes:
  postgres:
  secrets:
  index:
  models:
