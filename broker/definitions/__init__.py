"""Users, policies and topology as a JSON document in RabbitMQ's format."""
