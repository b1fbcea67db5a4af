"""Pages of search results, and their cursors.

A cursor lists the keys already returned instead of a rank or a score. Adds, deletes, index rebuilds and
ties therefore cannot repeat or skip a result, and any replica can serve the next page.
"""

import zlib
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

from msgspec import DecodeError, Meta, Struct, field, structs

from segsearch.core import serialisation
from segsearch.core.types import Box
from segsearch.db.repositories.collections import Collection
from segsearch.db.repositories.images import ImageRecord
from segsearch.errors import InvalidRequest
from segsearch.index.base import Hit, Step
from segsearch.schemas import SearchOptions
from segsearch.search.base import Ranking

ImageKey = Annotated[int, Meta(ge=0, le=2**32 - 2)]


@dataclass(frozen=True)
class Match:
    concept: str
    score: float
    box: Box


@dataclass(frozen=True)
class Result:
    record: ImageRecord
    score: float
    matches: list[Match]
    missing: list[str]


@dataclass(frozen=True)
class Page:
    results: list[Result]
    concepts: list[str]
    path: tuple[Step, ...]
    next_cursor: str | None
    session_id: str | None = None


class Cursor(Struct, frozen=True):
    search_checksum: int = field(name="search")
    concepts: Annotated[tuple[str, ...], Meta(max_length=64)]
    """Fixed at the first page, because automatic selection can change between pages."""
    max_key: ImageKey = field(name="horizon")
    """Collection version at the first page. Later images are excluded: they could rank on earlier pages."""
    returned_keys: tuple[ImageKey, ...] = field(default=(), name="given")
    last_tier: int = field(default=0, name="missing")
    last_score: Annotated[float, Meta(ge=0, le=1)] = field(default=1.0, name="score")
    version_token: str = ""
    """The collection's token at `max_key`. A restored database assigns the same keys to other images."""

    def encode(self) -> str:
        return urlsafe_b64encode(serialisation.encode(self)).decode()

    @staticmethod
    def from_search(search: object, concepts: Sequence[str], collection: Collection) -> Cursor:
        checksum = _compute_checksum(search)
        return Cursor(checksum, tuple(concepts), collection.version, version_token=collection.version_token)

    @staticmethod
    def decode(encoded: str, search: object) -> Cursor:
        try:
            cursor = serialisation.decode(urlsafe_b64decode(encoded), Cursor)
        except ValueError, DecodeError:
            raise InvalidRequest("cursor is malformed. Pass the value of next_cursor unchanged.") from None
        if cursor.search_checksum != _compute_checksum(search):
            raise InvalidRequest("cursor belongs to another search. Repeat the options of its first page.")
        return cursor


def is_tiered(options: SearchOptions) -> bool:
    """Return whether results are ordered by their number of missing concepts before their score."""
    return bool(options.concepts or options.regions or options.semantic_filter)


def build_page(
    ranking: Ranking,
    records: Mapping[int, ImageRecord],
    options: SearchOptions,
    cursor: Cursor,
    limit: int,
    max_depth: int,
) -> Page:
    """Return the first `limit` hits as a page, without those whose record was deleted concurrently."""
    hits, results = ranking.hits[:limit], []
    last_tier, last_score = cursor.last_tier, cursor.last_score
    for hit in hits:
        if record := records.get(hit.key):
            missing = [concept for concept in cursor.concepts if concept not in hit.matches]
            tier = len(missing) if is_tiered(options) else 0
            # A deeper search can find an image that an earlier page missed. Cap its score at the last one.
            last_tier, last_score = tier, min(hit.score, last_score) if tier == last_tier else hit.score
            matches = _list_matches(hit, record, options.phrases or (), cursor.concepts)
            results.append(Result(record, last_score, matches, missing))
    returned_keys = (*cursor.returned_keys, *(hit.key for hit in hits))
    cursor = structs.replace(cursor, returned_keys=returned_keys, last_tier=last_tier, last_score=last_score)
    has_next_page = len(ranking.hits) > limit and len(returned_keys) < max_depth
    return Page(results, list(cursor.concepts), ranking.path, cursor.encode() if has_next_page else None)


def _list_matches(
    hit: Hit, record: ImageRecord, phrases: Sequence[str], concepts: Sequence[str]
) -> list[Match]:
    """Return the matches of `phrases`, then of `concepts`. An image without regions matches as a whole."""
    boxes = {0: (0, 0, record.width, record.height), **record.boxes}
    matches = (
        *zip(phrases, hit.phrase_matches, strict=True),
        *((concept, hit.matches[concept]) for concept in concepts if concept in hit.matches),
    )
    return [Match(name, score, boxes[label]) for name, (label, score) in matches if label in boxes]


def _compute_checksum(search: object) -> int:
    return zlib.crc32(serialisation.encode(search))
