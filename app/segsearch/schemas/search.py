"""Request and response models of /query, /search and /tags."""

from datetime import datetime
from typing import Annotated, Any

from pydantic import ConfigDict, Field, PositiveInt

from segsearch.core.search_methods import Method
from segsearch.schemas.base import (
    IMAGE_EXAMPLE,
    Box,
    Metadata,
    RequestModel,
    ResponseModel,
    UnitInterval,
    make_example_config,
)

MAX_CONCEPTS = 32
MAX_PHRASES = 8
MAX_TEXT_LENGTH = 2000
"""Characters. This only bounds the tokeniser's work: the model's limit is in tokens."""
MAX_RELEVANCE_LABELS = 250

# A list that is not strict also accepts a tuple from Python. Its items stay strict.
ConceptNames = Annotated[list[str], Field(max_length=MAX_CONCEPTS, strict=False)]
RegionIndexes = Annotated[list[int], Field(max_length=MAX_CONCEPTS, strict=False)]
Text = Annotated[str, Field(pattern=r"\S", max_length=MAX_TEXT_LENGTH)]
Phrases = Annotated[list[Text], Field(max_length=MAX_PHRASES, strict=False)]
ImageIds = Annotated[list[str], Field(max_length=MAX_RELEVANCE_LABELS)]


class Candidate(ResponseModel):
    region: int
    """The candidate's index. Pass it in `regions` to select among candidates with the same concept."""
    concept: str
    """`object` denotes an unnamed region, or the specific object at the query's `box` or `point`."""
    confidence: UnitInterval
    area: UnitInterval
    """The fraction of the image that the region covers."""
    box: Box
    mask: str
    """A data URL of a low-resolution PNG of the whole image: white in the region, otherwise transparent."""


class Suggestion(ResponseModel):
    concept: str
    score: UnitInterval
    """How often the concept co-occurs with the candidates in stored images."""


class Query(ResponseModel):
    model_config = make_example_config(
        session_id="3q2Jw0Zk1vYbN8xTqLr5uHcA",
        expires_at="2027-01-05T12:30:00Z",
        width=500,
        height=375,
        candidates=[
            {
                "region": 0,
                "concept": "horse",
                "confidence": 0.99,
                "area": 0.21,
                "box": [40, 90, 410, 360],
                "mask": "data:image/png;base64,iVBORw0KGgo…",
            }
        ],
        suggestions=[{"concept": "person", "score": 0.31}],
        nodes=[["horse"]],
    )

    session_id: str
    expires_at: datetime
    width: int
    height: int
    candidates: list[Candidate]
    suggestions: list[Suggestion]
    nodes: list[list[str]]
    """The tree nodes to which the classifiers assign the regions."""


class SearchOptions(RequestModel):
    """The options of one search. The HTTP API, the Python client and the CLI all derive from this model."""

    model_config = ConfigDict(frozen=True)

    text: Text | None = Field(None, examples=["a rider jumping a fence"])
    """A description of the whole image, of at most 64 tokens, in any language that the model knows. With a
    query image, it modifies that query."""
    phrases: Phrases | None = Field(None, examples=[["brown horse", "red jacket"]])
    """Descriptions that must each match a region. Each has an entry in `matches`, in this order."""
    concepts: ConceptNames | None = Field(None, examples=[["horse", "person"]])
    """The concepts that results must contain: images with all of them rank first. If `concepts` and `regions`
    are empty, the query image's subject is searched for, and its concepts only influence the score."""
    regions: RegionIndexes | None = Field(None, examples=[[0]])
    """Candidates by their `region` index, at most one per concept. A concept listed only in `concepts`
    uses its first candidate."""
    exclude: ConceptNames | None = None
    """Omit images that contain any of these concepts."""
    filter: dict[str, Any] | None = Field(None, examples=[{"shop": ["north", "east"], "price": {"lte": 50}}])
    """A condition per metadata field: a value, a list of values, or bounds (`gt`, `gte`, `lt`, `lte`)."""
    strict: bool = False
    """Return only images that contain all of the concepts."""
    min_score: UnitInterval | None = None
    """Omit results with a lower score."""
    limit: PositiveInt | None = None
    """The maximum number of results in the page. Defaults to 20, or to SEGSEARCH_MAX_PAGE if lower."""
    cursor: str | None = None
    """The previous page's `next_cursor`. Send it with the same search options."""
    method: Method = "regions"
    """`regions` compares regions, `whole` compares whole images, and the other methods compare semantic
    signatures."""
    semantic_filter: bool = False
    """If `concepts` is empty, rank images that contain the query's dominant concepts first."""
    rerank: bool = True
    """Rerank whole images using the query's nearest neighbours. If false, rank by distance only."""


class Confirmation(SearchOptions):
    """The options of a search for a session's query image."""

    model_config = make_example_config(concepts=["horse", "person"], exclude=["car"], limit=20)


class Feedback(RequestModel):
    model_config = make_example_config(relevant=["farm/17.jpg"], irrelevant=["farm/3.jpg"])

    relevant: ImageIds = Field(default_factory=list, examples=[["farm/17.jpg"]])
    """The ids of relevant results."""
    irrelevant: ImageIds = Field(default_factory=list, examples=[["farm/3.jpg"]])
    """The ids of irrelevant results. They are removed from the results."""


class Match(ResponseModel):
    concept: str
    """A concept's name, or a phrase. The phrases come first."""
    score: UnitInterval
    box: Box


class Result(ResponseModel):
    image_id: str
    score: UnitInterval
    """Similarity, or for `text` and `phrases` without an image, the probability of a match. Results are in
    descending order, except that those with fewer `missing` concepts come first for requested concepts."""
    missing: list[str]
    matches: list[Match]
    width: int
    height: int
    metadata: Metadata
    thumbnail_url: str


class Step(ResponseModel):
    node: list[str]
    """The concepts that these images contain. Empty if whole images were compared."""
    images: int
    sub_nodes: list[int]
    """The sub-nodes probed, nearest first. Empty if the images were scanned exhaustively."""


class Results(ResponseModel):
    model_config = make_example_config(
        results=[
            {
                **IMAGE_EXAMPLE,
                "score": 0.82,
                "missing": ["person"],
                "matches": [{"concept": "horse", "score": 0.82, "box": [12, 40, 300, 280]}],
            }
        ],
        concepts=["horse", "person"],
        path=[{"node": ["horse"], "images": 212, "sub_nodes": [2, 0]}],
        next_cursor=None,
    )

    results: list[Result]
    concepts: list[str]
    path: list[Step]
    """The tree nodes that were searched for this page."""
    next_cursor: str | None
    session_id: str | None = None
    """Set on the first page of a search by `text` or `phrases` without an image, for relevance feedback."""


class TagOptions(RequestModel):
    field: str = "tags"
    """The metadata field that contains the tags of stored images, as a string or a list of strings."""
    neighbours: Annotated[int, Field(ge=1, le=100)] = 10
    """The number of nearest tagged images that vote."""
    min_score: UnitInterval = 0.4
    """Omit tags with a lower fraction of the votes."""


class Tag(ResponseModel):
    tag: str
    score: UnitInterval
    """The tag's fraction of the neighbours' votes."""
    image_ids: list[str]
    """The neighbours that have this tag."""


class Tags(ResponseModel):
    model_config = make_example_config(tags=[{"tag": "stable", "score": 0.64, "image_ids": ["farm/17.jpg"]}])

    tags: list[Tag]
