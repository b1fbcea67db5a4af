"""The routes of the public API, one module for each resource."""
