"""Calibration of presence probabilities and choice of thresholds, on held-out images."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from segsearch.vision.preprocessing import Floats

MIN_RARE_THRESHOLD = 0.6
"""Minimum threshold for scenery and rare things, where false positives cost more than misses."""
TARGET_PRECISION = 0.7


@dataclass(frozen=True)
class OperatingPoint:
    threshold: float
    precision: float
    recall: float


def fit_calibration(features: Floats, present: Floats) -> Floats:
    """Fit a logistic regression and return (concepts, features) weights.

    `features` is (images, concepts, features), and its last feature is 1. Concepts share all weights
    except a bias. Weights are regularised towards using only the presence logit, so small samples are
    safe.
    """
    images, concepts = np.nonzero(~np.isnan(present))
    inputs, targets = features[images, concepts].astype(float), present[images, concepts]
    feature_count = features.shape[2]
    prior = np.eye(feature_count + features.shape[1])[0]

    def compute_loss(weights: Floats) -> tuple[float, Floats]:
        logits = inputs @ weights[:feature_count] + weights[feature_count:][concepts]
        errors = expit(logits) - targets
        gradient = np.append(errors @ inputs, np.bincount(concepts, errors, features.shape[1]))
        loss = (np.logaddexp(0, logits) - targets * logits).sum() + np.square(weights - prior) @ l2_penalty
        return loss, gradient + 2 * l2_penalty * (weights - prior)

    l2_penalty = np.ones(len(prior))
    l2_penalty[feature_count - 1] = 0.1
    weights = minimize(compute_loss, prior, jac=True).x
    return np.asarray(
        weights[:feature_count] + np.outer(weights[feature_count:], np.eye(feature_count)[-1]), np.float32
    )


def find_precision_threshold(logits: Floats, present: Floats, min_threshold: float) -> float:
    """Return the lowest threshold from `min_threshold` up that reaches `TARGET_PRECISION`, or the last."""
    for threshold in (min_threshold, *(tenth / 10 for tenth in range(1, 10) if tenth / 10 > min_threshold)):
        targets = present[(expit(logits) >= threshold) & ~np.isnan(present)]
        if targets.sum() >= TARGET_PRECISION * len(targets):
            break
    return threshold


def find_balanced_operating_point(logits: Floats, present: Floats) -> OperatingPoint:
    """Return the operating point that maximises min(precision, recall). Ties go to the nearest to 0.5."""
    is_known = ~np.isnan(present)
    confidence, targets = expit(logits[is_known]), present[is_known] == 1
    points = []
    for percent in sorted(range(20, 81), key=lambda percent: abs(percent - 50)):
        predicted = confidence >= percent / 100
        true_positives = int((predicted & targets).sum())
        points.append(
            OperatingPoint(
                percent / 100,
                true_positives / max(int(predicted.sum()), 1),
                true_positives / max(int(targets.sum()), 1),
            )
        )
    return max(points, key=lambda point: min(point.precision, point.recall))
