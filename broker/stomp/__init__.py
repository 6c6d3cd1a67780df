"""STOMP 1.0 to 1.2, mapped to exchanges and queues as RabbitMQ maps it."""
