"""AMQP 0-9-1 bytes, read and written. No sockets, no clock and no queues."""
