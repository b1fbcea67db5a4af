"""Composition root: constructs and connects the components, in one process or as distributed services."""
