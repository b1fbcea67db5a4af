"""Linear projections from pooled features to the stored vectors."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from segsearch.core.types import REGION_TEXT_SCALE
from segsearch.core.vectors import l2_normalise
from segsearch.errors import ModelUnavailable
from segsearch.vision.preprocessing import Floats

BLOCK_NAMES = ("kind", "surface")
MAX_SIGLIP_WEIGHT = 0.9
"""Maximum squared length of a joint vector's SigLIP 2 block, which averages 0.65 for whole images."""
OFFSET_COMPONENT = 0.15
"""A whole-image vector's component along `offset_axis`. It adds its square to image-to-image cosines."""


@dataclass(frozen=True, eq=False)
class ProjectionBlock:
    """Projects one group of a region's features into its own subspace of the output vector."""

    mean: Floats
    matrix: Floats
    share: float
    """Weight of this block in the cosine similarity between two regions."""

    def project_features(self, features: Floats) -> Floats:
        projected = (features - self.mean) @ self.matrix
        norms = np.maximum(np.linalg.norm(projected, axis=1, keepdims=True), 1e-12)
        return np.asarray(projected * (self.share**0.5 / norms), np.float32)


@dataclass(frozen=True, eq=False)
class Projection:
    """Projects rows that concatenate the whole-image summary with a mean of deep features."""

    mean: Floats
    matrix: Floats
    context: float
    """Weight of the summary in the whole-image vector. Region vectors do not include the summary."""
    blocks: tuple[ProjectionBlock, ...] = ()
    """Empty, or one per name in `BLOCK_NAMES`. If present, their sum replaces `matrix` for regions."""

    @classmethod
    def from_file(cls, path: Path, channels: int) -> Self:
        def read_fields(prefix: str, scalar_name: str) -> tuple[Floats, Floats, float]:
            mean, matrix, weight = (tensors[prefix + name] for name in ("mean", "matrix", scalar_name))
            return mean, matrix.astype(np.float32), weight.item()

        try:
            tensors = load_file(path)
            blocks = (
                ProjectionBlock(*read_fields(f"{block_name}.", "share"))
                for block_name in BLOCK_NAMES
                if f"{block_name}.mean" in tensors
            )
            projection = cls(*read_fields("", "context"), tuple(blocks))
        except (SafetensorError, KeyError) as error:
            raise ModelUnavailable(f"{path} is not a projection written by `segsearch export`.") from error
        if len(projection.matrix) != channels:
            raise ModelUnavailable(
                f"{path} takes {len(projection.matrix)} channels, but vectors.backbone has {channels}."
            )
        return projection

    def write_file(self, path: Path) -> None:
        def build_tensors(
            prefix: str, projection: Projection | ProjectionBlock, **scalars: float
        ) -> dict[str, np.ndarray]:
            values = {
                "mean": projection.mean,
                "matrix": projection.matrix.astype(np.float16, order="C"),
                **scalars,
            }
            return {prefix + name: np.array(value, ndmin=1) for name, value in values.items()}

        content = build_tensors("", self, context=self.context)
        for block_name, block in zip(BLOCK_NAMES, self.blocks, strict=False):
            content |= build_tensors(f"{block_name}.", block, share=block.share)
        path.write_bytes(save(content))

    def project_features(self, features: Floats) -> Floats:
        """Project `features`: row 0 is the whole image, and the other rows are its regions."""
        summaries, centred = np.hsplit(features - self.mean, 2)
        centred[0] += self.context * summaries[0]
        return np.asarray(centred @ self.matrix)


@dataclass(frozen=True, eq=False)
class JointProjection:
    """Projects SigLIP 2 and look-alike vectors into orthogonal subspaces of one unit vector.

    The SigLIP 2 block is centred but not renormalised; the look-alike block fills the remaining length.
    So the cosine of a text and an image is linear in SigLIP 2's vectors, and ranks as they do.
    """

    image_mean: Floats
    region_mean: Floats
    siglip_matrix: Floats
    look_alike_matrix: Floats
    text_mean: Floats
    text_matrix: Floats
    offset_axis: Floats
    """Carries the part of a text's score that centring the images removes, so all texts share one scale."""
    padding_axis: Floats
    """Orthogonal to all image vectors. Pads a text vector to unit length without rescaling its scores."""

    @classmethod
    def from_file(cls, path: Path) -> Self:
        try:
            return cls(**{name: tensor.astype(np.float32) for name, tensor in load_file(path).items()})
        except (SafetensorError, TypeError) as error:
            raise ModelUnavailable(f"{path} is not a joint projection: {error}") from error

    def write_file(self, path: Path) -> None:
        path.write_bytes(save({name: x.astype(np.float16, order="C") for name, x in vars(self).items()}))

    def project_image(self, siglip_rows: Floats, look_alike_rows: Floats) -> Floats:
        """Return unit rows. In both arguments, row 0 is the whole image and the others are its regions."""
        centred = np.vstack([siglip_rows[:1] - self.image_mean, siglip_rows[1:] - self.region_mean])
        scales = np.array([1, *[REGION_TEXT_SCALE] * (len(centred) - 1)], np.float32)[:, None]
        block, offsets = scales * centred @ self.siglip_matrix, scales * OFFSET_COMPONENT
        weights = np.minimum(np.square(block).sum(axis=1, keepdims=True), MAX_SIGLIP_WEIGHT)
        look_alike_block = l2_normalise(look_alike_rows @ self.look_alike_matrix)
        return l2_normalise(
            l2_normalise(block) * np.sqrt(weights)
            + look_alike_block * np.sqrt(1 - offsets**2 - weights)
            + offsets * self.offset_axis
        )

    def project_texts(self, siglip_rows: Floats) -> Floats:
        rows = (siglip_rows - self.text_mean) @ self.text_matrix
        padding = np.sqrt(np.maximum(1 - np.square(rows).sum(axis=1, keepdims=True), 0))
        return l2_normalise(rows + padding * self.padding_axis)
