"""Data augmentation for rare concepts: crops around objects, and cutouts on other backgrounds."""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter
from scipy import ndimage

from segsearch.core.types import Box
from segsearch.vision.preprocessing import Size
from segsearch_workers.datasets.images import load_upright_image
from segsearch_workers.training.annotations import Annotation, BoxAnnotation
from segsearch_workers.training.feature_cache import ImageView
from segsearch_workers.training.samples import TrainingSample, build_sample

RARE_IMAGE_COUNT_THRESHOLD = 120
"""A concept with at least this many training images gets no crops."""
CROPS_PER_CLASS = 32
CUTOUTS_PER_CLASS = 10
BACKGROUND_CUTOUT_COUNT = 200
"""Cutouts of the background class, so that the head does not name every object on white."""
MAX_USES_PER_INSTANCE = 10
MIN_SIDE_PIXELS = 16
"""Minimum square root of a box's area. Smaller objects are blurred when enlarged."""
IMAGE_SIZES = ((280, 210), (238, 238), (210, 280))


@dataclass(frozen=True)
class ObjectInstance:
    annotation: Annotation
    box: Box
    label: int | None = None
    """The instance's value in the mask, or None if there is no mask."""

    @property
    def size(self) -> Size:
        return self.box[2] - self.box[0], self.box[3] - self.box[1]

    @property
    def mean_side(self) -> float:
        return math.sqrt(math.prod(self.size))


def generate_augmented_samples(
    annotations: Sequence[Annotation], output_directory: Path
) -> Iterator[TrainingSample]:
    """Yield crop and cutout samples. Cutout images are written to `output_directory`."""
    output_directory.mkdir(parents=True, exist_ok=True)
    backgrounds = [annotation for annotation in annotations if annotation.read_mask]
    instances_by_class = defaultdict(list)
    for annotation in annotations:
        for class_index, instance in _find_largest_instances(annotation).items():
            instances_by_class[class_index].append(instance)
    for class_index, instances in instances_by_class.items():
        if class_index > 0 and len(instances) < RARE_IMAGE_COUNT_THRESHOLD:
            for instance, rng in _draw_instances(instances, CROPS_PER_CLASS):
                yield _make_crop_sample(instance, rng)
        cutout_instances = [instance for instance in instances if _is_cutout_candidate(instance)]
        for instance, rng in _draw_instances(
            cutout_instances, CUTOUTS_PER_CLASS if class_index > 0 else BACKGROUND_CUTOUT_COUNT
        ):
            background = backgrounds[rng.integers(len(backgrounds))] if rng.random() < 0.35 else None
            yield _make_cutout_sample(
                instance, class_index, background, output_directory / f"{rng.bytes(8).hex()}.jpg", rng
            )


def _find_largest_instances(annotation: Annotation) -> dict[int, ObjectInstance]:
    """Return each class's largest box, or the largest connected component of its mask."""
    if annotation.read_mask is None:
        instances = [(item.class_index, ObjectInstance(annotation, item.box)) for item in annotation.boxes]
    else:
        mask, instances = annotation.read_mask(), []
        for label in np.intersect1d(
            mask[::4, ::4], np.flatnonzero(annotation.allowed_classes.sum(axis=1) == 1)
        ):
            rows, columns = ndimage.find_objects(_find_largest_component(mask == label))[0]
            box = columns.start, rows.start, columns.stop, rows.stop
            instances.append(
                (int(annotation.allowed_classes[label].argmax()), ObjectInstance(annotation, box, int(label)))
            )
    return dict(
        sorted(
            (pair for pair in instances if pair[1].mean_side >= MIN_SIDE_PIXELS),
            key=lambda pair: pair[1].mean_side,
        )
    )


def _find_largest_component(mask: NDArray[np.bool_]) -> NDArray[np.uint8]:
    components, _ = ndimage.label(mask)
    return np.asarray(components == np.bincount(components[mask]).argmax(), np.uint8)


