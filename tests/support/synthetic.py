"""Synthetic analyses, for collections too large to run the model on."""

import numpy as np

from segsearch.core.types import OBJECT, Analysis, ModelInfo, Region, WorkingCopy
from segsearch.core.vectors import l2_normalise
from segsearch.db.repositories.images import ImageUpsert, PreparedImage

CONCEPTS = ("car", "cat", "dog", "horse", "person", "sky")
CONCEPT_PROBABILITIES = (0.3, 0.15, 0.1, 0.01, 0.6, 0.7)
MODEL = ModelInfo("made-up", "made-up-1", CONCEPTS, ("sky",), 64)

_CLUSTER_CENTRES = np.random.default_rng(0).normal(size=(len(CONCEPTS) + 1, 8, MODEL.dimensions))


def make_analysis(rng, concepts=None, model=MODEL):
    """Return a random analysis. Vectors mix eight centres per concept; an object concept may repeat."""

    def sample_vector(row):
        return l2_normalise(
            rng.dirichlet([0.4] * 8) @ _CLUSTER_CENTRES[row] + 0.25 * rng.normal(size=MODEL.dimensions)
        )

    if concepts is None:
        concepts = [
            c
            for c, probability in zip(CONCEPTS, CONCEPT_PROBABILITIES, strict=True)
            if rng.random() < probability
        ]
        concepts += [c for c in concepts if c != "sky" for _ in range(3) if rng.random() < 0.15]
        concepts += [OBJECT] * (rng.random() < 0.2)
    regions = [
        Region(
            c, 1 - 0.5 * rng.random() ** 4, 0.2, (0, 0, n + 1, 3), sample_vector((*CONCEPTS, OBJECT).index(c))
        )
        for n, c in enumerate(concepts)
    ]
    regions.sort(key=lambda region: -region.confidence)
    image_vector, class_count = sample_vector(-1), 1 + len(CONCEPTS)
    signatures = {
        "bosp": l2_normalise(abs(image_vector[-class_count:])),
        "bosl": l2_normalise(abs(image_vector[:class_count])),
        "bosw": l2_normalise(image_vector**3),
    }
    return Analysis(
        model.id, 8, 6, tuple(regions), np.zeros((3, 4), np.uint8), image_vector, signatures=signatures
    )


def make_prepared_image(image_id, analysis, metadata=None, **upsert):
    upsert = ImageUpsert(image_id, upsert.pop("sha256", image_id), metadata, **upsert)
    return PreparedImage(upsert, (WorkingCopy(b"working copy of " + image_id.encode(), 8, 6), analysis))


def insert_analyses(repositories, analyses, metadata=lambda image_id: None, collection="default"):
    images = [
        make_prepared_image(image_id, analysis, metadata(image_id)) for image_id, analysis in analyses.items()
    ]
    repositories.images.upsert_images(repositories.collections.get(collection), images)
