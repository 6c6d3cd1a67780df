"""A broker inside a test's own process. pytest loads this package always, so it imports nothing."""
