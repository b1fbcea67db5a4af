"""Request and response models of a collection and its concepts, tree and signature settings."""

from typing import Annotated

from pydantic import Field, FiniteFloat

from segsearch.core import search_methods
from segsearch.schemas.base import BOX_FIELD, RequestModel, ResponseModel, make_example_config

DEFAULT_RATE_LIMIT = 12_000
"""Requests per minute of a new API key."""
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$"


class Example(RequestModel):
    image_id: str = Field(examples=["shop/17.jpg"])
    box: Annotated[list[FiniteFloat], BOX_FIELD] | None = Field(None, examples=[[40, 90, 410, 360]])
    """The example's bounding box. Defaults to the image's main subject."""


class Lesson(RequestModel):
    model_config = make_example_config(
        name="saddle", examples=[{"image_id": "farm/17.jpg", "box": [120, 90, 210, 160]}]
    )

    name: str = Field(examples=["guitar"])
    examples: list[Example] = Field(default_factory=list)
    """Positive examples. About five are recommended."""
    counter_examples: list[Example] = Field(default_factory=list)
    """Negative examples: known or likely false positives."""


class Concept(ResponseModel):
    model_config = make_example_config(concept="saddle", images=31, taught=True)

    concept: str
    images: int
    taught: bool


class Concepts(ResponseModel):
    model_config = make_example_config(items=[{"concept": "horse", "images": 212, "taught": False}])

    items: list[Concept]


class ConceptSet(ResponseModel):
    concepts: list[str]
    subsets: list[list[str]]


class Node(ResponseModel):
    concepts: list[str]
    images: int
    ecf: float
    """The effective co-occurrence frequency (ECF)."""
    sub_nodes: int


class Tree(ResponseModel):
    model_config = make_example_config(
        sets=[{"concepts": ["horse", "person"], "subsets": [["horse", "person"]]}],
        nodes=[{"concepts": ["horse", "person"], "images": 96, "ecf": 0.45, "sub_nodes": 1}],
    )

    sets: list[ConceptSet]
    nodes: list[Node]


class Features(RequestModel):
    model_config = make_example_config(detector="sift", descriptor="patches")

    detector: search_methods.Detector = search_methods.Features.detector
    """The keypoint detector for BoSL and for classical descriptors."""
    descriptor: search_methods.Descriptor = search_methods.Features.descriptor
    """The descriptor that BoSW averages for each class."""


class Signatures(ResponseModel):
    model_config = make_example_config(detector="sift", descriptor="patches", pending=310, serves=False)

    detector: search_methods.Detector
    descriptor: search_methods.Descriptor
    pending: int
    """The number of stored images whose signatures are not computed yet."""
    serves: bool
    """Whether these settings are active. Until then, searches use the default signatures."""


class NewCollection(RequestModel):
    model_config = make_example_config(name="shop")

    name: str = Field(pattern=NAME_PATTERN, examples=["shop"])


class Collection(ResponseModel):
    model_config = make_example_config(name="shop", model="dinov2-small", images=1200)

    name: str
    model: str
    images: int


class Collections(ResponseModel):
    model_config = make_example_config(items=[{"name": "shop", "model": "dinov2-small", "images": 1200}])

    items: list[Collection]
