"""The broker. `docs/architecture.md` gives its layers and the path of a message."""
