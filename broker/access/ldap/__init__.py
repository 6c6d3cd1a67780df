"""The login back end that asks an LDAP directory."""
