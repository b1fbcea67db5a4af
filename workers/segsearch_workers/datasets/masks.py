"""Segmentation datasets: the VOC layout, or images/, masks/, classes.txt and split lists."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from segsearch.core.concepts import BACKGROUND, read_classes
from segsearch.errors import InvalidRequest
from segsearch_workers.datasets import voc

UNLABELLED = 255


@dataclass(frozen=True)
class MaskedImage:
    image_path: Path
    mask_path: Path


@dataclass(frozen=True)
class MaskDataset:
    classes: tuple[str, ...]
    """Class name for each mask value. Background means "none of the other classes"."""
    images: tuple[MaskedImage, ...]

    def read_mask(self, image: MaskedImage) -> NDArray[np.uint8]:
        try:
            with Image.open(image.mask_path) as file:
                mask = np.array(file)
        except OSError as error:
            raise InvalidRequest(f"Cannot read the mask {image.mask_path}: {error}") from error
        if mask.ndim != 2 or ((mask >= len(self.classes)) & (mask != UNLABELLED)).any():
            raise InvalidRequest(
                f"{image.mask_path} must be a greyscale or palette PNG whose values are class numbers, "
                f"0 to {len(self.classes) - 1}, or {UNLABELLED} for unlabelled."
            )
        return mask.astype(np.uint8)


def read_mask_dataset(directory: Path, split: str) -> MaskDataset:
    if voc.is_voc_layout(directory):
        dataset = voc.VocDataset(directory)
        stems = dataset.read_stems(split, "Segmentation")
        images = tuple(
            MaskedImage(dataset.get_image_path(stem), dataset.get_mask_path(stem)) for stem in stems
        )
        return MaskDataset((BACKGROUND, *voc.CONCEPTS), images)
    if not all((directory / name).exists() for name in ("images", "masks", "classes.txt")):
        raise InvalidRequest(
            f"{directory} is not a dataset. Expected a subdirectory for each category, the VOC layout, "
            f"or images/, masks/, classes.txt and {split}.txt."
        )
    image_paths = voc.ImagePathsByStem(directory / "images")
    stems = voc.read_split(directory, split)
    images = tuple(MaskedImage(image_paths[stem], directory / "masks" / f"{stem}.png") for stem in stems)
    return MaskDataset(read_classes(directory / "classes.txt"), images)
