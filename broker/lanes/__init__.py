"""Ordered messages, in memory or in the log."""
