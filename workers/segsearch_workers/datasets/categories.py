"""Readers of datasets that are labelled by directory names: categories, and a catalogue with queries."""

from pathlib import Path

from segsearch.errors import InvalidRequest
from segsearch.ingest.file_discovery import find_image_files
from segsearch_workers.datasets import voc
from segsearch_workers.datasets.ground_truth import sample_evenly


def read_categories(directory: Path, limit: int | None) -> dict[Path, str]:
    """Map at most `limit` paths per category to their category. Other dataset layouts give `{}`."""
    if voc.is_voc_layout(directory):
        return {}
    if (directory / "images").is_dir() and (directory / "masks").is_dir():
        directory /= "images"
    paths_by_category: dict[str, list[Path]] = {}
    for file in find_image_files([directory]).files:
        _, category, *subpath = file.image_id.split("/")
        if subpath:
            paths_by_category.setdefault(category, []).append(file.path)
    return {path: name for name, paths in paths_by_category.items() for path in sample_evenly(paths, limit)}


def is_catalogue_layout(directory: Path) -> bool:
    return (directory / "catalogue").is_dir() and (directory / "photos").is_dir()


def read_catalogue(directory: Path, limit: int | None) -> tuple[dict[Path, str], dict[Path, str]]:
    """Return the product of each catalogue image, and of at most `limit` query images per product.

    Catalogue images are catalogue/PRODUCT.jpg or catalogue/PRODUCT/*. Query images are photos/PRODUCT/*.
    """
    catalogue = {}
    for file in find_image_files([directory / "catalogue"]).files:
        _, name, *subpath = file.image_id.split("/")
        catalogue[file.path] = name if subpath else Path(name).stem
    if not (queries := read_categories(directory / "photos", limit)):
        raise InvalidRequest(f"{directory / 'photos'} has no image in a product's subdirectory.")
    if unknown_products := sorted(set(queries.values()) - set(catalogue.values())):
        raise InvalidRequest(f"{directory / 'catalogue'} has no image of product {unknown_products[0]!r}.")
    return catalogue, queries
