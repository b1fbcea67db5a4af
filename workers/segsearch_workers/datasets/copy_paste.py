"""Copy-paste augmentation: cut out an object, transform it and paste it into an unrelated image."""

from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from segsearch.vision.preprocessing import resize_map
from segsearch.vision.region_extraction import Mask, compute_bounding_box
from segsearch_workers.datasets.images import load_upright_image

MAX_COLOUR_JITTER = 0.2
"""Maximum relative change of brightness, and of contrast."""
SCALE_RANGE = (0.5, 1.3)
"""Factor on the object's size relative to its image. It is reduced if the object would not fit."""
JPEG_QUALITY_RANGE = (40, 95)
PLACEMENT_ATTEMPTS = 8


@dataclass(frozen=True, eq=False)
class Cutout:
    image_path: Path
    mask: Mask
    """Spans the whole image, at the same or a lower resolution."""


@dataclass(frozen=True, eq=False)
class Composite:
    jpeg: bytes
    masks: list[Mask]
    """Visible pixels of each cutout."""


def paste_cutouts(
    cutouts: Sequence[Cutout], background_path: Path, rng: np.random.Generator, flip_probability: float = 1
) -> Composite:
    """Paste `cutouts` with little overlap, mirroring each with probability `flip_probability`."""
    canvas = load_upright_image(background_path)
    instance_map = Image.new("L", canvas.size)
    for instance_id, cutout in enumerate(cutouts, start=1):
        patch = _augment_cutout(cutout, canvas, 0.9 / len(cutouts) ** 0.5, rng)
        if rng.random() < flip_probability:
            patch = ImageOps.mirror(patch)
        corners = rng.integers(
            np.subtract(canvas.size, patch.size) + 1, size=(PLACEMENT_ATTEMPTS, 2)
        ).tolist()
        candidate_boxes = [(x, y, x + patch.width, y + patch.height) for x, y in corners]
        target_box = min(
            candidate_boxes, key=lambda box: np.count_nonzero(np.asarray(instance_map.crop(box)))
        )
        canvas.paste(patch, target_box, patch)
        instance_map.paste(
            instance_id, target_box, patch.getchannel("A").convert("1", dither=Image.Dither.NONE)
        )
    buffer = BytesIO()
    canvas.save(buffer, "JPEG", quality=int(rng.integers(*JPEG_QUALITY_RANGE, endpoint=True)))
    return Composite(buffer.getvalue(), [np.asarray(instance_map) == n for n in range(1, len(cutouts) + 1)])


def _augment_cutout(
    cutout: Cutout, canvas: Image.Image, max_fraction: float, rng: np.random.Generator
) -> Image.Image:
    """Randomise lighting and scale, up to `max_fraction` of the width and height of `canvas`."""
    source = load_upright_image(cutout.image_path)
    box = compute_bounding_box(cutout.mask, source.size)
    patch = source.crop(box)
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast):
        patch = enhancer(patch).enhance(rng.uniform(1 - MAX_COLOUR_JITTER, 1 + MAX_COLOUR_JITTER))
    patch.putalpha(Image.fromarray(resize_map(cutout.mask, source.size) >= 0.5).crop(box))
    max_scale = (
        max_fraction * min(canvas.width / patch.width, canvas.height / patch.height) * rng.uniform(0.7, 1)
    )
    scale = min(rng.uniform(*SCALE_RANGE) * max(canvas.size) / max(source.size), max_scale)
    return patch.resize((max(round(scale * patch.width), 1), max(round(scale * patch.height), 1)))
