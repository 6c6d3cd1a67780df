"""AMQP over sockets: listeners, connections and channels."""
