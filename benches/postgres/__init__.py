"""The Postgres rows."""
