"""What a user may do, permission checks included. Every way in comes through here."""
