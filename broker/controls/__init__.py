"""What a test can do to a broker, from Python or over HTTP."""
