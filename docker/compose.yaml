# docker compose -f docker/compose.yaml up --wait
name: leveret

services:
  broker:
    image: leveret
    pull_policy: never
    build:
      context: ..
      dockerfile: docker/Dockerfile
    environment:
      # Naming guest lets it in through the published ports. Choose another login before you
      # publish them beyond loopback. It takes effect when the volume is new.
      RABBITMQ_DEFAULT_USER: ${RABBITMQ_DEFAULT_USER:-guest}
      RABBITMQ_DEFAULT_PASS: ${RABBITMQ_DEFAULT_PASS:-guest}
    ports:
      - 127.0.0.1:5672:5672
      - 127.0.0.1:15672:15672
    volumes:
      - data:/var/lib/rabbitmq
    restart: unless-stopped

volumes:
  data:
