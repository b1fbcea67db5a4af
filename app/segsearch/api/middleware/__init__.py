"""ASGI middleware: admission control, authentication and telemetry."""
