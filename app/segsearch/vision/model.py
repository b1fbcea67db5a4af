"""Load a model and analyse images with it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from io import BytesIO
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from segsearch.core.types import OBJECT, Analysis, Focus, ModelInfo, Region, Vector, WorkingCopy
from segsearch.errors import ModelMismatch, ModelUnavailable, SegsearchError
from segsearch.settings import Device
from segsearch.vision.backbones import BACKBONES, SIGLIP_POOLING, SIGLIP_VISION
from segsearch.vision.image_batch import BackboneEncoder, ImageBatch
from segsearch.vision.manifest import BUILT_IN_DIRECTORY, CropsSpec, JointSpec, PooledSpec, read_manifest
from segsearch.vision.mask_ops import Mask, compute_area_fraction
from segsearch.vision.onnx_session import Runtime
from segsearch.vision.preprocessing import Floats, Size
from segsearch.vision.projection import JointProjection, Projection
from segsearch.vision.prompt_masks import PromptSegmenter, convert_box_to_mask
from segsearch.vision.region_embedding import CropEmbedder, JointEmbedder, PooledEmbedder
from segsearch.vision.region_extraction import (
    RegionMask,
    Segmentation,
    compute_bounding_box,
    detect_plain_background,
    extract_regions,
)
from segsearch.vision.registry import find_model_directory, get_model_info
from segsearch.vision.segmenter import Segmenter
from segsearch.vision.siglip import SiglipImageEncoder, SiglipTextEncoder
from segsearch.vision.signatures import compute_default_signatures
from segsearch.vision.weights import find_weights

Embedder = PooledEmbedder | CropEmbedder | JointEmbedder


@dataclass(frozen=True)
class Model:
    """A loaded model. It is thread-safe, and an image's result does not depend on its batch."""

    info: ModelInfo
    segmenter: Segmenter
    embedder: Embedder
    prompt_encoder: BackboneEncoder
    """The backbone whose features are used to segment box and point prompts."""

    def analyse_images(self, working_copies: Sequence[WorkingCopy]) -> list[Analysis]:
        batch = _decode_batch(working_copies)
        segmentations = self.segmenter.segment_images(batch)
        regions_by_image = list(map(self.extract_regions, batch.images, segmentations, strict=True))
        masks = [[region.mask for region in regions] for regions in regions_by_image]
        vectors = patch_means = self.embedder.embed_regions(batch, masks)
        if not isinstance(self.embedder, CropEmbedder):
            patch_means = self.embedder.compute_patch_means(batch, masks)
        analyses = map(
            self._build_analysis,
            working_copies,
            batch.images,
            segmentations,
            regions_by_image,
            vectors,
            patch_means,
            strict=True,
        )
        return [
            replace(analysis, focus=self._compute_focus(working_copy, analysis, batch.select_image(index)))
            if working_copy.focus
            else analysis
            for index, (working_copy, analysis) in enumerate(zip(working_copies, analyses, strict=True))
        ]

    def embed_images(self, images: Sequence[Image.Image]) -> Floats:
        """Return one unit row per image, computed in the same way as `Analysis.vector`."""
        vectors = self.embedder.embed_regions(ImageBatch(images), [()] * len(images))
        return np.array(vectors, np.float32).reshape(len(images), self.info.dimensions)

    def encode_texts(self, texts: Sequence[str]) -> list[Vector]:
        """Return unit vectors in the space of the image and region vectors.

        Raise `InvalidRequest` for a text over 64 tokens, and `ModelMismatch` unless `info.has_text_encoder`.
        """
        if not isinstance(self.embedder, JointEmbedder):
            raise ModelMismatch(
                f"Model {self.info.name} has no text encoder. Run `segsearch reindex --model siglip2-base`."
            )
        return list(self.embedder.encode_texts(texts)) if texts else []

    def compute_class_map(self, working_copy: WorkingCopy, size: Size) -> NDArray[np.intp]:
        """Return per-pixel classes at `size` (width, height): n for `info.concepts[n - 1]`, 0 for none."""
        [segmentation] = self.segmenter.segment_images(_decode_batch([working_copy]))
        class_indexes = np.array(
            [0, *(self.info.concepts.index(name) + 1 for name in segmentation.classes[1:])]
        )
        return class_indexes[segmentation.compute_class_map(size)]

    def _compute_focus(self, working_copy: WorkingCopy, analysis: Analysis, batch: ImageBatch) -> Focus:
        assert working_copy.focus is not None
        object_masks: list[Mask] = []
        scenery_masks: list[Mask] = []
        for label, region in enumerate(analysis.regions, start=1):
            (scenery_masks if region.concept in self.info.scenery else object_masks).append(
                analysis.labels == label
            )
        segmenter = PromptSegmenter(
            batch.images[0], batch.get_features(self.prompt_encoder)[0]["deep"], object_masks, scenery_masks
        )
        x0, y0, x1, y1 = working_copy.focus
        segment_prompt = segmenter.segment_point if x1 - x0 == y1 - y0 == 1 else segmenter.segment_box
        mask = segment_prompt(
            convert_box_to_mask(
                working_copy.focus, (working_copy.width, working_copy.height), analysis.labels.shape
            )
        )
        [(_, vector)] = self.embedder.embed_regions(batch, [[mask]])
        box = compute_bounding_box(mask, (working_copy.width, working_copy.height))
        return Focus(Region(OBJECT, 1.0, compute_area_fraction(mask), box, vector), mask)

    def extract_regions(self, image: Image.Image, segmentation: Segmentation) -> list[RegionMask]:
        background_mask = detect_plain_background(image, segmentation.probabilities.shape[1:])
        return extract_regions(segmentation, self.segmenter.thresholds, self.info.scenery, background_mask)

    def _build_analysis(
        self,
        working_copy: WorkingCopy,
        image: Image.Image,
        segmentation: Segmentation,
        region_masks: list[RegionMask],
        vectors: Floats,
        patch_means: Floats,
    ) -> Analysis:
        """`vectors` and `patch_means` have one row for the whole image, then one per region mask."""
        size = working_copy.width, working_copy.height
        regions = tuple(
            Region(
                region.concept,
                region.confidence,
                compute_area_fraction(region.mask),
                compute_bounding_box(region.mask, size),
                vector,
            )
            for region, vector in zip(region_masks, vectors[1:], strict=True)
        )
        labels = np.zeros(segmentation.probabilities.shape[1:], np.uint8)
        for label, region in enumerate(region_masks, start=1):
            labels[region.mask] = label
        signatures = compute_default_signatures(
            image, segmentation.coarse_probabilities, regions, patch_means
        )
        return Analysis(
            self.info.id,
            *size,
            regions,
            labels,
            vectors[0],
            signatures=signatures,
            weights_sha256=self.info.weights_sha256,
        )


