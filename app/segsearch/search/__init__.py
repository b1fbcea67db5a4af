"""Ranking of a collection's images, in this process or through the search service."""
