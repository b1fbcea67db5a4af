"""The HTTP API. Each route parses the request, calls one service method and returns the response."""
