"""The client for a running service."""

import json
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from ipaddress import ip_address
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any
from urllib.parse import quote

import httpx
from pydantic import BaseModel, ValidationError
from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_exponential_jitter

from segsearch import errors, schemas
from segsearch.client.base import Client, QueryInput, to_list
from segsearch.core.ids import check_image_id, encode_image_id
from segsearch.core.metadata import Metadata, apply_merge_patch, check_metadata, is_same_metadata
from segsearch.core.uploads import FILE_ERRORS, Upload, compute_sha256, to_file_error
from segsearch.ingest.source_hash import hash_host_name
from segsearch.ingest.sync import SourceImage
from segsearch.schemas.images import DATABASE_HOST_HEADER
from segsearch.settings import Settings

UPLOAD_CONCURRENCY = 8
TIMEOUT = httpx.Timeout(60, connect=5)
"""In seconds. It exceeds the service's own deadlines, so it expires only if the service is stalled."""
LONG_TIMEOUT = httpx.Timeout(3600, connect=5)
"""For calls whose duration grows with the collection."""
FIRST_CONNECTION_RETRY_SECONDS = 1
"""A URL that has never responded is probably wrong, so connecting to it fails quickly."""
RETRYABLE_STATUS_CODES = 408, 429, 502, 503, 504


class _RetryableError(Exception):
    def __init__(self, error: errors.SegsearchError, retry_after: int = 0) -> None:
        self.error, self.retry_after = error, retry_after


