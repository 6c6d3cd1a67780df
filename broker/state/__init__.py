"""One broker's virtual hosts, users, policies and alarms, and their durable catalog."""
