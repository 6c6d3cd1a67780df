"""MQTT 3.1, 3.1.1 and 5 as bytes, and how its topics and properties map to AMQP's."""
