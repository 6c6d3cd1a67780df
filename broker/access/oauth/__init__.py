"""Logins by OAuth 2 access tokens. Only a broker that has this back end imports the folder."""
