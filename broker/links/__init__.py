"""Shovels and federation: links that carry messages from a source to a destination."""
