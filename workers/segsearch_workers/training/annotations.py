"""Per-image training annotations, from a dataset and optionally from the teacher detector."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image
from rich.progress import track

from segsearch.core.concepts import BACKGROUND
from segsearch.core.types import Box
from segsearch.errors import InvalidRequest
from segsearch.vision.preprocessing import Floats, Size
from segsearch_workers.datasets import voc
from segsearch_workers.datasets.masks import read_mask_dataset
from segsearch_workers.datasets.taxonomy import BoolArray, Vocabulary
from segsearch_workers.evaluation.metrics import compute_box_iou
from segsearch_workers.training.teacher import COCO_CATEGORIES, Detection, TeacherDetector

HOLD_OUT_MODULUS = 8
MAX_TEACHER_IMAGES = 2000
"""Images per VOC dataset that the slow teacher labels: indoor scenes first, then people."""
INDOOR_CONCEPTS = {"bottle", "chair", "couch", "dining table", "potted plant", "tv"}
DUPLICATE_IOU_THRESHOLD = 0.6
"""A detection with this IoU with a ground-truth box is dropped: the teacher often labels vans as trucks."""


@dataclass(frozen=True)
class BoxAnnotation:
    class_index: int
    box: Box
    difficult: bool = False


@dataclass(frozen=True, eq=False)
class Annotation:
    image_path: Path
    size: Size
    source: str
    """Sampling group. Sampling is weighted by source so that large datasets do not dominate small ones."""
    read_mask: Callable[[], NDArray[np.uint8]] | None
    """Returns each pixel's label. If None, there is one label, for all pixels outside the boxes."""
    allowed_classes: BoolArray
    """Matrix (labels, classes) of the classes that each label allows."""
    objectness: Floats
    """Target for each label: 1 for things, 0 for scenery, NaN if it may be either."""
    annotated_classes: BoolArray
    """Classes that the dataset labels whenever they are present."""
    boxes: tuple[BoxAnnotation, ...] = ()

    @property
    def is_held_out(self) -> bool:
        return is_held_out(self.image_path.stem)


def is_held_out(stem: str) -> bool:
    """Return whether the image `stem` is excluded from training, for calibration and tuning."""
    return zlib.crc32(stem.encode()) % HOLD_OUT_MODULUS == 0


def get_training_split(directory: Path) -> str:
    split_directory = directory / "ImageSets" / "Segmentation" if voc.is_voc_layout(directory) else directory
    return "trainval" if (split_directory / "trainval.txt").exists() else "train"


def read_annotations(
    directory: Path, split: str, vocabulary: Vocabulary, teacher: TeacherDetector | None = None
) -> list[Annotation]:
    mask_dataset = read_mask_dataset(directory, split)
    allowed = vocabulary.build_label_matrix(mask_dataset.classes)
    allows_thing, allows_scenery = allowed @ vocabulary.is_thing, allowed @ vocabulary.is_scenery
    objectness = np.select(
        [~(allowed @ ~vocabulary.is_thing), allows_scenery & ~allows_thing], [1, 0], np.nan
    )
    objectness[np.array(mask_dataset.classes) == BACKGROUND] = np.nan

    def build_annotation(image_path: Path, read_mask: Callable[[], NDArray[np.uint8]] | None) -> Annotation:
        source, labels = (str(directory), slice(None)) if read_mask else (f"{directory} boxes", slice(1))
        label_fields = allowed[labels], objectness[labels].astype(np.float32), np.asarray(allowed.any(axis=0))
        return Annotation(image_path, _read_image_size(image_path), source, read_mask, *label_fields)

    annotations = [
        build_annotation(image.image_path, partial(mask_dataset.read_mask, image))
        for image in mask_dataset.images
    ]
    if voc.is_voc_layout(directory):
        dataset = voc.VocDataset(directory)
        stems = {image.image_path.stem for image in mask_dataset.images}
        annotations += [
            build_annotation(dataset.get_image_path(s), None)
            for s in dataset.read_stems(split)
            if s not in stems
        ]
        annotations = [
            replace(a, boxes=tuple(_iter_box_annotations(dataset, a.image_path, vocabulary)))
            for a in annotations
        ]
    if teacher is None:
        return annotations
    has_boxes = voc.is_voc_layout(directory)
    if has_boxes:
        selected = sorted(annotations, key=lambda a: _get_teacher_priority(a, vocabulary))[
            :MAX_TEACHER_IMAGES
        ]
    else:
        # Skip landscape datasets, whose few thing classes are all VOC classes.
        selected = annotations if set(mask_dataset.classes) & set(COCO_CATEGORIES) - set(voc.CONCEPTS) else []
    updated = {
        a: _merge_detections(a, teacher.detect_objects(a.image_path, a.size), vocabulary, has_boxes=has_boxes)
        for a in track(selected, f"Running the teacher on {directory.name}")
    }
    return [updated.get(annotation, annotation) for annotation in annotations]


def _get_teacher_priority(annotation: Annotation, vocabulary: Vocabulary) -> tuple[bool, bool, str]:
    concepts = {vocabulary.classes[box.class_index] for box in annotation.boxes}
    return concepts.isdisjoint(INDOOR_CONCEPTS), "person" not in concepts, annotation.image_path.stem


def _iter_box_annotations(
    dataset: voc.VocDataset, image_path: Path, vocabulary: Vocabulary
) -> Iterator[BoxAnnotation]:
    for voc_object in dataset.read_objects(image_path.stem):
        if voc_object.concept in vocabulary.classes:
            yield BoxAnnotation(
                vocabulary.classes.index(voc_object.concept), voc_object.box, voc_object.difficult
            )


def _merge_detections(
    annotation: Annotation, detections: Sequence[Detection], vocabulary: Vocabulary, *, has_boxes: bool
) -> Annotation:
    """Add the teacher's `detections`: other classes if `has_boxes`, otherwise boxes that split masks."""
    candidates = [
        (BoxAnnotation(vocabulary.classes.index(detection.concept), detection.box), detection.is_confident)
        for detection in detections
        if detection.concept in vocabulary.classes
        and not (has_boxes and detection.concept in voc.CONCEPTS)
        and all(
            compute_box_iou(detection.box, true_box.box) < DUPLICATE_IOU_THRESHOLD
            for true_box in annotation.boxes
        )
    ]
    allowed = annotation.allowed_classes.copy()
    if has_boxes:
        allowed[0, np.isin(vocabulary.classes, COCO_CATEGORIES)] = False
        allowed[
            0,
            [box.class_index for box, is_confident in candidates if annotation.read_mask or not is_confident],
        ] = True
    boxes = (*annotation.boxes, *(box for box, is_confident in candidates if is_confident))
    return replace(annotation, allowed_classes=allowed, boxes=boxes)


def _read_image_size(image_path: Path) -> Size:
    """Return the size after EXIF orientation, without decoding the image."""
    try:
        with Image.open(image_path) as file:
            is_sideways = file.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return (file.height, file.width) if is_sideways else file.size
    except OSError as error:
        raise InvalidRequest(f"Cannot read the training image {image_path}: {error}") from error
