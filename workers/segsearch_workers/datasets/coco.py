"""Reader of datasets that have images/ and COCO-format instances.json or captions.json."""

from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from segsearch.errors import InvalidRequest
from segsearch_workers.datasets.ground_truth import sample_evenly

ANNOTATION_FILE_NAMES = ("instances.json", "captions.json")

RelativeBox = tuple[float, float, float, float]
"""(x0, y0, x1, y1), as fractions of the image's width and height."""


@dataclass(frozen=True)
class AnnotatedImage:
    path: Path
    boxes: dict[str, list[RelativeBox]] = field(default_factory=dict)
    """The boxes of each class in the image, crowds included. A class may have an empty list."""
    captions: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Image:
    id: int | str
    file_name: str
    width: float = 0
    height: float = 0


@dataclass(frozen=True)
class _Category:
    id: int
    name: str


@dataclass(frozen=True)
class _Annotation:
    image_id: int | str
    caption: str = ""
    category_id: int | None = None
    bbox: tuple[float, float, float, float] | None = None


@dataclass(frozen=True)
class _AnnotationFile:
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category] = field(default_factory=list)


def is_coco_layout(directory: Path) -> bool:
    has_annotations = any((directory / name).is_file() for name in ANNOTATION_FILE_NAMES)
    return has_annotations and (directory / "images").is_dir()


def read_coco_dataset(directory: Path, limit: int | None) -> list[AnnotatedImage]:
    """Return at most `limit` images, evenly spaced in order of file name."""
    images: dict[str, AnnotatedImage] = {}
    for path in filter(Path.is_file, (directory / name for name in ANNOTATION_FILE_NAMES)):
        try:
            _add_annotations(msgspec.json.decode(path.read_bytes(), type=_AnnotationFile), directory, images)
        except KeyError as error:
            raise InvalidRequest(f"{path} refers to an unknown image or category id, {error}.") from error
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise InvalidRequest(f"Cannot read {path} as COCO annotations: {error}") from error
    selected_images = [images[name] for name in sample_evenly(sorted(images), limit)]
    if missing_path := next((image.path for image in selected_images if not image.path.is_file()), None):
        raise InvalidRequest(f"{missing_path} is listed in the annotations, but does not exist.")
    return selected_images


def _add_annotations(file: _AnnotationFile, directory: Path, images: dict[str, AnnotatedImage]) -> None:
    entries = {entry.id: entry for entry in file.images}
    class_names = {category.id: category.name for category in file.categories}
    for entry in file.images:
        images.setdefault(entry.file_name, AnnotatedImage(directory / "images" / entry.file_name))
    for annotation in file.annotations:
        entry = entries[annotation.image_id]
        image = images[entry.file_name]
        if caption := annotation.caption.strip():
            image.captions.append(caption)
        if annotation.bbox and annotation.category_id is not None:
            if min(entry.width, entry.height) <= 0:
                raise ValueError(f"image {entry.id!r} has no positive width and height")
            x, y, width, height = annotation.bbox
            box = x / entry.width, y / entry.height, (x + width) / entry.width, (y + height) / entry.height
            image.boxes.setdefault(class_names[annotation.category_id], []).append(box)
