"""Learn which region features are invariant when an object is pasted into another image.

python -m segsearch_workers.training.look_alikes VOC_DIRECTORY MODEL_DIRECTORY
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path

import numpy as np
import typer
from PIL import Image
from rich.progress import track

from segsearch.errors import InvalidRequest, SegsearchError
from segsearch.vision.backbones import BACKBONES
from segsearch.vision.image_batch import ImageBatch
from segsearch.vision.manifest import PooledSpec, read_manifest
from segsearch.vision.model import Model, load_model
from segsearch.vision.preprocessing import Floats, resize_map
from segsearch.vision.projection import Projection
from segsearch.vision.prompt_masks import (
    PromptSegmenter,
    compute_box_iou,
    compute_mask_iou,
    convert_box_to_mask,
)
from segsearch.vision.region_embedding import PooledEmbedder, compute_block_features
from segsearch.vision.region_extraction import Mask, compute_bounding_box, extract_regions
from segsearch_workers.datasets.copy_paste import Cutout, paste_cutouts
from segsearch_workers.datasets.images import load_upright_image
from segsearch_workers.datasets.voc import VocDataset, VocObject
from segsearch_workers.training.annotations import get_training_split, is_held_out
from segsearch_workers.training.whitening import NO_OBJECT_ID, attach_blocks, fit_blocks

MIN_AREA_FRACTION = 0.02
MIN_BOX_FIT = 0.6
"""A region that fits a labelled box of its concept this well is used as that object's mask."""
MIN_MASK_IOU = 0.35
OBJECT_COUNT_PROBABILITIES = (0.2, 0.35, 0.3, 0.15)
"""Probability of 1, 2, 3 or 4 objects in a composite. Its objects share one backbone pass."""
FLIP_PROBABILITY = 0.7


class SegmentedImage:
    """An image with the model's features and regions."""

    def __init__(self, model: Model, image: Image.Image) -> None:
        assert isinstance(model.embedder, PooledEmbedder)
        batch = ImageBatch([image])
        [self.image], [self.features] = batch.images, batch.get_features(model.embedder.encoder)
        [segmentation] = model.segmenter.segment_images(batch)
        self.shape, scenery = segmentation.probabilities.shape[1:], model.info.scenery
        empty_background = np.zeros(self.shape, np.bool_)
        self.regions = extract_regions(segmentation, model.segmenter.thresholds, scenery, empty_background)
        self.scenery_masks = [region.mask for region in self.regions if region.concept in scenery]
        thing_masks = [region.mask for region in self.regions if region.concept not in scenery]
        self.prompt_segmenter = PromptSegmenter(
            self.image, self.features["deep"], thing_masks, self.scenery_masks
        )

    def iter_object_masks(self, objects: Sequence[VocObject]) -> Iterator[Mask]:
        """Yield the masks of large regions that match a box in `objects`."""
        for region in self.regions:
            boxes = (
                convert_box_to_mask(o.box, self.image.size, self.shape)
                for o in objects
                if o.concept == region.concept
            )
            if region.mask.mean() >= MIN_AREA_FRACTION and any(
                compute_box_iou(region.mask, box) >= MIN_BOX_FIT for box in boxes
            ):
                yield region.mask

    def build_mask_variants(self, mask: Mask) -> list[Mask]:
        """Return `mask` and the imperfect variants seen in search: from a box prompt and the segmenter."""
        size = self.shape[1], self.shape[0]
        true_mask = resize_map(mask, size) >= 0.5
        if true_mask.mean() < MIN_AREA_FRACTION / 2:
            return []
        region_masks = [
            r.mask for r in self.regions if 1 > compute_mask_iou(r.mask, true_mask) >= MIN_MASK_IOU
        ]
        return [
            true_mask,
            self.prompt_segmenter.extract_foreground(
                convert_box_to_mask(compute_bounding_box(true_mask, size), size, self.shape)
            ),
            *region_masks,
        ]


@dataclass
class RegionFeatureSet:
    """Rows of region features, each with the id of its object."""

    category_features: list[Floats] = field(default_factory=list)
    surface_features: list[Floats] = field(default_factory=list)
    object_ids: list[int] = field(default_factory=list)

    def add_regions(self, segmented: SegmentedImage, masks: Mapping[int, Sequence[Mask]]) -> None:
        if all_masks := [mask for variants in masks.values() for mask in variants]:
            category_features, surface_features = compute_block_features(
                segmented.image, segmented.features, all_masks
            )
            self.category_features.append(category_features)
            self.surface_features.append(surface_features)
            self.object_ids += [object_id for object_id, variants in masks.items() for _ in variants]


def collect_region_features(model: Model, dataset: VocDataset, rng: np.random.Generator) -> RegionFeatureSet:
    """Collect each object's features in its image and in a composite. Images with masks are held out."""
    split = get_training_split(dataset.root)
    mask_stems = set(dataset.read_stems(split, "Segmentation"))
    stems = [stem for stem in dataset.read_stems(split) if stem not in mask_stems and not is_held_out(stem)]
    features, cutouts = RegionFeatureSet(), list[Cutout]()
    for stem in track(stems, "Extracting cutouts"):
        segmented = SegmentedImage(model, load_upright_image(dataset.get_image_path(stem)))
        masks = dict(enumerate(segmented.iter_object_masks(dataset.read_objects(stem)), start=len(cutouts)))
        cutouts += [Cutout(dataset.get_image_path(stem), mask) for mask in masks.values()]
        features.add_regions(
            segmented,
            {NO_OBJECT_ID: segmented.scenery_masks}
            | {n: segmented.build_mask_variants(m) for n, m in masks.items()},
        )
    if not cutouts:
        raise InvalidRequest(f"No detected region matches a labelled box in {dataset.root}.")

    group_ends = np.cumsum(
        1 + rng.choice(len(OBJECT_COUNT_PROBABILITIES), len(cutouts), p=OBJECT_COUNT_PROBABILITIES)
    )
    for group in track(
        np.split(rng.permutation(len(cutouts)), group_ends[group_ends < len(cutouts)]), "Pasting cutouts"
    ):
        background_path = dataset.get_image_path(stems[rng.integers(len(stems))])
        composite = paste_cutouts(
            [cutouts[object_id] for object_id in group], background_path, rng, FLIP_PROBABILITY
        )
        segmented = SegmentedImage(model, Image.open(BytesIO(composite.jpeg)))
        features.add_regions(
            segmented,
            dict(zip(group.tolist(), map(segmented.build_mask_variants, composite.masks), strict=True)),
        )
    return features


def fit_look_alike_blocks(voc: Path, directory: Path, seed: int = 0) -> None:
    """Rewrite the projection of a model directory. Whole-image cosine similarities do not change."""
    spec = read_manifest(directory).vectors
    if not isinstance(spec, PooledSpec) or spec.projection != directory / "projection.safetensors":
        raise InvalidRequest(f"{directory} has no projection.safetensors. Write one with `segsearch export`.")
    dataset, model = VocDataset(voc), load_model(str(directory.resolve()))
    features = collect_region_features(model, dataset, np.random.default_rng(seed))
    blocks = fit_blocks(
        np.vstack(features.category_features),
        np.vstack(features.surface_features),
        np.array(features.object_ids),
    )
    projection = Projection.from_file(spec.projection, BACKBONES[spec.backbone].channels)
    attach_blocks(projection, blocks).write_file(spec.projection)


if __name__ == "__main__":
    try:
        typer.run(fit_look_alike_blocks)
    except SegsearchError as error:
        raise SystemExit(str(error)) from error
