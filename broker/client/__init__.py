"""Dialling a broker, for our own commands."""
