"""AMQP as it is served: connections and channels."""
