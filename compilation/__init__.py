"""What setup.py builds the compiled modules with. None of it is installed."""
