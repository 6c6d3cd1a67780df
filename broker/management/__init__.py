"""The HTTP API, the Prometheus metrics and the console."""
