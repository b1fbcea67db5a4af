"""Small synthetic collections with a known structure."""

import numpy as np

from segsearch.core.vectors import ConceptVectors, l2_normalise

DIMENSIONS = 32


def get_concept_axis(concept):
    """Return the basis vector of a one-letter `concept`: the first for `a`, the second for `b`, and so on."""
    return np.eye(DIMENSIONS, dtype=np.float32)[ord(concept) - ord("a")]


def make_collection(images, noise=0.08, seed=0):
    """Return `VectorsByConcept` for `images` given as strings of one-letter concepts: ["ab", "a", ""]."""
    rng = np.random.default_rng(seed)
    vectors_by_concept = {}
    for concept in sorted(set("".join(images))):
        keys = np.array([key for key, concepts in enumerate(images) if concept in concepts], np.int64)
        vectors_by_concept[concept] = make_concept_vectors(
            get_concept_axis(concept) + noise * rng.normal(size=(len(keys), DIMENSIONS)), keys
        )
    return vectors_by_concept


def make_concept_vectors(vectors, keys=None):
    keys = np.arange(len(vectors)) if keys is None else keys
    return ConceptVectors(keys, np.round(127 * l2_normalise(vectors)).astype(np.int8))


def make_random_images(rng, concept_count, image_count, density=0.3):
    names = np.array([chr(ord("a") + i) for i in range(concept_count)])
    probabilities = 2 * density * rng.random(concept_count)
    return ["".join(names[rng.random(concept_count) < probabilities]) for _ in range(image_count)]


def make_clusters(sizes, noise=0.03, seed=0):
    """Return unit vectors in clusters of the given `sizes`, each centred on its own axis."""
    centres = np.repeat(np.eye(DIMENSIONS)[: len(sizes)], sizes, axis=0)
    return l2_normalise(centres + noise * np.random.default_rng(seed).normal(size=centres.shape))


def make_combination_table(**values):
    """Return `values` keyed by tuples: `a=2, ab=1` gives `{("a",): 2, ("a", "b"): 1}`."""
    return {tuple(name): value for name, value in values.items()}
