"""Build and tune a stored collection's tree, within size budgets that both index backends share."""

from dataclasses import replace

from segsearch.core.region_vectors import UNIVERSAL_CONCEPTS, WHOLE_IMAGE_KEY
from segsearch.core.vectors import Combination, VectorsByConcept
from segsearch.db.repositories import Repositories
from segsearch.db.repositories.collections import Collection
from segsearch.index.base import EXACT_SCAN_THRESHOLD
from segsearch.tree.build import build_concept_tree
from segsearch.tree.cooccurrence import count_combinations
from segsearch.tree.tuning import TuningResult, tune_parameters
from segsearch.tree.types import Tree

EXTRA_NODE_BUDGET_RATIO = 1.7
"""Total size of the nodes added beyond the paper's, as a multiple of the collection's main regions."""
MAX_EXTRA_NODE_LEVEL = 3
"""Maximum concepts per extra node. Longer combinations use the most memory and are rarely queried."""
MAX_LEAF_COUNT = 4096
"""`leaf_size` is at least the image count divided by this, because the tree is stored as one value."""


def build_collection_tree(
    repositories: Repositories, collection: Collection, vectors_by_concept: VectorsByConcept
) -> Tree:
    """Build a tree from the main regions of every concept, the `UNIVERSAL_CONCEPTS` included."""
    named_vectors, image_count = _split_universal_concepts(vectors_by_concept)
    parameters = repositories.trees.get_parameters(collection)
    parameters = replace(parameters, leaf_size=max(parameters.leaf_size, image_count // MAX_LEAF_COUNT))
    return build_concept_tree(
        named_vectors, image_count, parameters, _select_extra_combinations(named_vectors)
    )


def tune_tree_parameters(repositories: Repositories, collection: Collection) -> TuningResult:
    """Select and store the `TreeParameters` for the collection's future builds."""
    regions_by_concept = repositories.analyses.get_changes(collection, after_version=0).added
    result = tune_parameters(
        *_split_universal_concepts({c: r.get_main_vectors() for c, r in regions_by_concept.items()})
    )
    repositories.trees.set_parameters(collection, result.parameters)
    return result


def _split_universal_concepts(vectors_by_concept: VectorsByConcept) -> tuple[VectorsByConcept, int]:
    """Return the vectors of the named concepts, and the image count."""
    return (
        {c: vectors for c, vectors in vectors_by_concept.items() if c not in UNIVERSAL_CONCEPTS},
        len(vectors_by_concept[WHOLE_IMAGE_KEY].keys) if vectors_by_concept else 0,
    )


def _select_extra_combinations(vectors_by_concept: VectorsByConcept) -> list[Combination]:
    """Return the combinations that are slowest to scan, within `EXTRA_NODE_BUDGET_RATIO`."""
    counts = count_combinations(vectors_by_concept, MAX_EXTRA_NODE_LEVEL, min_count=EXACT_SCAN_THRESHOLD + 1)
    remaining_budget = EXTRA_NODE_BUDGET_RATIO * sum(
        len(concept_vectors.keys) for concept_vectors in vectors_by_concept.values()
    )
    combinations = []
    for concepts in sorted(counts, key=lambda x: (-counts[x], x)):
        if len(concepts) > 1 and counts[concepts] * len(concepts) <= remaining_budget:
            combinations.append(concepts)
            remaining_budget -= counts[concepts] * len(concepts)
    return combinations
