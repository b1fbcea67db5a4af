"""Form bodies, and the route class that rejects input which FastAPI would ignore."""

import json
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable
from typing import Annotated, Any, get_args, get_origin

from fastapi import Request, Response, UploadFile, params
from fastapi.dependencies.utils import get_flat_params
from fastapi.routing import APIRoute
from pydantic import (
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    WithJsonSchema,
    field_validator,
    model_validator,
)
from starlette.datastructures import FormData

from segsearch.core.boxes import parse_box_or_point
from segsearch.core.types import Box
from segsearch.core.uploads import Upload
from segsearch.errors import InvalidRequest
from segsearch.schemas import SearchOptions
from segsearch.schemas.base import RequestModel
from segsearch.schemas.images import Source
from segsearch.services.search import QueryImage

_JSON_OBJECT_ADAPTER = TypeAdapter(dict[str, Any])


JsonObjectText = Annotated[str, WithJsonSchema({"type": "object", "additionalProperties": True})]
"""A form field for `parse_json_object`. Its schema makes generated clients serialise an object as JSON."""


def parse_json_object(field_name: str, text: str | bytes | None) -> dict[str, Any] | None:
    try:
        return _JSON_OBJECT_ADAPTER.validate_json(text) if text else None
    except ValidationError as error:
        cause = error.errors()[0]["msg"]
        message = f'{field_name} must be a JSON object, such as {{"shop": "north"}}. {cause}.'
        raise InvalidRequest(message) from None


def _reject_repeated_names(kind: str, names: Iterable[str]) -> None:
    if repeated_names := [name for name, count in Counter(names).items() if count > 1]:
        raise InvalidRequest(f"Repeated {kind}: {', '.join(repeated_names)[:200]}. Send each only once.")


class StrictRoute(APIRoute):
    """A route that rejects unknown or repeated input, and accepts a JSON object in place of a form."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle_request = super().get_route_handler()
        # Clients send `collection` with every request.
        parameter_names = {"collection"} | {
            field.alias
            for field in get_flat_params(self.dependant)
            if isinstance(field.field_info, params.Query)
        }
        body = self.body_field.field_info if self.body_field else None
        fields = getattr(body.annotation, "model_fields", {}) if body else {}
        list_fields = {name for name, field in fields.items() if _is_list_type(field.annotation)}

        async def handle_strictly(request: Request) -> Response:
            if unknown_names := sorted(request.query_params.keys() - parameter_names):
                hint = " Send other options in the request body." if body else ""
                raise InvalidRequest(
                    f"Unknown query parameter: {', '.join(unknown_names)[:200]}. "
                    f"This route accepts: {', '.join(sorted(parameter_names))}.{hint}"
                )
            names = (name for name, _ in request.query_params.multi_items())
            _reject_repeated_names("query parameter", names)
            return await handle_request(_FormRequest(request, list_fields))

        return handle_strictly


def _is_list_type(annotation: object) -> bool:
    return get_origin(annotation) in (list, tuple) or any(map(_is_list_type, get_args(annotation)))


class _FormRequest(Request):
    def __init__(self, request: Request, list_fields: set[str]) -> None:
        super().__init__(request.scope, request.receive)
        self._list_fields = list_fields

    async def form(self, **limits: Any) -> FormData:  # type: ignore[override]  # FastAPI only awaits it.
        content_type = self.headers.get("content-type", "").partition(";")[0].strip().lower()
        if content_type == "application/json":
            fields = parse_json_object("The request body", await self.body()) or {}
            return FormData(
                [
                    (name, item if isinstance(item, str) else json.dumps(item))
                    for name, value in fields.items()
                    for item in (value if name in self._list_fields and isinstance(value, list) else [value])
                    if value is not None
                ]
            )
        form = await super().form(**limits)
        try:
            # `curl --data` labels JSON as a URL-encoded form.
            is_json = any(name.startswith("{") for name in form)
            if is_json or ("form" not in content_type and await self.body()):
                raise InvalidRequest(
                    f"Request body does not match Content-Type {content_type[:100]!r}. "
                    "Send multipart/form-data, or application/json if there is no file."
                )
            names = (name for name, _ in form.multi_items() if name not in self._list_fields)
            _reject_repeated_names("form field", names)
        except InvalidRequest:
            await form.close()
            raise
        return form


class FormModel(RequestModel):
    model_config = ConfigDict(strict=False)  # Form fields arrive as strings.

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Drop empty fields, which is how browsers and HTTP clients send an unset value."""
        return {name: value for name, value in fields.items() if value not in ("", [""])}


