"""Starts and stops a broker: its listeners, TLS and what it takes of the machine."""
