"""What every client has, whatever its protocol: channels, confirms, deliveries and an output."""
