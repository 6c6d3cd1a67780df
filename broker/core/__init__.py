"""What every layer uses: the message, the clock, the turn, memory, counters and settings."""
