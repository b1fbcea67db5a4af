"""Mapping of different datasets' labels to one class vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from segsearch.core.concepts import BACKGROUND, SCENERY

BoolArray = NDArray[np.bool_]

LABELS_BY_PARENTS = {
    ("brick wall",): "wall-brick",
    ("building",): "awning, balcony, building-other, building-other-merged, house, roof, skyscraper",
    ("cabinet",): "cabinet-merged, cupboard",
    ("ceiling",): "ceiling-merged, ceiling-other, ceiling-tile",
    ("dirt",): "dirt-merged, mud",
    ("dirt", "gravel", "sand", "road", BACKGROUND): "ground-other",
    ("door",): "door-stuff",
    ("fence",): "fence-merged",
    ("fence", BACKGROUND): "cage, net, railing",
    ("field", "grass", BACKGROUND): "straw",
    ("floor",): "floor-marble, floor-other, floor-other-merged, floor-stone, floor-tile, wooden floor",
    ("grass",): "grass-merged",
    ("mirror",): "mirror-stuff",
    ("mountain",): "hill, mountain-merged",
    ("paper",): "napkin, paper-merged",
    ("plant", "tree"): "branch, bush, leaves, plant-other",
    ("plant", "grass", BACKGROUND): "moss",
    ("playing field",): "playingfield",
    ("river", "sea", BACKGROUND): "water-other",
    ("road",): "crosswalk",
    ("road", "sidewalk"): "pavement, pavement-merged",
    ("rock",): "rock-merged, stone",
    ("rug",): "carpet, mat, rug-merged",
    ("sand",): "desert",
    ("sky",): "clouds, moon, sky-other, sky-other-merged, sun",
    ("sky", BACKGROUND): "fog",
    ("stairs",): "staircase",
    ("table",): "desk-stuff, table-merged",
    ("tiled wall",): "wall-tile",
    ("tree",): "tree-merged",
    ("wall",): "brick wall, tiled wall, wooden wall, wall-concrete, wall-other, wall-other-merged, "
    "wall-panel, wall-stone",
    ("window",): "window blind, window-other",
    ("window blind",): "window-blind",
    ("wooden floor",): "floor-wood",
    ("wooden wall",): "wall-wood",
}
"""COCO and SIFT Flow labels, keyed by the classes that they map to if they are not concepts."""

PARENTS_BY_LABEL = {
    name: concepts for concepts, names in LABELS_BY_PARENTS.items() for name in names.split(", ")
}


@dataclass(frozen=True)
class Vocabulary:
    classes: tuple[str, ...]
    """Background, then the concepts, in the order of the head's output channels."""

    def build_label_matrix(self, labels: Sequence[str]) -> BoolArray:
        """Return a (labels, classes) matrix of the classes allowed for a pixel with each label.

        A dataset's background allows every concept that the dataset has no label for, such as sky in VOC.
        """
        matrix = np.array([np.isin(self.classes, self.resolve_label(label)) for label in labels])
        has_no_label = ~matrix.any(axis=0)
        matrix[np.array(labels) == BACKGROUND] |= has_no_label
        return matrix

    def resolve_label(self, label: str) -> list[str]:
        """Return `label` if it is a class, otherwise its nearest ancestor classes or the background."""
        if label in self.classes:
            return [label]
        return [
            name
            for parent in PARENTS_BY_LABEL.get(label, (BACKGROUND,))
            for name in self.resolve_label(parent)
        ]

    @property
    def is_scenery(self) -> BoolArray:
        return np.isin(self.classes, list(SCENERY))

    @property
    def is_thing(self) -> BoolArray:
        return ~np.isin(self.classes, [BACKGROUND, *SCENERY])