def load_model(
    name: str, *, device: Device = "cpu", threads: int = 1, weights_directory: Path | None = None
) -> Model:
    """Load a built-in model or a model directory. `weights_directory` replaces the hub download."""
    info, model_directory = get_model_info(name), find_model_directory(name)
    manifest = read_manifest(model_directory)
    runtime = Runtime(device, threads, weights_directory)
    session = runtime.load_graph(manifest.segmenter.graph)
    encoders = {
        name: BackboneEncoder(BACKBONES[name], runtime.load_network(BACKBONES[name]))
        for name in {manifest.segmenter.backbone, manifest.vectors.backbone}
        if name is not None
    }
    unpinned_files = {e.backbone.weights for e in encoders.values() if e.backbone.weights.sha256 is None}
    for file in unpinned_files:
        info = replace(info, weights_sha256=find_weights(file, weights_directory).sha256)
    model = Model(
        info,
        Segmenter(manifest.segmenter, info, session, encoders.get(manifest.segmenter.backbone or "")),
        _create_embedder(manifest.vectors, encoders[manifest.vectors.backbone], runtime),
        encoders[manifest.segmenter.backbone or manifest.vectors.backbone],
    )
    if device == "cuda":
        # cuDNN loads at the first convolution, so a session can start without it and fail every image.
        _run_blank_image(model, f"Model {name} failed on device=cuda. Check CUDA and cuDNN")
    elif model_directory.parent != BUILT_IN_DIRECTORY:
        _run_blank_image(model, f"{manifest.segmenter.graph} does not accept the input set in its manifest")
    return model


def _create_embedder(
    spec: PooledSpec | CropsSpec | JointSpec, encoder: BackboneEncoder, runtime: Runtime
) -> Embedder:
    if isinstance(spec, CropsSpec):
        return CropEmbedder(encoder)
    if isinstance(spec, PooledSpec):
        return _create_pooled_embedder(spec, encoder)
    return JointEmbedder(
        _create_pooled_embedder(spec.look_alikes, encoder),
        SiglipImageEncoder(runtime.load_network(SIGLIP_VISION), runtime.load_network(SIGLIP_POOLING)),
        SiglipTextEncoder(runtime),
        JointProjection.from_file(spec.projection),
    )


def _create_pooled_embedder(spec: PooledSpec, encoder: BackboneEncoder) -> PooledEmbedder:
    projection = Projection.from_file(spec.projection, encoder.backbone.channels) if spec.projection else None
    return PooledEmbedder(encoder, projection)


def _run_blank_image(model: Model, error_message: str) -> None:
    """Run every image graph of `model` once, so that an unusable one fails at start-up."""
    batch = ImageBatch([Image.new("RGB", (64, 48))])
    try:
        model.segmenter.segment_images(batch)
        model.embedder.embed_regions(batch, [()])
    except SegsearchError:
        raise
    except Exception as error:  # ONNX Runtime's errors have no narrower base class.
        raise ModelUnavailable(f"{error_message}: {' '.join(str(error).split())}") from error


def _decode_batch(working_copies: Sequence[WorkingCopy]) -> ImageBatch:
    return ImageBatch(
        [Image.open(BytesIO(working_copy.jpeg), formats=["JPEG"]) for working_copy in working_copies]
    )
