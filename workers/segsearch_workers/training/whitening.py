"""Fitting of the projection that reduces and whitens pooled features for comparison and quantisation."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import eigh, orthogonal_procrustes
from scipy.stats import ortho_group
from sklearn.decomposition import PCA

from segsearch.vision.preprocessing import Floats
from segsearch.vision.projection import Projection, ProjectionBlock

DIMENSIONS = 256
CONTEXT_WEIGHT = 0.7
WHITENING_EXPONENT = 0.1
"""0 keeps the variance of each principal component; 1 makes all variances equal."""

CATEGORY_DIMENSIONS = 160
SURFACE_WEIGHT = 0.38
"""Weight of the surface block. Higher values favour the same instance over the same category."""
RIDGE = 1e-4
NO_OBJECT_ID = -1
"""Object id of a scenery row."""

ROTATION = ortho_group.rvs(DIMENSIONS, random_state=0)
"""Preserves distances and distributes variance evenly, as int8 and product quantisation require."""


def fit_projection(image_features: Floats, region_features: Floats) -> Projection:
    """Fit a projection that centres, applies PCA, partially whitens and rotates."""
    rows = np.vstack([image_features, region_features])
    mean = rows.mean(axis=0)
    summaries, rows = np.hsplit(rows - mean, 2)
    rows[: len(image_features)] += CONTEXT_WEIGHT * summaries[: len(image_features)]
    pca = PCA(min(DIMENSIONS, len(rows)), random_state=0).fit(rows)
    deviations = np.sqrt(pca.explained_variance_ / pca.explained_variance_[0] + 1e-4)
    matrix = pca.components_.T / deviations**WHITENING_EXPONENT @ ROTATION[: pca.n_components_]
    return Projection(mean, matrix.astype(np.float32), CONTEXT_WEIGHT)


def fit_blocks(
    category_features: Floats, surface_features: Floats, object_ids: NDArray[np.intp]
) -> tuple[ProjectionBlock, ProjectionBlock]:
    """Fit two orthogonal blocks, so that two regions' cosine is the weighted sum of per-block cosines."""
    category_axes, surface_axes = np.vsplit(ROTATION, [CATEGORY_DIMENSIONS])
    return (
        _fit_block(category_features, object_ids, category_axes, 1 - SURFACE_WEIGHT, whitening=0.2),
        _fit_block(surface_features, object_ids, surface_axes, SURFACE_WEIGHT, whitening=0.8),
    )


def attach_blocks(projection: Projection, blocks: tuple[ProjectionBlock, ...]) -> Projection:
    """Add `blocks`, and align whole-image vectors with the category block by a cosine-preserving rotation."""
    rotation, _ = orthogonal_procrustes(projection.matrix, blocks[0].matrix)
    return replace(projection, matrix=projection.matrix @ rotation, blocks=blocks)


def _fit_block(
    rows: Floats, object_ids: NDArray[np.intp], axes: Floats, weight: float, whitening: float
) -> ProjectionBlock:
    """Fit Fisher discriminants: directions with the highest ratio of total to within-object variance.

    `whitening` of 0 leaves their variance equal to that ratio; 1 gives them all the same variance.
    """
    total_covariance = np.cov(rows.T)
    object_rows, row_ids = rows[object_ids != NO_OBJECT_ID], object_ids[object_ids != NO_OBJECT_ID]
    sums = np.zeros((row_ids.max() + 1, rows.shape[1]), np.float32)
    np.add.at(sums, row_ids, object_rows)
    within_covariance = np.cov((object_rows - sums[row_ids] / np.bincount(row_ids)[row_ids, None]).T)
    ridge = RIDGE * np.trace(total_covariance) * np.eye(len(total_covariance))
    ratios, directions = eigh(
        total_covariance,
        within_covariance + ridge,
        subset_by_index=(len(total_covariance) - len(axes), len(total_covariance) - 1),
    )
    matrix = directions / (np.abs(ratios) + 1e-6) ** (whitening / 2) @ axes
    return ProjectionBlock(rows.mean(axis=0), (matrix / matrix.std()).astype(np.float32), weight)
