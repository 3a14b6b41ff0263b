# riprap in front of Postgres and RabbitMQ, watched by Prometheus. For development: the passwords
# are public, and ports are published on loopback only. .env.example lists what can be changed.
name: riprap

services:
  riprap:
    build: ..
    environment:
      RIPRAP_POSTGRES__SERVERS: postgres:5432
      RIPRAP_AMQP__SERVERS: rabbitmq:5672
      # Some drivers, node-postgres among them, use no TLS unless they are told to.
      RIPRAP_POSTGRES__AUTH__ALLOW_CLEARTEXT: "true"
      # The status page needs a token, because the host's browser does not reach a container over loopback.
      RIPRAP_ADMIN__TOKEN: ${RIPRAP_ADMIN__TOKEN:-development}
      RIPRAP_POSTGRES__LOCK_TIMEOUT: ${RIPRAP_POSTGRES__LOCK_TIMEOUT:-10s}
      RIPRAP_POSTGRES__IDLE_IN_TRANSACTION_TIMEOUT: ${RIPRAP_POSTGRES__IDLE_IN_TRANSACTION_TIMEOUT:-60s}
      RIPRAP_POSTGRES__QUERY_TIMEOUT: ${RIPRAP_POSTGRES__QUERY_TIMEOUT:-30s}
      RIPRAP_POSTGRES__CONNECT_TIMEOUT: ${RIPRAP_POSTGRES__CONNECT_TIMEOUT:-15s}
      RIPRAP_POSTGRES__MAX_CONNECTIONS: ${RIPRAP_POSTGRES__MAX_CONNECTIONS:-20}
      RIPRAP_AMQP__PATIENT__RETRIES: ${RIPRAP_AMQP__PATIENT__RETRIES:-12}
      RIPRAP_AMQP__QUICK__RETRIES: ${RIPRAP_AMQP__QUICK__RETRIES:-3}
      RIPRAP_RUNTIME__LOG_FORMAT: ${RIPRAP_RUNTIME__LOG_FORMAT:-text}
    ports:
      - 127.0.0.1:6432:6432
      - 127.0.0.1:5673:5673
      - 127.0.0.1:9930:9930
    # riprap can start without its servers. It waits so that services which depend on riprap find them ready.
    depends_on:
      postgres:
        condition: service_healthy
      rabbitmq:
        condition: service_healthy
    # Longer than runtime.shutdown_timeout plus 7 s.
    stop_grace_period: 40s
    read_only: true
    # A replay keeps copies there of the messages that a full queue may drop.
    volumes: [/tmp]
    cap_drop: [ALL]

  postgres:
    image: postgres:18
    environment:
      POSTGRES_USER: ${POSTGRES_USER:-app}
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-app}
      POSTGRES_DB: ${POSTGRES_DB:-app}
    volumes:
      - postgres:/var/lib/postgresql
    healthcheck:
      # Checks over TCP, because the temporary server that creates the database does not listen on TCP.
      test: [CMD-SHELL, 'pg_isready -h 127.0.0.1 -U "$$POSTGRES_USER" -d "$$POSTGRES_DB"']
      interval: 5s
      start_period: 60s

  rabbitmq:
    image: rabbitmq:4.2
    # RabbitMQ stores its data under the host name, so the name must not change.
    hostname: rabbitmq
    # A health check that ran first as root would create a cookie that the broker cannot read.
    user: rabbitmq
    environment:
      RABBITMQ_DEFAULT_USER: ${RABBITMQ_DEFAULT_USER:-app}
      RABBITMQ_DEFAULT_PASS: ${RABBITMQ_DEFAULT_PASS:-app}
    volumes:
      - rabbitmq:/var/lib/rabbitmq
    healthcheck:
      test: [CMD, rabbitmq-diagnostics, -q, check_port_listener, "5672"]
      interval: 5s
      start_period: 60s

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus:/etc/prometheus:ro
    ports:
      - 127.0.0.1:9090:9090

volumes:
  postgres:
  rabbitmq:
