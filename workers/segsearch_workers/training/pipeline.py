"""End-to-end training pipeline, from datasets to a checkpoint."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file

from segsearch.core.concepts import BACKGROUND
from segsearch.errors import InvalidRequest
from segsearch.vision.backbones import BACKBONES
from segsearch.vision.onnx_session import Runtime
from segsearch.vision.projection import Projection
from segsearch.vision.region_embedding import pool_features
from segsearch_workers.datasets import voc
from segsearch_workers.datasets.masks import UNLABELLED, read_mask_dataset
from segsearch_workers.datasets.taxonomy import BoolArray, Vocabulary
from segsearch_workers.training.annotations import get_training_split, read_annotations
from segsearch_workers.training.augmentation import generate_augmented_samples
from segsearch_workers.training.calibration import (
    MIN_RARE_THRESHOLD,
    OperatingPoint,
    find_balanced_operating_point,
    find_precision_threshold,
    fit_calibration,
)
from segsearch_workers.training.checkpoint import Checkpoint
from segsearch_workers.training.feature_cache import extract_features
from segsearch_workers.training.head import CALIBRATION_FEATURE_COUNT, Head, compute_calibration_features
from segsearch_workers.training.pseudo_labels import add_pseudo_labels
from segsearch_workers.training.samples import (
    MIN_PRESENT_FRACTION,
    TrainingSample,
    build_sample,
    build_whole_image_samples,
)
from segsearch_workers.training.teacher import COCO_CATEGORIES, TeacherDetector
from segsearch_workers.training.trainer import Trainer
from segsearch_workers.training.whitening import fit_projection

ROUND_STEP_FRACTIONS = (0.2, 0.3, 0.5)
"""Fraction of the steps in each round. Round 1 uses only true masks; later rounds add pseudo-labels."""
MIN_COMMON_IMAGE_COUNT = 75
"""A concept with at least this many training images is calibrated as common."""


@dataclass(frozen=True)
class TrainingConfig:
    datasets: Sequence[Path]
    split: str | None
    """If None, each dataset's trainval list is used, or else its train list."""
    concepts: Sequence[str] | None
    """If None, every class of every dataset is used."""
    backbone: str
    step_count: int
    seed: int
    use_teacher: bool
    use_augmentation: bool


@dataclass(frozen=True)
class TrainingResult:
    checkpoint: Checkpoint
    operating_point: OperatingPoint
    held_out_count: int


