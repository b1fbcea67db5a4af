"""Normalise concept names and resolve them against a model's vocabulary."""

import re
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path

from segsearch.core.types import OBJECT
from segsearch.errors import InvalidRequest, UnknownConcept

BACKGROUND = "background"
"""Name of the class for pixels that belong to no concept."""

CONCEPT_ALIASES = {
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
    "tv/monitor": "tv",
    "diningtable": "dining table",
    "pottedplant": "potted plant",
}
"""PASCAL VOC class names, mapped to their COCO equivalents."""

_LANDSCAPE_SCENERY = (
    "desert, dirt, field, grass, gravel, ground, mountain, plant, river, rock, sand, sea, sky, snow, sun, "
    "tree, water"
)
_URBAN_SCENERY = (
    "awning, balcony, banner, bridge, building, crosswalk, fence, net, platform, playing field, railroad, "
    "road, sidewalk, streetlight"
)
_INDOOR_SCENERY = (
    "brick wall, cabinet, ceiling, counter, curtain, door, floor, light, mirror, rug, shelf, stairs, table, "
    "tiled wall, wall, window, window blind, wooden floor, wooden wall"
)
SCENERY = frozenset(
    name for names in (_LANDSCAPE_SCENERY, _URBAN_SCENERY, _INDOOR_SCENERY) for name in names.split(", ")
)
"""Default scenery concepts. A model's manifest can override them."""

_BACKGROUND_NAMES = {"bg", "ignore", "none", "nothing", "unlabeled", "unlabelled", "void", OBJECT}


def normalise_concept_name(name: str) -> str:
    """Lower-case `name`, collapse whitespace and underscores, and map VOC names to COCO names."""
    normalised = re.sub(r"[\s_]+", " ", name).strip().casefold()
    return CONCEPT_ALIASES.get(_remove_separators(normalised), normalised)


def resolve_concept(name: str, vocabulary: Collection[str]) -> str:
    """Return the concept in `vocabulary` that matches `name`, or raise `UnknownConcept`."""
    if name in vocabulary:
        return name
    concepts_by_key = {_remove_separators(concept): concept for concept in vocabulary}
    key = _remove_separators(normalise_concept_name(name))
    if key in concepts_by_key:
        return concepts_by_key[key]
    concepts_by_key |= {alias: concept for alias, concept in CONCEPT_ALIASES.items() if concept in vocabulary}
    key = key[:100]
    matches = get_close_matches(key, concepts_by_key) or get_close_matches(key, concepts_by_key, cutoff=0)
    suggestions = ", ".join(dict.fromkeys(concepts_by_key[match] for match in matches))
    raise UnknownConcept(f"Unknown concept {name[:100]!r}. The nearest names are: {suggestions}.")


def read_classes(path: Path) -> tuple[str, ...]:
    """Read a class list with one name per line, skipping blank lines and lines that start with #."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise InvalidRequest(f"Cannot read the class list {path} as UTF-8 text: {error}") from error
    names = [normalise_concept_name(line) for line in lines if not line.lstrip().startswith("#")]
    classes = tuple(BACKGROUND if name in _BACKGROUND_NAMES else name for name in names if name)
    if set(classes) <= {BACKGROUND}:
        raise InvalidRequest(f"The class list {path} names no concept. Write one class name per line.")
    return classes


def _remove_separators(name: str) -> str:
    return name.replace(" ", "").replace("-", "")
