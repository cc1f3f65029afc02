# STREAMENS_HTTP_TOKEN=choose-one docker compose -f deploy/compose.yaml up --build
name: streamens

x-streamens: &streamens
  # No `image`: Compose builds services in parallel, which can fail if they share a tag.
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  depends_on:
    kafka:
      condition: service_healthy

services:
  kafka:
    image: apache/kafka:4.4.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_LISTENERS: INSIDE://:19092,HOST://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    # The offsets here and the service's snapshots belong together; `down -v` removes both.
    volumes: [kafka:/var/lib/kafka/data]
    ports: ["127.0.0.1:9092:9092"]
    healthcheck:
      test: /opt/kafka/bin/kafka-topics.sh --bootstrap-server kafka:19092 --list
      interval: 10s
      timeout: 20s
      retries: 12

  streamens:
    <<: *streamens
    environment:
      STREAMENS_HTTP_TOKEN: ${STREAMENS_HTTP_TOKEN:-}
    volumes:
      - ./config.toml:/etc/streamens/config.toml:ro
      - state:/var/lib/streamens
    ports: ["127.0.0.1:9464:9464"]
    restart: on-failure
    stop_grace_period: 40s

  publisher:
    <<: *streamens
    command: >-
      publish tour --bootstrap kafka:19092 --topic events --label-topic labels
      --delay 100 --rate 40

  prometheus:
    image: prom/prometheus:v3.17.0
    volumes: [./prometheus:/etc/prometheus:ro]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:13.4.1
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/model.json
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  kafka:
  state:
