"""The database, which is the source of truth. SQLite and Postgres use the same tables and statements."""
