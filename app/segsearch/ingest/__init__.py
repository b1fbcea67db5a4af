"""Bulk import: compute the images to add and remove from directories and a metadata file."""
