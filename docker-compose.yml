# `docker compose up`, then open the console at http://127.0.0.1:8080 and Grafana at http://127.0.0.1:3000.
# The console's password: `docker compose exec console cat /secrets/console/password`. See docs/deployment.md.
# `docker compose --profile llm up` adds a local LLM, for second opinions and incident summaries.
# scripts/stack runs this file's commands without containers, so keep them in list form.
name: flowsieve

x-confined: &confined
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-logging: &logging
  driver: json-file
  options: { max-size: 10m, max-file: "3" }

x-flowsieve: &flowsieve
  <<: *confined
  build: { context: ., dockerfile: deploy/Dockerfile, target: detector }
  logging: *logging
  environment:
    FLOWSIEVE_BOOTSTRAP: kafka:19092

x-trainer: &trainer
  <<: *flowsieve
  build: { context: ., dockerfile: deploy/Dockerfile, target: trainer }
  volumes: ["traffic:/traffic:ro", "models:/models"]

x-service: &service
  <<: *flowsieve
  restart: unless-stopped
  stop_grace_period: 30s
  networks:
    default:
      aliases: [flowsieve-metrics] # one name for every replica of every service, which Prometheus looks up
  healthcheck:
    test:
      - CMD
      - python3
      - -c
      - import http.client as h; c = h.HTTPConnection("127.0.0.1:9464"); c.request("GET", "/health"); exit(c.getresponse().status != 200)
    interval: 10s
    timeout: 5s
    start_period: 60s

x-store-client: &store-client
  build: { context: ., dockerfile: deploy/Dockerfile, target: console }
  environment:
    FLOWSIEVE_BOOTSTRAP: kafka:19092
    FLOWSIEVE_STORE: postgresql://flowsieve@postgres:5432/flowsieve
    PGPASSFILE: /secrets/store/pgpass

