"""Training loop for the head, on samples whose labels may each allow several classes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from rich.progress import track
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from segsearch_workers.datasets.taxonomy import BoolArray
from segsearch_workers.training.feature_cache import ImageView
from segsearch_workers.training.head import Head, enable_autocast
from segsearch_workers.training.losses import (
    SampledPixels,
    compute_instance_loss,
    compute_objectness_loss,
    compute_pixel_loss,
    compute_presence_loss,
)
from segsearch_workers.training.pseudo_labels import assign_cells_to_boxes
from segsearch_workers.training.samples import TrainingSample

BATCH_SIZE = 8
LEARNING_RATE = 2e-3
WEIGHT_DECAY = 0.1
PRESENCE_WEIGHT = 0.07
OBJECTNESS_WEIGHT = 0.5
INSTANCE_WEIGHT = 1.0


@dataclass(frozen=True)
class Trainer:
    head: Head
    feature_paths: Mapping[ImageView, Path]
    is_scenery: BoolArray
    rng: np.random.Generator

    def fit(self, samples: Sequence[TrainingSample], step_count: int, description: str) -> None:
        optimiser = torch.optim.AdamW(self.head.parameters(), weight_decay=WEIGHT_DECAY, fused=True)
        get_box_assignments = cache(assign_cells_to_boxes)
        self.head.train()
        for step, batch in enumerate(
            track(self._iter_batches(samples, step_count), description, total=step_count)
        ):
            progress = (step + 0.5) / step_count
            optimiser.param_groups[0]["lr"] = LEARNING_RATE * min(20 * progress, 1 - progress)
            optimiser.zero_grad()
            torch.autograd.backward(
                self._compute_loss(batch, [get_box_assignments(sample) for sample in batch])
            )
            torch.nn.utils.clip_grad_norm_(self.head.parameters(), 1.0)
            optimiser.step()

    def predict(self, samples: Iterable[TrainingSample]) -> Iterator[tuple[TrainingSample, Tensor, Tensor]]:
        """Yield each sample with its pixel logits, resized to its labels, and its presence logits."""
        self.head.eval()
        for sample in samples:
            with torch.no_grad():
                features, presence, _ = self.head.compute_features(*self.load_inputs([sample]))
                logits = self.head.classify(resize_maps(features, sample.labels.shape))
            yield sample, logits, presence

    def _compute_loss(self, batch: list[TrainingSample], box_assignments: list[NDArray[np.intp]]) -> Tensor:
        inputs, pixels = self.load_inputs(batch), SampledPixels.from_batch(batch, self.rng)
        with enable_autocast():
            features, presence, embeddings = self.head.compute_features(*inputs)
        rows = resize_maps(features, batch[0].labels.shape).flatten(2).transpose(1, 2)
        sampled_features = rows.take_along_dim(pixels.indexes[..., None], dim=1).float()
        probabilities, objectness = (
            apply_pointwise_conv(self.head.classify, sampled_features).softmax(-1),
            apply_pointwise_conv(self.head.objectness, sampled_features),
        )
        instance_losses = map(
            compute_instance_loss,
            resize_maps(embeddings, box_assignments[0].shape),
            batch,
            box_assignments,
            strict=True,
        )
        return (
            compute_pixel_loss(probabilities, pixels)
            + OBJECTNESS_WEIGHT
            * compute_objectness_loss(objectness[..., 0], probabilities, pixels, self.is_scenery)
            + PRESENCE_WEIGHT * compute_presence_loss(presence, batch)
            + INSTANCE_WEIGHT * torch.stack(list(instance_losses)).mean()
        )

    def load_inputs(self, batch: Sequence[TrainingSample]) -> list[Tensor]:
        files = [load_file(self.feature_paths[sample.view]) for sample in batch]
        return [
            torch.stack([file[name] for file in files]).float().movedim(-1, 1)
            for name in ("early", "deep", "summary")
        ]

    def _iter_batches(
        self, samples: Sequence[TrainingSample], batch_count: int
    ) -> Iterator[list[TrainingSample]]:
        """Yield batches of one shape. Each source is sampled in proportion to the square root of its size."""
        source_sizes = Counter(sample.source for sample in samples)
        weights = np.array([source_sizes[sample.source] ** -0.5 for sample in samples])
        pending_batches = defaultdict(list)
        while True:
            repeat_counts = (weights / weights.min() + self.rng.random(len(samples))).astype(int)
            for index in self.rng.permutation(np.repeat(np.arange(len(samples)), repeat_counts)).tolist():
                shape = samples[index].labels.shape
                pending_batches[shape].append(samples[index])
                if len(pending_batches[shape]) == BATCH_SIZE:
                    yield pending_batches.pop(shape)
                    batch_count -= 1
                    if batch_count == 0:
                        return


def resize_maps(maps: Tensor, shape: tuple[int, ...]) -> Tensor:
    if maps.shape[2:] != shape:
        maps = functional.interpolate(maps, size=shape, mode="bilinear")
    return maps


def apply_pointwise_conv(convolution: nn.Conv2d, rows: Tensor) -> Tensor:
    return functional.linear(rows, convolution.weight.flatten(1), convolution.bias)
