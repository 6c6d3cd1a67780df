# An application's tests against a fresh broker:
# docker compose -f docker/example/compose.yaml run --build --rm tests
name: leveret-example

services:
  broker:
    image: leveret
    pull_policy: never
    build:
      context: ../..
      dockerfile: docker/Dockerfile
    environment:
      RABBITMQ_DEFAULT_USER: shop
      RABBITMQ_DEFAULT_PASS: shop-tests
      LEVERET_TESTING: "true"

  tests:
    build: .
    environment:
      AMQP_URL: amqp://shop:shop-tests@broker:5672/%2F
      TESTING_URL: http://shop:shop-tests@broker:15672/api/testing
    depends_on:
      broker:
        condition: service_healthy
