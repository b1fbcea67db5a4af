"""Ground-truth concepts of each image in a dataset, and splits into queries and indexed images."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np

from segsearch.core.concepts import BACKGROUND
from segsearch.core.types import Box
from segsearch.errors import InvalidRequest
from segsearch.vision.region_extraction import compute_bounding_box
from segsearch_workers.datasets import voc
from segsearch_workers.datasets.masks import MaskDataset, MaskedImage, read_mask_dataset
from segsearch_workers.datasets.taxonomy import BoolArray, Vocabulary

MIN_QUERY_FRACTION, MIN_DETECTION_FRACTION = 0.05, 0.01
"""The fraction of a mask that a concept must cover to be prominent, in retrieval and in detection."""
EMPTY_BOX = (0, 0, 0, 0)
FOLD_COUNT = 5
PERCENT_INDEXED = 100 - 100 // FOLD_COUNT
MIN_RELEVANT_COUNT = 10
"""A query with fewer relevant images cannot reach a P@10 of 1, so it is not scored."""


@dataclass(frozen=True)
class GroundTruth:
    path: Path
    prominent: frozenset[str]
    """Clearly visible concepts, which the simulated user confirms."""
    present: frozenset[str]
    """The `prominent` concepts and the difficult ones."""
    box: Box
    """Bounding box of all prominent objects, or `EMPTY_BOX`."""
    absent: frozenset[str] = frozenset()
    """Concepts known not to be in the image. Those that the dataset does not label are unknown."""


@dataclass(frozen=True)
class LabelledDataset:
    concepts: frozenset[str]
    """Concepts in both the dataset and the model. No others are queried or scored."""
    images: Sequence[GroundTruth]


def get_default_split(directory: Path) -> str:
    """Return `test` if it has labels, otherwise `val`. VOC2012's test labels are not public."""
    if not voc.is_voc_layout(directory):
        has_only_val = (directory / "val.txt").is_file() and not (directory / "test.txt").is_file()
        return "val" if has_only_val else "test"
    has_test_labels = (directory / "ImageSets" / "Main" / "test.txt").is_file() and all(
        (directory / "Annotations" / f"{stem}.xml").is_file()
        for stem in voc.VocDataset(directory).read_stems("test")
    )
    return "test" if has_test_labels else "val"


def read_labelled_dataset(
    directory: Path,
    split: str,
    vocabulary: Collection[str],
    limit: int | None,
    *,
    for_detection: bool = False,
) -> LabelledDataset:
    """Read at most `limit` images of `split`, with their labels that are in `vocabulary`.

    `for_detection` also maps mask classes through the taxonomy, and lowers the threshold of prominence.
    """
    if voc.is_voc_layout(directory):
        dataset = voc.VocDataset(directory)
        concepts = frozenset(vocabulary).intersection(vocabulary if for_detection else voc.CONCEPTS)
        stems = sample_evenly(list(dict.fromkeys(dataset.read_stems(split))), limit)
        images = [_read_truth_from_objects(dataset, stem, concepts) for stem in stems]
    else:
        masks = read_mask_dataset(directory, split)
        concepts = frozenset(vocabulary).intersection(vocabulary if for_detection else masks.classes)
        names = sorted(concepts)
        if for_detection:
            names.insert(0, BACKGROUND)
            label_matrix = Vocabulary(tuple(names)).build_label_matrix(masks.classes)
        else:
            label_matrix = np.array([[label == name for name in names] for label in masks.classes], bool)
        min_fraction = MIN_DETECTION_FRACTION if for_detection else MIN_QUERY_FRACTION
        images = [
            _read_truth_from_mask(masks, image, names, label_matrix, min_fraction)
            for image in sample_evenly(list(dict.fromkeys(masks.images)), limit)
        ]
    if not concepts:
        raise InvalidRequest(f"No class of {directory} is a concept of the model. Pass another --model.")
    if not images:
        raise InvalidRequest(f"Split {split!r} of {directory} is empty. Pass another --split.")
    return LabelledDataset(concepts, images)


