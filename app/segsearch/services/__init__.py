"""Application services, called by both the HTTP API and the CLI."""
