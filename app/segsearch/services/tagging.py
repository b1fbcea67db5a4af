"""Tag suggestion by weighted k-nearest-neighbour voting among tagged images."""

from collections import defaultdict
from collections.abc import Sequence

from segsearch.core.metadata import get_field_strings
from segsearch.core.search_methods import Method
from segsearch.schemas import SearchOptions, Tag, TagOptions
from segsearch.services.pagination import Result
from segsearch.services.search import QueryImage, SearchService

TAGGING_METHODS: tuple[Method, ...] = "whole", "bosl"
"""BoSL is more accurate for the model's concepts, and the whole-image vector covers all others."""
MIN_NEIGHBOUR_SCORE = 0.57
"""An image with a lower score is unrelated to the query."""
DISTANCE_EXPONENT = 4
"""A vote's weight is 1 / distance to this power, so a few close neighbours outweigh many distant ones."""


def suggest_tags(
    search_service: SearchService, collection_name: str, query_image: QueryImage, options: TagOptions
) -> list[Tag]:
    has_tags, limit = {options.field: {"gte": ""}}, options.neighbours
    searches = [
        SearchOptions(filter=has_tags, min_score=MIN_NEIGHBOUR_SCORE, limit=limit, method=name, rerank=False)
        for name in TAGGING_METHODS
    ]
    pages = search_service.search_whole_images(collection_name, query_image, searches)
    neighbour_lists = [page.results for page in pages]
    # Any two signatures are somewhat similar, so only whole-image search can show that no neighbour is close.
    return score_tags(neighbour_lists, options) if all(neighbour_lists) else []


def score_tags(neighbour_lists: Sequence[Sequence[Result]], options: TagOptions) -> list[Tag]:
    """Return tags by descending score. Each list in `neighbour_lists` has equal total weight."""
    votes: dict[str, float] = defaultdict(float)
    image_ids_by_tag: dict[str, dict[str, None]] = {}
    for neighbours in neighbour_lists:
        weights = [(1 / neighbour.score - 1 + 1e-3) ** -DISTANCE_EXPONENT for neighbour in neighbours]
        for neighbour, weight in zip(neighbours, weights, strict=True):
            for tag in get_field_strings(neighbour.record.metadata, options.field):
                votes[tag] += weight / sum(weights) / len(neighbour_lists)
                image_ids_by_tag.setdefault(tag, {})[neighbour.record.image_id] = None
    tags = [
        Tag(tag=tag, score=round(votes[tag], 5), image_ids=list(ids)) for tag, ids in image_ids_by_tag.items()
    ]
    return sorted((tag for tag in tags if tag.score >= options.min_score), key=lambda t: (-t.score, t.tag))