class HttpClient(Client):
    """Retries connection failures and overload for up to `Settings.retry_seconds`."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if not str(settings.url).startswith(("http://", "https://")):
            raise errors.InvalidRequest("The service URL must start with http:// or https://.")
        headers = {"Authorization": f"Bearer {settings.api_key.strip()}"} if settings.api_key else {}
        self._http = httpx.Client(base_url=str(settings.url), headers=headers, timeout=TIMEOUT)
        self._has_responded = False
        self._closed = threading.Event()

    def list_images(
        self,
        *,
        limit: int | None = None,
        cursor: str | None = None,
        source: str = "",
        sha256: Sequence[str] = (),
    ) -> schemas.ImagePage:
        query = {
            "limit": limit,
            "cursor": cursor or None,
            "source": source or None,
            "sha256": ",".join(to_list(sha256)) or None,
        }
        return self._call(schemas.ImagePage, "GET", "/images", query)

    def get_image(self, image_id: str) -> schemas.StoredImage:
        return self._call(schemas.StoredImage, "GET", *_locate_image("/images", image_id))

    def update_image(self, image_id: str, metadata: Metadata) -> schemas.StoredImage:
        return self._patch_image(image_id, metadata)

    def delete_image(self, image_id: str, *, source: str | None = None) -> None:
        self._send("DELETE", *_locate_image("/images", image_id, source=source))

    def get_thumbnail(self, image_id: str, *, large: bool = False) -> bytes:
        return self._send("GET", *_locate_image("/thumbnails", image_id, large=large)).content

    def list_concepts(self) -> list[schemas.Concept]:
        return self._call(schemas.Concepts, "GET", "/concepts").items

    def delete_concept(self, name: str) -> None:
        self._send("DELETE", f"/concepts/{quote(name, safe='')}", timeout=LONG_TIMEOUT)

    def get_tree(self) -> schemas.Tree:
        return self._call(schemas.Tree, "GET", "/tree")

    def rebuild_tree(self) -> schemas.Tree:
        return self._call(schemas.Tree, "POST", "/tree/rebuild", timeout=LONG_TIMEOUT)

    def get_signatures(self) -> schemas.Signatures:
        return self._call(schemas.Signatures, "GET", "/signatures")

    def list_collections(self) -> list[schemas.Collection]:
        return self._call(schemas.Collections, "GET", "/collections", {"collection": None}).items

    def create_collection(self, name: str) -> schemas.Collection:
        return self._call(
            schemas.Collection, "POST", "/collections", {"collection": None}, json={"name": name}
        )

    def delete_collection(self, name: str) -> None:
        self._send(
            "DELETE", f"/collections/{quote(name, safe='')}", {"collection": None}, timeout=LONG_TIMEOUT
        )

    def check_ready(self) -> None:
        self._send("GET", "/readyz", {"collection": None}, retry=False)

    def close(self) -> None:
        self._closed.set()
        self._http.close()

    def _is_database_local(self) -> bool:
        """A loopback URL can be a tunnel to another machine, so the service's host name is checked too."""
        host = self._http.base_url.host
        try:
            if host != "localhost" and not ip_address(host).is_loopback:
                return False
        except ValueError:
            return False
        headers = self._send("GET", "/images", {"limit": 1}).headers
        return hash_host_name() in headers.get_list(DATABASE_HOST_HEADER)

    def _iter_source_images(self, source: str, hashes: Sequence[str]) -> Iterator[SourceImage]:
        for image in self.iter_images(source=source, sha256=hashes):
            if image.source:
                yield SourceImage(image.image_id, image.source, image.sha256, image.metadata)

    def _add_uploads(self, uploads: Iterable[Upload]) -> Iterator[schemas.AddedImage | errors.SegsearchError]:
        # Unlike ThreadPoolExecutor, this pool has daemon threads, so Ctrl-C does not wait for a stalled call.
        with ThreadPool(UPLOAD_CONCURRENCY) as pool:
            pending = deque[AsyncResult[schemas.AddedImage | errors.SegsearchError]]()
            for upload in uploads:
                pending.append(pool.apply_async(self._add_upload, [upload]))
                if len(pending) > 2 * UPLOAD_CONCURRENCY:
                    yield pending.popleft().get()
            while pending:
                yield pending.popleft().get()

    def _create_query(self, query_input: QueryInput) -> schemas.Query:
        return self._call(schemas.Query, "POST", "/query", **_build_form(query_input))

    def _confirm_query(self, session_id: str, options: schemas.SearchOptions) -> schemas.Results:
        path = f"/query/{quote(session_id, safe='')}/confirm"
        return self._call(
            schemas.Results, "POST", path, **_build_json(options.model_dump(exclude_defaults=True))
        )

    def _give_feedback(self, session_id: str, feedback: schemas.Feedback) -> schemas.Results:
        path = f"/query/{quote(session_id, safe='')}/feedback"
        return self._call(schemas.Results, "POST", path, **_build_json(feedback.model_dump()))

    def _search_images(self, query_input: QueryInput, options: schemas.SearchOptions) -> schemas.Results:
        return self._call(schemas.Results, "POST", "/search", **_build_form(query_input, options))

    def _suggest_tags(self, query_input: QueryInput, options: schemas.TagOptions) -> list[schemas.Tag]:
        return self._call(schemas.Tags, "POST", "/tags", **_build_form(query_input, options)).tags

    def _create_preview(self, content: bytes) -> bytes:
        return self._send(
            "POST", "/preview", {"collection": None}, **_build_form(QueryInput(content))
        ).content

    def _teach_concept(self, lesson: schemas.Lesson) -> schemas.Concept:
        body = _build_json(lesson.model_dump())
        return self._call(schemas.Concept, "POST", "/concepts", timeout=LONG_TIMEOUT, **body)

    def _set_signatures(self, features: schemas.Features) -> schemas.Signatures:
        return self._call(schemas.Signatures, "PUT", "/signatures", json=features.model_dump())

    def _add_upload(self, upload: Upload) -> schemas.AddedImage | errors.SegsearchError:
        try:
            if upload.image_id is not None:
                check_image_id(upload.image_id)
            fields = {"id": upload.image_id, "replace": upload.replace, "source": upload.source}
            if upload.metadata is not None:
                check_metadata(upload.metadata)
                fields |= {"metadata": json.dumps(upload.metadata), "merge_metadata": upload.merge_metadata}
            with upload.open() as file:
                if upload.source and (
                    image := self._update_stored_file(upload, upload.sha256 or compute_sha256(file))
                ):
                    return image
                return self._call(
                    schemas.AddedImage, "POST", "/images", data=fields, files={"file": ("image", file)}
                )
        except FILE_ERRORS as error:
            return to_file_error(error)

    def _update_stored_file(self, upload: Upload, sha256: str) -> schemas.AddedImage | None:
        """Apply an import's `upload` without sending its file. Return None if the service lacks the file."""
        try:
            image = self.get_image(str(upload.image_id))
        except errors.NotFound:
            return None
        if image.sha256 != sha256 or (image.source != upload.source and not upload.replace):
            return None
        patch = upload.metadata or {}
        metadata_changed = not is_same_metadata(image.metadata, apply_merge_patch(image.metadata, patch))
        if metadata_changed or image.source != upload.source:
            image = self._patch_image(image.image_id, patch, source=upload.source)
        return schemas.AddedImage(**dict(image), status="unchanged", metadata_changed=metadata_changed)

    def _patch_image(self, image_id: str, metadata: Metadata, **fields: object) -> schemas.StoredImage:
        check_metadata(metadata)
        body = _build_json({"metadata": metadata, **fields})
        return self._call(schemas.StoredImage, "PATCH", *_locate_image("/images", image_id), **body)

    def _call[T: BaseModel](
        self,
        response_type: type[T],
        method: str,
        path: str,
        query: dict[str, Any] | None = None,
        **request: Any,
    ) -> T:
        response = self._send(method, path, query, **request)
        try:
            return response_type.model_validate_json(response.content)
        except ValidationError:
            raise _parse_error(response) from None

    def _send(
        self,
        method: str,
        path: str,
        query: dict[str, Any] | None = None,
        *,
        retry: bool = True,
        **request: Any,
    ) -> httpx.Response:
        """Send a request, with retries. Repeating a call does not repeat its effect."""
        parameters = {
            k: v for k, v in ({"collection": self.collection} | (query or {})).items() if v is not None
        }
        may_have_succeeded = False

        def send_once() -> httpx.Response:
            nonlocal may_have_succeeded
            try:
                response = self._http.request(method, path, params=parameters, **request)
            except httpx.TransportError as error:
                may_have_succeeded |= not isinstance(error, httpx.ConnectError)
                message = f"Cannot reach {self._http.base_url.copy_with(userinfo=b'')}: {error!r}."
                raise _RetryableError(errors.Unavailable(message)) from error
            self._has_responded = True
            is_already_deleted = may_have_succeeded and method == "DELETE" and response.status_code == 404
            if response.is_success or is_already_deleted:
                return response
            if response.status_code in RETRYABLE_STATUS_CODES:
                may_have_succeeded |= response.status_code >= 500
                retry_after = response.headers.get("retry-after", "")
                raise _RetryableError(
                    _parse_error(response), int(retry_after) if retry_after.isdecimal() else 0
                )
            raise _parse_error(response)

        def should_stop(state: RetryCallState) -> bool:
            limit = self._settings.retry_seconds if self._has_responded else FIRST_CONNECTION_RETRY_SECONDS
            elapsed = (state.seconds_since_start or 0) + state.upcoming_sleep
            return not retry or self._closed.is_set() or elapsed > min(limit, self._settings.retry_seconds)

        retrying = Retrying(
            retry=retry_if_exception_type(_RetryableError),
            wait=_get_retry_delay,
            stop=should_stop,
            reraise=True,
        )
        try:
            return retrying(send_once)
        except _RetryableError as failure:
            raise failure.error from failure.__cause__


