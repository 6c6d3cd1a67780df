"""STOMP 1.0 to 1.2: its frames, its destinations, and its headers as AMQP's properties."""
