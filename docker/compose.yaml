# docker compose -f docker/compose.yaml up --wait
name: leveret

services:
  broker:
    image: leveret
    build:
      context: ..
      dockerfile: docker/Dockerfile
    environment:
      # They take effect when the volume is new. Change them before publishing beyond loopback.
      RABBITMQ_DEFAULT_USER: ${RABBITMQ_DEFAULT_USER:-app}
      RABBITMQ_DEFAULT_PASS: ${RABBITMQ_DEFAULT_PASS:-change-me}
    ports:
      - 127.0.0.1:5672:5672
      - 127.0.0.1:15672:15672
    volumes:
      - data:/var/lib/rabbitmq
    restart: unless-stopped

volumes:
  data:
