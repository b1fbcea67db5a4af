"""Base classes and field types of the request and response models."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from segsearch.errors import InvalidRequest, SegsearchError

UnitInterval = Annotated[float, Field(ge=0, le=1)]
Metadata = Annotated[dict[str, Any], Field(examples=[{"shop": "north", "price": 40}])]
BOX_FIELD = Field(
    min_length=4, max_length=4, description="x0, y0, x1, y1 in pixels of the upright, full-size image."
)
Box = Annotated[list[int], BOX_FIELD]


IMAGE_EXAMPLE = {
    "image_id": "farm/17.jpg",
    "width": 640,
    "height": 480,
    "metadata": {"shop": "north", "price": 40},
    "thumbnail_url": "/thumbnails/ZmFybS8xNy5qcGc?id_encoding=base64url&version=9f86d081884c7d65",
}


def make_example_config(**fields: Any) -> ConfigDict:
    """Return a `model_config` that makes `fields` the model's example in the OpenAPI document."""
    return ConfigDict(json_schema_extra={"examples": [fields]})


class RequestModel(BaseModel):
    """Strict request body: unknown fields and wrong types, such as `false` for a number, are errors."""

    model_config = ConfigDict(extra="forbid", strict=True, use_attribute_docstrings=True)


def validate_request[Model: RequestModel](model: type[Model], fields: Mapping[str, Any]) -> Model:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        causes = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}." for e in error.errors()[:5])
        raise InvalidRequest(" ".join(causes)) from None


class ResponseModel(BaseModel):
    model_config = ConfigDict(from_attributes=True, use_attribute_docstrings=True)


class Problem(ResponseModel):
    """An RFC 9457 problem document."""

    type: str = "about:blank"
    title: str
    status: int
    code: str
    """A stable, machine-readable error code."""
    detail: str
    """The cause of the error and how to fix it."""

    @classmethod
    def from_error(cls, error: SegsearchError) -> Self:
        return cls.from_status(error.status, error.code, str(error))

    @classmethod
    def from_status(cls, status: int, code: str, detail: str) -> Self:
        # `detail` may quote input that was rejected as invalid Unicode.
        detail = detail.encode(errors="backslashreplace").decode()
        return cls(title=HTTPStatus(status).phrase, status=status, code=code, detail=detail)


class Health(ResponseModel):
    model_config = make_example_config(status="ok")

    status: str = "ok"
