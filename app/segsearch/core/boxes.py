"""Parsing, validation and clipping of the `box` and `point` request fields."""

import math
from collections.abc import Sequence

from pydantic import FiniteFloat, TypeAdapter, ValidationError

from segsearch.core.types import Box
from segsearch.errors import InvalidRequest

_COORDINATES_ADAPTER = TypeAdapter(list[FiniteFloat])


def validate_box(coordinates: Sequence[float]) -> Box:
    x0, y0, x1, y1 = coordinates
    if x0 >= x1 or y0 >= y1:
        raise InvalidRequest(
            f"box is {x0:g},{y0:g},{x1:g},{y1:g}, but x0,y0,x1,y1 needs x0 < x1 and y0 < y1."
        )
    if max(map(abs, coordinates)) <= 1 and any(value % 1 for value in coordinates):
        raise InvalidRequest("box must be in pixels of the upright, full-size image, not in fractions.")
    return math.floor(x0), math.floor(y0), math.ceil(x1), math.ceil(y1)


def clip_box(box: Box, width: int, height: int) -> Box:
    """Clip `box` to an image of `width` x `height`. Raise `InvalidRequest` if the result is empty."""
    x0, y0, x1, y1 = max(box[0], 0), max(box[1], 0), min(box[2], width), min(box[3], height)
    if x0 >= x1 or y0 >= y1:
        raise InvalidRequest(f"box or point is outside the upright image of {width} x {height} pixels.")
    return x0, y0, x1, y1


def parse_box_or_point(box: str | None, point: str | None) -> Box | None:
    """Parse `box` (`x0,y0,x1,y1`) or `point` (`x,y`). A point becomes a one-pixel box."""
    if box and point:
        raise InvalidRequest("box and point are mutually exclusive.")
    if point:
        x, y = map(math.floor, _parse_coordinates("point", point, "x,y"))
        return x, y, x + 1, y + 1
    return validate_box(_parse_coordinates("box", box, "x0,y0,x1,y1")) if box else None


def _parse_coordinates(field_name: str, text: str, expected_format: str) -> list[float]:
    try:
        if len(values := text.strip("[]() ").split(",")) == len(expected_format.split(",")):
            return _COORDINATES_ADAPTER.validate_python(values)
    except ValidationError:
        pass
    raise InvalidRequest(
        f"{field_name} must be {expected_format}, in pixels of the upright, full-size image."
    )