class NewImage(FormModel):
    file: UploadFile
    id: str | None = None
    """The image id. Defaults to a hash of the file."""
    metadata: JsonObjectText | None = None
    """A JSON object. If omitted, an existing image keeps its metadata."""
    replace: bool = False
    """Overwrite a different image that has the same id."""
    source: Source | None = None
    """Hashes of the file's path components, joined by slashes. A later file with the same `source`
    replaces the image."""
    merge_metadata: bool = False
    """Merge `metadata` into the stored metadata, as PATCH does, instead of replacing it."""

    def to_upload(self) -> Upload:
        file, metadata = self.file.file, parse_json_object("metadata", self.metadata)
        return Upload(file, self.id, metadata, self.replace, self.source, merge_metadata=self.merge_metadata)


class Preview(FormModel):
    file: UploadFile


class NewImages(FormModel):
    files: list[UploadFile]
    ids: list[str] = Field(default_factory=list)
    """One image id per file. Defaults to the file names."""
    metadata: list[JsonObjectText] = Field(default_factory=list)
    """One JSON object per file."""
    replace: bool = False
    """Overwrite different images that have the same ids."""

    def to_uploads(self, max_files: int) -> list[tuple[str, Upload | InvalidRequest]]:
        """Return each file's id with its `Upload`, or with the error from parsing its metadata."""
        file_count = len(self.files)
        if file_count > max_files:
            raise InvalidRequest(f"files has {file_count} items, but SEGSEARCH_MAX_BATCH is {max_files}.")
        ids = self.ids or [file.filename or "" for file in self.files]
        metadata = self.metadata or [""] * file_count
        if not file_count == len(ids) == len(metadata):
            raise InvalidRequest(
                f"ids and metadata must each be omitted or have {file_count} items, one per file."
            )
        return list(zip(ids, map(self._build_upload, self.files, ids, metadata, strict=True), strict=True))

    def _build_upload(self, file: UploadFile, image_id: str, metadata: str) -> Upload | InvalidRequest:
        try:
            return Upload(file.file, image_id, parse_json_object("metadata", metadata), self.replace)
        except InvalidRequest as error:
            return error


class ImageSourceForm(FormModel):
    file: UploadFile | None = None
    image_id: str | None = None
    """The id of a stored image to use instead of `file`. That image is excluded from the results."""

    def get_query_image(self) -> QueryImage | None:
        if self.file and self.image_id:
            raise InvalidRequest("Send either file or image_id, not both.")
        return self.file.file if self.file else self.image_id

    def require_query_image(self) -> QueryImage:
        if (query_image := self.get_query_image()) is None:
            raise InvalidRequest("Either the multipart field file or image_id is required.")
        return query_image


class QueryPhoto(ImageSourceForm):
    box: str | None = Field(None, examples=["40,90,410,360"])
    """The area to search for: x0,y0,x1,y1 in pixels of the upright, full-size image."""
    point: str | None = None
    """The point to search for, as x,y. An alternative to `box`."""

    def parse_box(self) -> Box | None:
        return parse_box_or_point(*(text and text.strip("[]") for text in (self.box, self.point)))


class Search(QueryPhoto, SearchOptions):
    """A query image and search options. The options are the same as those of `confirm`."""

    model_config = FormModel.model_config

    @field_validator("filter", mode="before", json_schema_input_type=JsonObjectText | None)
    @classmethod
    def _parse_filter(cls, text: str | None) -> dict[str, Any] | None:
        return parse_json_object("filter", text)
