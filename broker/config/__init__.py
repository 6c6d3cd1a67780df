"""Settings from flags, variables and files in RabbitMQ's formats."""