def read_optional_masks(directory: Path, split: str, limit: int | None) -> MaskDataset | None:
    """Return at most `limit` images with masks, or None if `split` has no masks."""
    split_path = directory / "ImageSets" / "Segmentation" / f"{split}.txt"
    if voc.is_voc_layout(directory) and not split_path.is_file():
        return None
    dataset = read_mask_dataset(directory, split)
    return replace(dataset, images=tuple(sample_evenly(dataset.images, limit))) if dataset.images else None


def sample_evenly[T](items: Sequence[T], limit: int | None) -> list[T]:
    """Return at most `limit` items, evenly spaced because lists are often sorted by category."""
    count = len(items) if limit is None else min(limit, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def _read_truth_from_objects(dataset: voc.VocDataset, stem: str, concepts: frozenset[str]) -> GroundTruth:
    objects = [voc_object for voc_object in dataset.read_objects(stem) if voc_object.concept in concepts]
    prominent = [voc_object for voc_object in objects if not voc_object.difficult]
    x0, y0, x1, y1 = zip(*([voc_object.box for voc_object in prominent] or [EMPTY_BOX]), strict=True)
    present = frozenset(voc_object.concept for voc_object in objects)
    return GroundTruth(
        dataset.get_image_path(stem),
        frozenset(voc_object.concept for voc_object in prominent),
        present,
        (min(x0), min(y0), max(x1), max(y1)),
        frozenset(voc.CONCEPTS) - present,
    )


def _read_truth_from_mask(
    dataset: MaskDataset,
    image: MaskedImage,
    names: Sequence[str],
    label_matrix: BoolArray,
    min_fraction: float,
) -> GroundTruth:
    """`label_matrix[v, n]` is true if a pixel with mask value v can belong to `names[n]`."""
    mask = dataset.read_mask(image)
    counts = np.bincount(mask.ravel(), minlength=len(label_matrix))[: len(label_matrix)]
    unambiguous = label_matrix & (label_matrix.sum(axis=1, keepdims=True) == 1)
    fractions = counts @ unambiguous / mask.size
    is_prominent, is_absent = (
        fractions >= min_fraction,
        label_matrix.any(axis=0) & (counts @ label_matrix == 0),
    )
    prominent, present, absent = (frozenset(compress(names, x)) for x in (is_prominent, fractions, is_absent))
    prominent_mask = np.isin(mask, np.flatnonzero(unambiguous @ is_prominent))
    box = compute_bounding_box(prominent_mask, (mask.shape[1], mask.shape[0])) if prominent else EMPTY_BOX
    return GroundTruth(image.image_path, prominent, present, box, absent)


@dataclass(frozen=True)
class QuerySplit:
    """Disjoint lists of query images and indexed images."""

    queries: Sequence[GroundTruth]
    indexed: Sequence[GroundTruth]

    def list_scorable_queries(self) -> list[GroundTruth]:
        """Return the queries with a prominent concept and at least `MIN_RELEVANT_COUNT` relevant images."""
        return [
            query
            for query in self.queries
            if query.prominent
            and sum(is_relevant(image, query) for image in self.indexed) >= MIN_RELEVANT_COUNT
        ]

    def subsample_index(self, percent: int) -> QuerySplit:
        """Keep the queries and reduce the index to `percent` of the dataset. The full index is 80%."""
        return QuerySplit(
            self.queries, sample_evenly(self.indexed, len(self.indexed) * percent // PERCENT_INDEXED)
        )


def is_relevant(image: GroundTruth, query: GroundTruth) -> bool:
    """Return whether `image` contains every concept that the simulated user confirms for `query`."""
    return query.prominent <= image.present


def split_by_fold(images: Sequence[GroundTruth], fold: int = 0) -> QuerySplit:
    return split_by_queries(images[fold::FOLD_COUNT], images)


def split_by_queries(queries: Sequence[GroundTruth], images: Sequence[GroundTruth]) -> QuerySplit:
    query_paths = {query.path for query in queries}
    return QuerySplit(queries, [image for image in images if image.path not in query_paths])
