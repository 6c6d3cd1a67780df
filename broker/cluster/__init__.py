"""Several nodes on one PostgreSQL database: one leads, and the others stand by."""