def _get_retry_delay(state: RetryCallState) -> float:
    failure = state.outcome and state.outcome.exception()
    retry_after = failure.retry_after if isinstance(failure, _RetryableError) else 0
    return max(retry_after, wait_exponential_jitter(multiplier=0.1, max=3, jitter=0.2)(state))


def _parse_error(response: httpx.Response) -> errors.SegsearchError:
    try:
        problem = schemas.Problem.model_validate_json(response.content)
    except ValidationError:
        if response.status_code == 413:
            return errors.TooLarge(
                "A proxy rejected the request body as too large (HTTP 413). Raise its limit, which is "
                "client_max_body_size in nginx."
            )
        return errors.Unavailable(
            f"The HTTP {response.status_code} response from {response.url.host} is not from segsearch. "
            "Check the URL and any proxy."
        )
    return errors.make_error_from_code(problem.code, problem.detail)


def _locate_image(prefix: str, image_id: str, **query: object) -> tuple[str, dict[str, Any]]:
    check_image_id(image_id)
    return f"{prefix}/{encode_image_id(image_id)}", {"id_encoding": "base64url", **query}


def _build_json(body: object) -> dict[str, Any]:
    """Unlike httpx's `json`, this passes NaN and lone surrogates on, for the service to reject."""
    return {"content": json.dumps(body), "headers": {"Content-Type": "application/json"}}


def _build_form(query_input: QueryInput, options: BaseModel | None = None) -> dict[str, Any]:
    fields = {"image_id": query_input.image_id, "box": query_input.box, "point": query_input.point}
    fields |= options.model_dump(exclude_defaults=True) if options else {}
    return {
        "data": {k: json.dumps(v) if isinstance(v, dict) else v for k, v in fields.items() if v is not None},
        "files": None if query_input.content is None else {"file": ("image", query_input.content)},
    }
