"""Checks and repairs the data folder of a broker that is not running."""
