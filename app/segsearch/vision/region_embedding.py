"""Methods that embed an image and its regions in one vector space."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from PIL import Image

from segsearch.core.vectors import l2_normalise
from segsearch.vision.colour_histograms import compute_colour_histograms
from segsearch.vision.image_batch import BackboneEncoder, ImageBatch
from segsearch.vision.mask_ops import Mask, resize_masks
from segsearch.vision.onnx_session import Arrays
from segsearch.vision.preprocessing import Floats, preprocess_image, resize_map
from segsearch.vision.projection import JointProjection, Projection, ProjectionBlock
from segsearch.vision.region_extraction import compute_bounding_box
from segsearch.vision.siglip import SiglipImageEncoder, SiglipTextEncoder

CROP_SIZE = (224, 224)


@dataclass(frozen=True)
class PooledEmbedder:
    """Averages the backbone's features under each mask, with one forward pass per image."""

    encoder: BackboneEncoder
    projection: Projection | None

    def embed_regions(self, batch: ImageBatch, masks: Sequence[Sequence[Mask]]) -> list[Floats]:
        """Return unit rows for each image: the whole image, then each of its masks."""
        return list(
            map(self._embed_image, batch.images, batch.get_features(self.encoder), masks, strict=True)
        )

    def compute_patch_means(self, batch: ImageBatch, masks: Sequence[Sequence[Mask]]) -> list[Floats]:
        """Return rows like `embed_regions`, but from the mean deep features only, without `surface`."""
        pooled = map(pool_features, batch.get_features(self.encoder), masks, strict=True)
        return [
            l2_normalise(self.projection.project_features(rows) if self.projection else rows)
            for rows in pooled
        ]

    def _embed_image(self, image: Image.Image, features: Arrays, masks: Sequence[Mask]) -> Floats:
        projection = self.projection
        if projection is None:
            return l2_normalise(pool_features(features, masks))
        if not (projection.blocks and masks):
            return l2_normalise(projection.project_features(pool_features(features, masks)))
        block_vectors = map(
            ProjectionBlock.project_features,
            projection.blocks,
            compute_block_features(image, features, masks),
            strict=True,
        )
        return l2_normalise(
            np.vstack([projection.project_features(pool_features(features, ())), np.add(*block_vectors)])
        )


@dataclass(frozen=True)
class JointEmbedder:
    """Joins SigLIP 2's vectors, which text can match, with a `PooledEmbedder`'s look-alike vectors."""

    look_alike_embedder: PooledEmbedder
    image_encoder: SiglipImageEncoder
    text_encoder: SiglipTextEncoder
    projection: JointProjection

    def embed_regions(self, batch: ImageBatch, masks: Sequence[Sequence[Mask]]) -> list[Floats]:
        """Return unit rows for each image: the whole image, then each of its masks."""
        return list(map(self.projection.project_image, *self.compute_inputs(batch, masks), strict=True))

    def compute_inputs(
        self, batch: ImageBatch, masks: Sequence[Sequence[Mask]]
    ) -> tuple[list[Floats], list[Floats]]:
        """Return each image's SigLIP 2 rows and look-alike rows, before `projection`."""
        siglip_rows = self.image_encoder.pool_tokens(batch.get_features(self.image_encoder), masks)
        return siglip_rows, self.look_alike_embedder.embed_regions(batch, masks)

    def compute_patch_means(self, batch: ImageBatch, masks: Sequence[Sequence[Mask]]) -> list[Floats]:
        return self.look_alike_embedder.compute_patch_means(batch, masks)

    def encode_texts(self, texts: Sequence[str]) -> Floats:
        return self.projection.project_texts(self.text_encoder.encode_texts(texts))


@dataclass(frozen=True)
class CropEmbedder:
    """Runs one forward pass per masked crop, as in Jayadevan and Sheeba's pipeline."""

    encoder: BackboneEncoder

    def embed_regions(self, batch: ImageBatch, masks: Sequence[Sequence[Mask]]) -> list[Floats]:
        """Return unit rows for each image: the whole image, then each of its masks."""
        crops = [
            {"pixels": pixels}
            for image, image_masks in zip(batch.images, masks, strict=True)
            for pixels in (
                preprocess_image(image, CROP_SIZE),
                *(crop_masked_region(image, mask) for mask in image_masks),
            )
        ]
        summaries = (outputs["summary"] for outputs in self.encoder.session.run(crops, ["summary"]))
        return [
            l2_normalise(np.stack(list(islice(summaries, 1 + len(image_masks))))) for image_masks in masks
        ]


def pool_features(features: Arrays, masks: Sequence[Mask]) -> Floats:
    """Return the summary concatenated with the mean deep feature, for the whole image and each mask."""
    channels, rows, columns = features["deep"].shape
    coverage = np.ones((1 + len(masks), rows, columns), np.float32)
    if masks:
        coverage[1:] = resize_masks(masks, (columns, rows))
    means = l2_normalise(coverage.reshape(len(coverage), -1) @ features["deep"].reshape(channels, -1).T)
    return np.hstack([np.broadcast_to(l2_normalise(features["summary"]), means.shape), means])


def compute_block_features(
    image: Image.Image, features: Arrays, masks: Sequence[Mask]
) -> tuple[Floats, Floats]:
    """Return each mask's features for the `kind` block (deep) and the `surface` block (early, colour)."""
    _, rows, columns = features["deep"].shape
    semantic, texture = (_compute_masked_mean(features[name], masks) for name in ("deep", "early"))
    return semantic, np.hstack([texture, compute_colour_histograms(image, masks, (3 * columns, 3 * rows))])


def _compute_masked_mean(features: Floats, masks: Sequence[Mask]) -> Floats:
    """Return one unit row per mask. Partly covered patches include background and are downweighted."""
    channels, rows, columns = features.shape
    patches = features.reshape(channels, -1)
    coverage = resize_masks(masks, (columns, rows)).reshape(len(masks), -1)
    weights = coverage * coverage * coverage / (np.sqrt(np.einsum("cp,cp->p", patches, patches)) + 1e-12)
    return l2_normalise(weights / weights.max(axis=1, keepdims=True) @ patches.T)


def crop_masked_region(image: Image.Image, mask: Mask) -> Floats:
    """Crop `image` to the bounding box of `mask`, and set pixels outside the mask to the mean colour."""
    x0, y0, x1, y1 = compute_bounding_box(mask, (mask.shape[1], mask.shape[0]))
    pixels = preprocess_image(image.crop(compute_bounding_box(mask, image.size)), CROP_SIZE)
    return pixels * resize_map(mask[y0:y1, x0:x1], CROP_SIZE)
