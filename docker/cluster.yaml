# DATABASE_PASSWORD=secret docker compose -f docker/cluster.yaml up --wait
#
# Two nodes and their database on one machine, to try a cluster. In production the database needs
# a synchronous standby, and each part a machine of its own: see docs/cluster.md.
name: leveret-cluster

x-node: &node
  image: leveret
  pull_policy: never
  depends_on:
    database:
      condition: service_healthy
  restart: unless-stopped

x-environment: &environment
  LEVERET_CLUSTER: postgresql://leveret@database/leveret
  PGPASSWORD: ${DATABASE_PASSWORD:?choose a password for the database}
  # Choose another login before you publish the ports beyond loopback.
  RABBITMQ_DEFAULT_USER: ${RABBITMQ_DEFAULT_USER:-guest}
  RABBITMQ_DEFAULT_PASS: ${RABBITMQ_DEFAULT_PASS:-guest}

services:
  database:
    image: postgres:15
    environment:
      POSTGRES_USER: leveret
      POSTGRES_PASSWORD: ${DATABASE_PASSWORD:?choose a password for the database}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      test: ["CMD", "pg_isready", "--host", "127.0.0.1", "--username", "leveret"]
      interval: 2s
      retries: 30
    restart: unless-stopped

  one:
    <<: *node
    # For both nodes: two builds of one tag would race.
    build:
      context: ..
      dockerfile: docker/Dockerfile
    environment:
      <<: *environment
      LEVERET_NODE_NAME: one
    ports:
      - 127.0.0.1:5672:5672
      - 127.0.0.1:15672:15672
    volumes:
      - one:/var/lib/rabbitmq

  two:
    <<: *node
    environment:
      <<: *environment
      LEVERET_NODE_NAME: two
    ports:
      - 127.0.0.1:5673:5672
      - 127.0.0.1:15673:15672
    volumes:
      - two:/var/lib/rabbitmq

volumes:
  database:
  one:
  two:
