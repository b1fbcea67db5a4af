"""Turns `SearchOptions`, `QueryVectors` and relevance feedback into a `RankRequest`, without any I/O."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from segsearch.core.concepts import resolve_concept
from segsearch.core.metadata import parse_filter
from segsearch.core.region_vectors import WHOLE_IMAGE_KEY, QuantisedVector, RegionVectors
from segsearch.core.search_methods import RERANK_SIGNATURE
from segsearch.core.types import OBJECT
from segsearch.core.vectors import l2_normalise, quantise_vector
from segsearch.errors import InvalidRequest
from segsearch.index.distance import CATEGORY_WEIGHTS, INSTANCE_WEIGHTS, find_nearest_regions
from segsearch.schemas import SearchOptions
from segsearch.search.base import RankRequest
from segsearch.services.pagination import Cursor, is_tiered

ROCCHIO_BETA, ROCCHIO_GAMMA = 3.0, 1.5
"""The weights of the mean relevant and irrelevant vectors, where the query's own weight is 1."""
GAMMA_PER_LABEL, MAX_GAMMA_ALONE = 0.07, 0.35
"""The irrelevant weight per label, and its limit, if no relevant vector balances it. Top results resemble the
query, so a weight near 1 would cancel the query. Chosen on PASCAL VOC2007 trainval."""
TEXT_WEIGHT = 4.0
"""The weight of `text` where an image vector's is 1. Text cosines are about a quarter of image cosines."""
TEXT_FEEDBACK_STEP = 0.04
"""The factor on the Rocchio weights for a text vector, which image vectors would otherwise dominate."""
PERSON = "person"
SECONDARY_CONCEPT_FACTOR = 0.3
"""The factor on the weight of a concept that was not selected, and of `person` alone, which may be a hand."""


@dataclass(frozen=True, eq=False)
class QueryVectors:
    """Everything that a search needs from its query image and text. The defaults mean that it has neither."""

    image: QuantisedVector | None = None
    subject: QuantisedVector | None = None
    """The saliency-weighted mean of the regions. None if the query had a box or a point."""
    candidates: tuple[tuple[str, QuantisedVector], ...] = ()
    """The concept and vector of each candidate region."""
    main_regions: dict[str, QuantisedVector] = field(default_factory=dict)
    """The vector of each concept's main region, including those that were not offered as candidates."""
    signatures: dict[str, QuantisedVector] = field(default_factory=dict)
    """By stored name. Those of a stored image are loaded when a search needs them."""
    default_concepts: tuple[str, ...] = ()
    """The concepts to select if there are no confirmation statistics."""
    concept_weights: dict[str, float] = field(default_factory=dict)
    """How reliably each named object identifies the subject, from 0 to 1."""
    dominant_concepts: tuple[str, ...] = ()
    """The concepts that `semantic_filter` ranks first."""
    has_focus: bool = False
    """Whether the query had a box or a point."""
    key: int | None = None
    """The key of the query image, if it is stored."""
    texts: dict[str, QuantisedVector] = field(default_factory=dict)
    """The vector of `text` and of each phrase. Sessions do not store these."""


@dataclass(frozen=True, eq=False)
class RelevanceFeedback:
    labels: Mapping[int, bool] = field(default_factory=dict)
    """Whether each labelled image is relevant, by key."""
    regions: Mapping[str, RegionVectors] = field(default_factory=dict)
    """The labelled images' regions, by concept."""

    def apply_rocchio(self, query_vector: QuantisedVector, concept: str, step: float = 1) -> QuantisedVector:
        """Move `query_vector` towards the `concept` regions of relevant images and away from the others'."""
        if (regions := self.regions.get(concept)) is None:
            return query_vector
        nearest_labels = find_nearest_regions(regions, regions.keys, query_vector)["label"]
        is_nearest = regions.labels == np.repeat(nearest_labels, np.diff(regions.offsets))
        vectors = l2_normalise(regions.get_vectors(is_nearest))
        is_relevant = np.array([self.labels[key] for key in regions.keys.tolist()])
        gamma = ROCCHIO_GAMMA if is_relevant.any() else min(GAMMA_PER_LABEL * len(vectors), MAX_GAMMA_ALONE)
        adjusted_vector = l2_normalise(query_vector)
        for mask, weight in (is_relevant, ROCCHIO_BETA), (~is_relevant, -gamma):
            if mask.any():
                adjusted_vector += step * weight * vectors[mask].mean(axis=0)
        return quantise_vector(adjusted_vector)


def normalise_options(options: SearchOptions, vocabulary: Sequence[str]) -> SearchOptions:
    """Validate `options`, and return them with canonical concept names and no fields of a subclass."""
    concepts = [resolve_concept(name, vocabulary) for name in options.concepts or ()]
    exclude = sorted({resolve_concept(name, vocabulary) for name in options.exclude or ()})
    if repeated := _find_repeated(concepts):
        raise InvalidRequest(
            f"concepts lists {repeated!r} more than once. A search cannot require a number of regions."
        )
    if repeated := _find_repeated([" ".join(phrase.casefold().split()) for phrase in options.phrases or ()]):
        raise InvalidRequest(f"phrases lists {repeated!r} more than once.")
    if OBJECT in exclude:
        raise InvalidRequest(f"exclude cannot contain {OBJECT!r}, which matches every region.")
    parse_filter(options.filter or {})
    fields = {name: getattr(options, name) for name in SearchOptions.model_fields}
    return SearchOptions.model_validate(fields | {"concepts": concepts, "exclude": exclude})


def list_requested_concepts(options: SearchOptions, vectors: QueryVectors) -> list[str]:
    """Return `options.concepts` and the concepts of `options.regions`, which must suit `vectors`."""
    has_text = options.text or options.phrases
    if vectors.image is None and options.method != "regions" and not (options.method == "whole" and has_text):
        raise InvalidRequest(f"method={options.method} requires a query image: file or image_id.")
    if vectors.image is None and not (options.concepts or has_text):
        raise InvalidRequest("A search requires file, image_id, text, phrases or concepts.")
    if options.method != "regions" and vectors.has_focus:
        raise InvalidRequest(f"method={options.method} compares whole images and accepts no box or point.")
    regions = dict.fromkeys(options.regions or ())
    if invalid_indexes := [index for index in regions if not 0 <= index < len(vectors.candidates)]:
        raise InvalidRequest(
            f"regions contains {invalid_indexes[0]}, but the query has {len(vectors.candidates)} candidates."
        )
    region_concepts = [vectors.candidates[index][0] for index in regions]
    if repeated := _find_repeated(region_concepts):
        raise InvalidRequest(f"regions has two candidates of {repeated!r}. The limit is one per concept.")
    concepts = list(dict.fromkeys([*(options.concepts or ()), *region_concepts]))
    if conflicts := sorted(set(concepts).intersection(options.exclude or ())):
        raise InvalidRequest(f"{conflicts[0]!r} is both requested and listed in exclude.")
    return concepts


def get_search_identity(options: SearchOptions) -> str:
    """Return a value that is equal for all pages of one search, in any order of concepts and regions."""
    fields = options.model_dump(exclude={"limit", "cursor", "min_score"})
    fields |= {name: sorted(fields[name] or ()) for name in ("concepts", "regions")}
    return json.dumps({name: value for name, value in fields.items() if value}, sort_keys=True)


def build_rank_request(
    options: SearchOptions,
    vectors: QueryVectors,
    feedback: RelevanceFeedback,
    cursor: Cursor,
    limit: int,
    signature_name: str | None = None,
) -> RankRequest:
    """Return the request for `limit` images after `cursor`.

    `signature_name` is the stored name of `options.method`, if that method compares signatures.
    """
    has_requested_concepts = bool(options.concepts or options.regions)
    compare_whole_images = options.method != "regions"
    query_vectors, concept_weights = {}, None
    if vectors.image is not None:
        region_vectors = vectors.main_regions | dict(vectors.candidates[n] for n in options.regions or ())
        query_vectors = {concept: region_vectors.get(concept, vectors.image) for concept in cursor.concepts}
        image_vector = vectors.signatures[signature_name] if signature_name else vectors.image
        query_vectors[WHOLE_IMAGE_KEY] = image_vector
    if vectors.subject is not None and not (is_tiered(options) or compare_whole_images):
        query_vectors[OBJECT] = vectors.subject
        primary_concepts = () if cursor.concepts == (PERSON,) else cursor.concepts
        concept_weights = {
            concept: weight if concept in primary_concepts else weight * SECONDARY_CONCEPT_FACTOR
            for concept, weight in vectors.concept_weights.items()
        }
    query_vectors = {c: feedback.apply_rocchio(vector, c) for c, vector in query_vectors.items()}

    def get_text_vector(text: str, concept: str) -> QuantisedVector:
        vector = vectors.texts[text]
        return vector if signature_name else feedback.apply_rocchio(vector, concept, TEXT_FEEDBACK_STEP)

    description_vector = None
    if options.text and query_vectors and not signature_name:
        offset = TEXT_WEIGHT * l2_normalise(vectors.texts[options.text])
        query_vectors = {c: quantise_vector(l2_normalise(v) + offset) for c, v in query_vectors.items()}
    elif options.text:
        description_vector = get_text_vector(options.text, WHOLE_IMAGE_KEY)

    is_category_search = any(feedback.labels.values()) or not has_requested_concepts
    irrelevant_keys = (key for key, is_relevant in feedback.labels.items() if not is_relevant)
    return RankRequest(
        concepts=tuple(sorted(cursor.concepts)),
        query_vectors=query_vectors,
        limit=limit,
        max_key=cursor.max_key,
        skipped_keys=(*cursor.returned_keys, *irrelevant_keys, *filter(None, [vectors.key])),
        exclude=tuple(options.exclude or ()),
        conditions=parse_filter(options.filter or {}),
        min_matched_concepts=len(cursor.concepts) if options.strict else int(has_requested_concepts),
        compare_whole_images=compare_whole_images,
        min_score=options.min_score or 0.0,
        weights=CATEGORY_WEIGHTS if is_category_search and vectors.subject is not None else INSTANCE_WEIGHTS,
        signature=signature_name,
        rerank=compare_whole_images and options.rerank and bool(query_vectors),
        rerank_signature=vectors.signatures.get(RERANK_SIGNATURE) if options.method == "whole" else None,
        concept_weights=concept_weights,
        phrase_vectors=tuple(get_text_vector(phrase, OBJECT) for phrase in options.phrases or ()),
        description_vector=description_vector,
    )


def _find_repeated(names: Sequence[str]) -> str | None:
    return next((name for name in names if names.count(name) > 1), None)
