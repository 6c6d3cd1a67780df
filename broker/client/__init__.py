"""Dialling a broker: blocking for simple commands, and on a loop for links and `migrate`."""
