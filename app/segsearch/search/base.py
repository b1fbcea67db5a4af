"""The `Search` protocol and its request and result types, for in-process and remote use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from segsearch.core.metadata import Condition
from segsearch.core.region_vectors import QuantisedVector
from segsearch.core.types import Region
from segsearch.core.vectors import Combination
from segsearch.db.repositories.collections import Collection
from segsearch.index.base import Hit, Step
from segsearch.index.distance import INSTANCE_WEIGHTS, RankingWeights
from segsearch.tree.types import ConceptSet


@dataclass(frozen=True)
class ConceptProposal:
    concepts: tuple[str, ...]
    """The concepts of the query's regions that qualify as candidates."""
    nodes: tuple[Combination, ...]
    """The nodes selected by the classifiers and retained by Eq. 15."""
    suggestions: tuple[tuple[str, float], ...]


@dataclass(frozen=True, eq=False)
class RankRequest:
    concepts: Combination
    """If empty, whole images are ranked."""
    query_vectors: dict[str, QuantisedVector]
    """The query's vector for each concept and for `WHOLE_IMAGE_KEY`. Empty if there is no query image."""
    limit: int
    max_key: int
    """Images with a greater key are excluded."""
    skipped_keys: tuple[int, ...] = ()
    exclude: tuple[str, ...] = ()
    conditions: tuple[Condition, ...] = ()
    min_matched_concepts: int = 0
    """The minimum number of `concepts` that an image must contain."""
    compare_whole_images: bool = False
    """Rank by whole-image distance. `concepts` then only determines the tiers."""
    min_score: float = 0.0
    weights: RankingWeights = INSTANCE_WEIGHTS
    signature: str | None = None
    """The signature to compare instead of whole-image vectors. The query's is under `WHOLE_IMAGE_KEY`."""
    rerank: bool = False
    """Rerank whole images by diffusion over the query's nearest neighbours."""
    rerank_signature: QuantisedVector | None = None
    """The query's `RERANK_SIGNATURE`. If set, diffusion appends that signature to each image's vector."""
    concept_weights: dict[str, float] | None = None
    """If set, images are ranked by the subject's vector, which is under `OBJECT`, and these weights are the
    penalties for lacking each concept. `concepts` then defines no tiers."""
    phrase_vectors: tuple[QuantisedVector, ...] = ()
    """Text vectors that must each match a region."""
    description_vector: QuantisedVector | None = None
    """A text vector that must match the whole image."""

    @property
    def text_vectors(self) -> tuple[QuantisedVector, ...]:
        return self.phrase_vectors + (() if self.description_vector is None else (self.description_vector,))


@dataclass(frozen=True)
class Ranking:
    hits: tuple[Hit, ...]
    path: tuple[Step, ...]


@dataclass(frozen=True)
class NodeSummary:
    concepts: Combination
    images: int
    ecf: float
    sub_nodes: int


@dataclass(frozen=True)
class TreeSummary:
    sets: tuple[ConceptSet, ...]
    nodes: tuple[NodeSummary, ...]


class Search(Protocol):
    """Search operations. Each result reflects all adds and deletes up to `collection.version`."""

    def propose_concepts(self, collection: Collection, regions: Sequence[Region]) -> ConceptProposal: ...

    def rank_images(self, collection: Collection, request: RankRequest) -> Ranking: ...

    def summarise_tree(self, collection: Collection) -> TreeSummary: ...

    def rebuild_tree(self, collection: Collection) -> TreeSummary:
        """Rebuild the tree now, and return once it is active."""

    def check_ready(self) -> None:
        """Raise `Unavailable` unless searches can be served without delay."""
