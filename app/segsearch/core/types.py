"""Value types shared between packages: working copies, model descriptions and analyses."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float32]
Box = tuple[int, int, int, int]
"""(x0, y0, x1, y1) in pixels of the upright, full-size image. x1 and y1 are exclusive."""

OBJECT = "object"
"""Concept of an unnamed region. A search for it compares all regions, named or not."""


REGION_TEXT_SCALE = 0.65
"""A text's cosine to a region, relative to its cosine to an equally matching whole image. Region vectors hold
less of SigLIP 2, which also encodes their surroundings: at 1, box search loses 20 points of recall@1."""


@dataclass(frozen=True)
class WorkingCopy:
    """A size-limited, upright sRGB JPEG copy of an image, without metadata.

    It is the only model input, so analysing a stored image again gives the same result.
    `width` and `height` are those of the upright original.
    """

    jpeg: bytes
    width: int
    height: int
    focus: Box | None = None
    """The query box. A point is a box of one pixel."""


@dataclass(frozen=True)
class ModelInfo:
    """Model properties that are available without loading the model."""

    name: str
    """Value of `--model`: a built-in name or the absolute path of a model directory."""
    id: str
    """Equal for two models if and only if their vectors can share an index."""
    concepts: tuple[str, ...]
    scenery: tuple[str, ...]
    """Concepts that are an image's background (sky, road) rather than its subject."""
    dimensions: int
    weights_sha256: str | None = field(default=None, compare=False)
    """Checksum of backbone weights that `id` does not pin (ResNet-101). Known once they are loaded."""

    @property
    def has_text_encoder(self) -> bool:
        """Whether text can be encoded in the model's vector space. `id` starts with the encoder's name."""
        return self.id.startswith("siglip2-")


@dataclass(frozen=True, eq=False)
class Region:
    """One object in an image, or all pixels of one scenery concept."""

    concept: str
    confidence: float
    """Probability that `concept` is correct."""
    area: float
    """Fraction of the image that the region covers."""
    box: Box
    vector: Vector
    """L2-normalised, in the same space as the whole-image vector."""


@dataclass(frozen=True, eq=False)
class Focus:
    """The region segmented at `WorkingCopy.focus`. It may overlap `Analysis.regions`."""

    region: Region
    mask: NDArray[np.bool_]
    """Same shape as `Analysis.labels`."""


@dataclass(frozen=True, eq=False)
class Analysis:
    """The output of one model for one image."""

    model: str
    """The `ModelInfo.id` of the model."""
    width: int
    height: int
    regions: tuple[Region, ...]
    """Grouped by concept, with each concept's main region first. The most confident concept is first, and
    unnamed objects are last."""
    labels: NDArray[np.uint8]
    """Low-resolution label map of the image: n for the pixels of `regions[n - 1]`, 0 elsewhere."""
    vector: Vector
    """L2-normalised whole-image vector."""
    focus: Focus | None = None
    signatures: dict[str, Vector] = field(default_factory=dict)
    """L2-normalised vectors by name. A model returns one for each of `search_methods.SIGNATURES`."""
    weights_sha256: str | None = None
    """The `ModelInfo.weights_sha256` of the loaded model."""
