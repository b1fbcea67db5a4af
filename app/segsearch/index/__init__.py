"""A collection's vector index: its two backends, cache, builder and maintenance."""