services:
  passwords: # generated at the first start, each into a volume of its own
    <<: *flowsieve
    network_mode: none
    entrypoint: [python3, /compose/create_passwords.py]
    command: [/secrets/postgres, /secrets/store, /secrets/grafana, /secrets/console]
    volumes:
      - ./deploy/compose:/compose:ro
      - postgres-secret:/secrets/postgres
      - store-secret:/secrets/store
      - grafana-secret:/secrets/grafana
      - console-secret:/secrets/console

  postgres:
    image: &postgres-image postgres:17.7-bookworm
    restart: unless-stopped
    logging: *logging
    user: postgres
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    shm_size: 256m
    volumes: ["postgres:/var/lib/postgresql/data", "postgres-secret:/secrets/postgres:ro"]
    environment:
      POSTGRES_PASSWORD_FILE: /secrets/postgres/password
    healthcheck: # over TCP, since the server that initializes the volume listens only on a socket
      test: [CMD, pg_isready, --quiet, --dbname, "postgresql://postgres@127.0.0.1:5432/postgres"]
      interval: 10s
      timeout: 5s
      start_period: 120s
    depends_on:
      passwords: { condition: service_completed_successfully }

  database:
    <<: *confined
    image: *postgres-image
    logging: *logging
    user: "10001:10001" # libpq reads a password file only if it is this user's alone
    tmpfs: [/tmp, /var/lib/postgresql/data] # or the image would create an anonymous volume
    entrypoint: [psql, --no-psqlrc, --no-password, --quiet, --set=ON_ERROR_STOP=1]
    command:
      [--file=/compose/set-up.sql, --file=/grafana/read-only-role.sql, "postgresql://postgres@postgres:5432/postgres"]
    environment:
      PGPASSFILE: /secrets/postgres/pgpass
      STORE_PASSWORD_FILE: /secrets/store/password
      GRAFANA_PASSWORD_FILE: /secrets/grafana/password
    volumes:
      - ./deploy/compose:/compose:ro
      - ./grafana:/grafana:ro
      - postgres-secret:/secrets/postgres:ro
      - store-secret:/secrets/store:ro
      - grafana-secret:/secrets/grafana:ro
    depends_on:
      postgres: { condition: service_healthy }

  kafka:
    image: apache/kafka:4.3.1
    restart: unless-stopped
    logging: *logging
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      # A broker tells clients where to reconnect, so containers and the host each need a listener.
      KAFKA_LISTENERS: INTERNAL://0.0.0.0:19092,HOST://0.0.0.0:9092,CONTROLLER://kafka:29093
      KAFKA_ADVERTISED_LISTENERS: INTERNAL://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INTERNAL:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:29093
      KAFKA_OFFSETS_TOPIC_NUM_PARTITIONS: 4
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]
      interval: 15s
      timeout: 15s
      start_period: 120s

  topics:
    <<: *flowsieve
    command: [topics, --partitions, "${PARTITIONS:-6}", --retention-hours, "24", --retention-mb, "256"]
    depends_on:
      kafka: { condition: service_healthy }

  traffic:
    <<: *flowsieve
    command: [traffic, /data, --out, /traffic, --label, "${LABEL_COLUMN:-}", --benign, "${BENIGN_CLASS:-}"]
    volumes: ["${DATA_FOLDER:-./data}:/data:ro", "traffic:/traffic"]

  trainer:
    <<: *trainer
    command: [train, /traffic/training.jsonl, --out, /models/live, --trials, "${TRIALS:-5}"]
    depends_on:
      traffic: { condition: service_completed_successfully }

  shadow-trainer: # a candidate to compare with: untuned, and with half the false alarms
    <<: *trainer
    command: [train, /traffic/training.jsonl, --out, /models/shadow, --trials, "0", --false-alarms, "0.005"]
    depends_on:
      traffic: { condition: service_completed_successfully }

  detector:
    <<: *service
    command:
      [detect, /models/live, --shadow, /models/shadow, --indicators, /traffic/indicators.txt, --metrics, "0.0.0.0:9464"]
    volumes: ["models:/models:ro", "traffic:/traffic:ro"]
    depends_on:
      topics: { condition: service_completed_successfully }
      trainer: { condition: service_completed_successfully }
      shadow-trainer: { condition: service_completed_successfully }

  incidents:
    <<: [*store-client, *service]
    command: [incidents, --store-retention, "${RETENTION_DAYS:-7}", --metrics, "0.0.0.0:9464"]
    volumes: ["store-secret:/secrets/store:ro"]
    depends_on:
      topics: { condition: service_completed_successfully }
      database: { condition: service_completed_successfully }

  console:
    <<: [*store-client, *flowsieve]
    restart: unless-stopped
    command: [console, --listen, "0.0.0.0:8080", --password-file, /secrets/console/password]
    ports: ["127.0.0.1:8080:8080"]
    volumes: ["store-secret:/secrets/store:ro", "console-secret:/secrets/console:ro"]
    healthcheck:
      test:
        - CMD
        - python3
        - -c
        - import http.client as h; c = h.HTTPConnection("127.0.0.1:8080"); c.request("GET", "/health"); exit(c.getresponse().status != 200)
      interval: 10s
      timeout: 5s
      start_period: 60s
    depends_on:
      database: { condition: service_completed_successfully }

  replay:
    <<: *flowsieve
    restart: unless-stopped
    command: [feed, /traffic, --rate, "${RATE:-500}"]
    volumes: ["traffic:/traffic"]
    depends_on:
      detector: { condition: service_healthy }

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.13.2
    restart: unless-stopped
    logging: *logging
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=15d
      - --storage.tsdb.retention.size=2GB
      - --web.listen-address=0.0.0.0:9090
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./deploy/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 10s
      timeout: 5s
      start_period: 60s

  grafana:
    image: grafana/grafana:13.1.0
    restart: unless-stopped
    logging: *logging
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
      - grafana-secret:/secrets/grafana:ro
    environment:
      # There is no account, and so no password: anyone on this machine may look, and nobody may edit.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/security.json
      # Each of these would contact another machine.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_PLUGINS_PLUGIN_ADMIN_ENABLED: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
      GF_SNAPSHOTS_EXTERNAL_ENABLED: "false"
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 10s
      timeout: 5s
      start_period: 120s
    depends_on:
      prometheus: { condition: service_started }
      database: { condition: service_completed_successfully }

  llm:
    <<: *confined
    profiles: [llm, summaries]
    image: ghcr.io/ggml-org/llama.cpp:server-b11718
    restart: unless-stopped
    logging: *logging
    command:
      [--hf-repo, "${LLM_REPO:-Qwen/Qwen3-1.7B-GGUF:Q8_0}", --host, 0.0.0.0, --port, "8080",
       --ctx-size, "4096", --parallel, "1", --threads, "${LLM_THREADS:--1}"]
    environment:
      LLAMA_ARG_CACHE_RAM: "512" # MiB of earlier prompts; the default is 8 GiB
    volumes: ["llm:/root/.cache"]
    healthcheck:
      test: [CMD, curl, --silent, --fail, "http://127.0.0.1:8080/health"]
      interval: 10s
      timeout: 5s
      start_period: 30m # the first start downloads the model

  router: # second opinions and incident summaries
    <<: *service
    profiles: [llm]
    command:
      [route, /models/live, --llm, "http://llm:8080", --llm-send-addresses, --site-notes, /site/notes.txt,
       --metrics, "0.0.0.0:9464"]
    volumes: ["models:/models:ro", &site-notes "${SITE_DIRECTORY:-./deploy/compose/site}:/site:ro"]
    depends_on:
      llm: { condition: service_healthy }
      topics: { condition: service_completed_successfully }
      trainer: { condition: service_completed_successfully }

  summarizer: # incident summaries alone, which need no trained model
    <<: *service
    profiles: [summaries]
    command:
      [route, --llm, "http://llm:8080", --llm-send-addresses, --site-notes, /site/notes.txt, --metrics, "0.0.0.0:9464"]
    volumes: [*site-notes]
    depends_on:
      llm: { condition: service_healthy }
      topics: { condition: service_completed_successfully }

volumes:
  kafka:
  traffic:
  models:
  prometheus:
  grafana:
  llm:
  postgres:
  postgres-secret:
  store-secret:
  grafana-secret:
  console-secret:
