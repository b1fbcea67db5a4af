"""Decode an image in any supported format into a working copy."""