def train_model(config: TrainingConfig, runtime: Runtime, cache_directory: Path) -> TrainingResult:
    splits = {directory: config.split or get_training_split(directory) for directory in config.datasets}
    class_names = config.concepts or [
        name for pair in splits.items() for name in read_mask_dataset(*pair).classes
    ]
    vocabulary = Vocabulary(tuple(dict.fromkeys([BACKGROUND, *class_names])))
    teacher = TeacherDetector(cache_directory, runtime.weights_directory) if config.use_teacher else None
    datasets = [read_annotations(*pair, vocabulary, teacher) for pair in splits.items()]
    held_out = [build_sample(a) for dataset in datasets for a in dataset if a.is_held_out]
    datasets = [[a for a in dataset if not a.is_held_out] for dataset in datasets]
    whole_image_samples = [sample for dataset in datasets for sample in build_whole_image_samples(dataset)]
    if not any(sample.has_mask for sample in whole_image_samples):
        raise InvalidRequest("The datasets have no training image with a mask. Check their split lists.")
    samples = [
        *whole_image_samples,
        *(
            generate_augmented_samples(list(chain(*datasets)), cache_directory / "cut-outs")
            if config.use_augmentation
            else ()
        ),
    ]

    views = [sample.view for sample in (*samples, *held_out)]
    files = extract_features(
        views, BACKBONES[config.backbone], runtime, cache_directory, thread_count=os.cpu_count() or 1
    )
    torch.manual_seed(config.seed)
    head = Head(config.backbone, len(vocabulary.classes))
    head.to(memory_format=torch.channels_last)
    feature_paths = dict(zip(views, files, strict=True))
    trainer = Trainer(head, feature_paths, vocabulary.is_scenery, np.random.default_rng(config.seed))

    mask_samples, box_samples = [s for s in samples if s.has_mask], [s for s in samples if not s.has_mask]
    pseudo_labelled: list[TrainingSample] = []
    for round_number, fraction in enumerate(ROUND_STEP_FRACTIONS, start=1):
        if round_number > 1:
            pseudo_labelled = [
                add_pseudo_labels(s, logits[0].numpy()) for s, logits, _ in trainer.predict(box_samples)
            ]
        trainer.fit(
            [*mask_samples, *pseudo_labelled],
            max(round(fraction * config.step_count), 1),
            f"Training, round {round_number}",
        )

    is_common = (
        np.sum([s.present == 1 for s in whole_image_samples if not s.view.mirrored], axis=0)
        >= MIN_COMMON_IMAGE_COUNT
    )
    # Held-out scores of teacher-labelled classes are optimistic: uncertain detections are not scored.
    is_teacher_labelled = (
        np.isin(vocabulary.classes, list(set(COCO_CATEGORIES) - set(voc.CONCEPTS))) & config.use_teacher
    )
    operating_point, thresholds = _calibrate_head(trainer, held_out, is_common & ~is_teacher_labelled)
    projection = _fit_region_projection(trainer, [*mask_samples, *pseudo_labelled])
    checkpoint = Checkpoint(config.backbone, vocabulary.classes, head, thresholds, projection)
    return TrainingResult(checkpoint, operating_point, len(held_out))


def _calibrate_head(
    trainer: Trainer, held_out: Sequence[TrainingSample], is_common: BoolArray
) -> tuple[OperatingPoint, tuple[float, ...]]:
    """Calibrate scenery and things separately, and likewise common and rare concepts.

    The operating point is chosen for common things, which users search for. Other classes need more
    confidence.
    """
    shape = (len(held_out), len(is_common))
    feature_rows = [
        compute_calibration_features(logits, presence)[0].numpy()
        for _, logits, presence in trainer.predict(held_out)
    ]
    features = np.array(feature_rows, np.float32).reshape(*shape, CALIBRATION_FEATURE_COUNT + 1)
    present = np.array([sample.present for sample in held_out], np.float32).reshape(shape)
    weights, is_scenery = trainer.head.calibration.numpy(), trainer.is_scenery
    for group in (
        type_mask & frequency_mask
        for type_mask in (is_scenery, ~is_scenery)
        for frequency_mask in (is_common, ~is_common)
    ):
        weights[group] = fit_calibration(features[:, group], present[:, group])
    logits, is_common_thing = (features * weights).sum(axis=2), is_common & ~is_scenery
    operating_point = find_balanced_operating_point(logits[:, is_common_thing], present[:, is_common_thing])
    min_thresholds = np.where(is_common_thing, operating_point.threshold, MIN_RARE_THRESHOLD).tolist()
    return operating_point, tuple(
        map(find_precision_threshold, logits.T, present.T, min_thresholds, strict=True)
    )


def _fit_region_projection(trainer: Trainer, samples: Sequence[TrainingSample]) -> Projection:
    """Fit the projection on the training images and their labelled regions."""
    pooled = []
    for sample in samples:
        areas = np.bincount(sample.labels.ravel(), minlength=UNLABELLED)[: len(sample.allowed_classes)]
        labels = np.flatnonzero(
            (areas >= MIN_PRESENT_FRACTION * sample.labels.size) & ~sample.allowed_classes[:, 0]
        )
        tensors = load_file(trainer.feature_paths[sample.view])
        features = {
            name: np.moveaxis(tensors[name], -1, 0).astype(np.float32) for name in ("deep", "summary")
        }
        pooled.append(pool_features(features, [sample.labels == label for label in labels]))
    return fit_projection(np.stack([rows[0] for rows in pooled]), np.vstack([rows[1:] for rows in pooled]))