def _draw_instances(
    instances: Sequence[ObjectInstance], count: int
) -> Iterator[tuple[ObjectInstance, np.random.Generator]]:
    """Yield instances largest first, each with its own seed so cached features survive dataset changes."""
    ranked = sorted(instances, key=lambda instance: -instance.mean_side)
    for index, instance in enumerate(islice(cycle(ranked), min(count, MAX_USES_PER_INSTANCE * len(ranked)))):
        stem_hash = zlib.crc32(instance.annotation.image_path.stem.encode())
        yield instance, np.random.default_rng([stem_hash, count, index // len(ranked), *instance.box])


def _make_crop_sample(instance: ObjectInstance, rng: np.random.Generator) -> TrainingSample:
    annotation, shape = instance.annotation, np.array(IMAGE_SIZES[rng.integers(len(IMAGE_SIZES))])
    scale = max(max(instance.size / shape), 0.25) * 2 ** rng.uniform(0, 1.4)
    size = np.minimum(shape * scale, np.multiply(annotation.size, rng.uniform(0.7, 1, 2)))
    start = instance.box[:2] + (instance.size - size) * rng.uniform(0.1, 0.9, 2)
    start = start.clip(0, annotation.size - size)
    x0, y0, x1, y1 = map(round, (*start, *(start + size)))
    sample = build_sample(
        annotation, ImageView(annotation.image_path, bool(rng.integers(2)), (x0, y0, x1, y1))
    )
    return replace(sample, source="windows")


def _is_cutout_candidate(instance: ObjectInstance) -> bool:
    """Return whether `instance` has a mask, is not scenery or tiny, and touches at most one border."""
    border_count = sum(np.equal(instance.box, (0, 0, *instance.annotation.size)))
    if instance.label is None or border_count > 1 or instance.mean_side < 2 * MIN_SIDE_PIXELS:
        return False
    return bool(instance.annotation.objectness[instance.label] != 0)


def _make_cutout_sample(
    instance: ObjectInstance,
    class_index: int,
    background: Annotation | None,
    output_path: Path,
    rng: np.random.Generator,
) -> TrainingSample:
    """Paste `instance` onto `background`, or onto a plain background if that is None."""
    source, class_count = instance.annotation, len(instance.annotation.annotated_classes)
    if background is None:
        image = _make_plain_background(rng)
        empty_fields = (
            np.eye(class_count, dtype=bool)[:1],
            np.zeros(1, np.float32),
            np.ones(class_count, bool),
        )
        background, mask = (
            Annotation(output_path, image.size, "", None, *empty_fields),
            Image.new("L", image.size),
        )
        fraction = rng.uniform(0.5, 0.95)
    else:
        assert background.read_mask
        image, mask = (
            load_upright_image(background.image_path),
            Image.fromarray(background.read_mask()).copy(),
        )
        fraction = rng.uniform(0.25, 0.65)

    assert source.read_mask
    scale = min(fraction * float(np.divide(image.size, instance.size).min()), 5)
    width, height = (max(round(side * scale), 1) for side in instance.size)
    x, y = (int(rng.triangular(0, 0.5, 1) * margin) for margin in np.subtract(image.size, (width, height)))
    view = ImageView(source.image_path, bool(rng.integers(2)), instance.box)
    alpha = view.apply_to(
        Image.fromarray(255 * _find_largest_component(source.read_mask() == instance.label))
    )
    alpha = alpha.resize((width, height), Image.Resampling.BILINEAR).filter(ImageFilter.BoxBlur(scale / 2))
    alpha = alpha.point(lambda level: 255 * (level > 140))
    image.paste(view.apply_to(load_upright_image(source.image_path)).resize((width, height)), (x, y), alpha)
    mask.paste(len(background.allowed_classes), (x, y), alpha)
    image.save(output_path, quality=90)
    allowed_classes = np.vstack([background.allowed_classes, np.arange(class_count) == class_index])
    label_fields = (
        allowed_classes,
        np.append(background.objectness, np.float32(1)),
        background.annotated_classes,
    )
    boxes = (BoxAnnotation(class_index, (x, y, x + width, y + height)),)
    return build_sample(
        Annotation(output_path, image.size, "cut-outs", lambda: np.array(mask), *label_fields, boxes)
    )


def _make_plain_background(rng: np.random.Generator) -> Image.Image:
    """Return a white image with probability 0.5, otherwise a vertical gradient of a muted colour."""
    width, height = IMAGE_SIZES[rng.integers(len(IMAGE_SIZES))]
    if rng.random() < 0.5:
        return Image.new("RGB", (width, height), "white")
    colour = 255 * rng.random() ** 0.5 + rng.normal(0, 15, 3)
    column = np.linspace(colour, colour + rng.normal(0, 15), height).clip(0, 255).astype(np.uint8)
    return Image.fromarray(np.repeat(column[:, None], width, axis=1))
