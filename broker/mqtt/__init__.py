"""MQTT clients, on the same queues and exchanges as all others."""
