"""Where messages wait: queues, consumers, expiry, dead letters and delays."""
