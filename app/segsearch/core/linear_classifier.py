"""Few-shot linear classifier for custom concepts: a direction in vector space and a threshold."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from segsearch.core.vectors import Vectors, l2_normalise

THRESHOLD_RATIO = 0.65
"""The cosine threshold, as a fraction of the mean similarity between one example and the others."""
THRESHOLD_BOUNDS = 0.27, 0.5
"""Bounds of the cosine threshold. Below 0.27 false positives rise; above 0.5 only near-duplicates match."""
SINGLE_EXAMPLE_SIMILARITY = 0.5
"""The mean similarity that is assumed if there is only one example."""
MIN_BACKGROUND_COUNT = 50
MAX_THRESHOLD_RATIO = 0.85
"""Upper bound on the threshold ratio if the background resembles the examples and may contain positives."""
MARGIN = 0.05
LOGIT_SCALE = 12
MAX_ITERATIONS = 1000


@dataclass(frozen=True, eq=False)
class LinearClassifier:
    weights: Vectors
    bias: float

    @property
    def dimensions(self) -> int:
        return len(self.weights)

    def find_matches(self, vectors: NDArray[np.int8]) -> list[tuple[int, float]]:
        """Return (row index, probability) for each row of `vectors` that is classified as positive."""
        logits = np.einsum("nd,d->n", l2_normalise(vectors), self.weights) + self.bias
        indexes = np.flatnonzero(logits >= 0)
        return list(zip(indexes.tolist(), (1 / (1 + np.exp(-logits[indexes]))).tolist(), strict=True))


def train_linear_classifier(
    positive_examples: Sequence[Vectors], negative_examples: Sequence[Vectors], background: Vectors
) -> LinearClassifier:
    """Train a classifier. Each example has unit rows of one object; `background` samples other regions."""
    if not positive_examples:
        return LinearClassifier(np.zeros(background.shape[1], np.float32), -LOGIT_SCALE)
    example_means = l2_normalise(np.array([rows.mean(axis=0) for rows in positive_examples]))
    total = example_means.sum(axis=0)
    # Leave-one-out similarity estimates how similar a new positive will be.
    if len(example_means) > 1:
        mean_similarity = (example_means * l2_normalise(total - example_means)).sum(axis=1).mean()
    else:
        mean_similarity = SINGLE_EXAMPLE_SIMILARITY
    weights = l2_normalise(total)
    # In a homogeneous collection, such as a shoe catalogue, the threshold must also exceed the background.
    baseline = np.quantile(background @ weights, 0.25) if len(background) >= MIN_BACKGROUND_COUNT else 0
    min_threshold = min((baseline + mean_similarity) / 2, MAX_THRESHOLD_RATIO * mean_similarity)
    threshold = float(max(np.clip(THRESHOLD_RATIO * mean_similarity, *THRESHOLD_BOUNDS), min_threshold))

    # Apply the smallest update that classifies every row correctly with `MARGIN` (Kaczmarz's method).
    rows = np.vstack([*positive_examples, *negative_examples])
    labels = np.where(np.arange(len(rows)) < sum(map(len, positive_examples)), 1, -1)
    for _ in range(MAX_ITERATIONS):
        violations = MARGIN - labels * (rows @ weights - threshold)
        if violations[worst_index := violations.argmax()] < MARGIN / 10:
            break
        weights += labels[worst_index] * violations[worst_index] * rows[worst_index]
    return LinearClassifier(LOGIT_SCALE * weights, -LOGIT_SCALE * threshold)
