"""Reader of datasets in the PASCAL VOC layout, such as VOC2007 and VOC2012."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

from segsearch.core.concepts import normalise_concept_name
from segsearch.core.types import Box
from segsearch.errors import InvalidRequest

CONCEPTS = (
    *("airplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("dining table", "dog", "horse", "motorcycle", "person"),
    *("potted plant", "sheep", "couch", "train", "tv"),
)
"""VOC classes as concept names. Mask value 0 is background, n is `CONCEPTS[n - 1]`, 255 unlabelled."""


@dataclass(frozen=True)
class VocObject:
    concept: str
    difficult: bool
    box: Box


@dataclass(frozen=True)
class VocDataset:
    """A dataset whose `root` contains Annotations, ImageSets and JPEGImages."""

    root: Path

    def __post_init__(self) -> None:
        if not is_voc_layout(self.root):
            raise InvalidRequest(
                f"{self.root} is not in the VOC layout. Pass the directory that contains Annotations, "
                "ImageSets and JPEGImages, such as VOCdevkit/VOC2012."
            )

    def read_stems(self, split: str, task: Literal["Main", "Segmentation"] = "Main") -> list[str]:
        """Return the file stems of `split`. Images listed for the "Segmentation" task have masks."""
        return read_split(self.root / "ImageSets" / task, split)

    def get_image_path(self, stem: str) -> Path:
        return self._image_paths[stem]

    def get_mask_path(self, stem: str) -> Path:
        return self.root / "SegmentationClass" / f"{stem}.png"

    def read_objects(self, stem: str) -> list[VocObject]:
        path = self.root / "Annotations" / f"{stem}.xml"
        try:
            # Direct children only: a person's head and hands are nested, with their own names and boxes.
            return [_parse_object(element) for element in ElementTree.parse(path).findall("object")]
        except (OSError, ElementTree.ParseError, ValueError) as error:
            raise InvalidRequest(f"Cannot read the annotation {path}: {error}") from error

    @cached_property
    def _image_paths(self) -> ImagePathsByStem:
        return ImagePathsByStem(self.root / "JPEGImages")


class ImagePathsByStem:
    """Lookup of a directory's files by stem, regardless of extension."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._paths = {path.stem: path for path in sorted(directory.iterdir())}

    def __getitem__(self, stem: str) -> Path:
        if stem not in self._paths:
            raise InvalidRequest(f"A split lists {stem!r}, but {self._directory} has no such image.")
        return self._paths[stem]


def is_voc_layout(directory: Path) -> bool:
    return all((directory / name).is_dir() for name in ("Annotations", "ImageSets", "JPEGImages"))


def read_split(directory: Path, split: str) -> list[str]:
    """Return the stems listed in `directory/<split>.txt`."""
    path = directory / f"{split}.txt"
    if not path.is_file():
        # VOC stores per-class lists, such as cat_val.txt, next to its splits.
        list_names = sorted(file.stem for file in directory.glob("*.txt") if "_" not in file.stem)
        splits = ", ".join(name for name in list_names if name != "classes") or "none"
        raise InvalidRequest(f"{directory} has no split {split!r}. Its splits are: {splits}.")
    return [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]


def _parse_object(element: ElementTree.Element) -> VocObject:
    # VOC coordinates are 1-based and inclusive; a few in VOC2012 are fractional.
    x0, y0, x1, y1 = (
        round(float(element.findtext(f"bndbox/{tag}", ""))) for tag in ("xmin", "ymin", "xmax", "ymax")
    )
    return VocObject(
        concept=normalise_concept_name(element.findtext("name", "")),
        difficult=element.findtext("difficult", "0").strip() == "1",
        box=(max(x0 - 1, 0), max(y0 - 1, 0), x1, y1),
    )
