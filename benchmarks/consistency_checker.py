"""A client that records acknowledged writes and checks later responses against them."""

import itertools
import json
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import httpx

REQUEST_TIMEOUT_SECONDS = 60
"""Longer than any of the service's own deadlines."""
AUDIT_PAGE_SIZE = 250


@dataclass(frozen=True)
class RequestTiming:
    path: str
    outcome: str
    """The HTTP status, "hung" or "dropped"."""
    start_time: float
    end_time: float

    @property
    def seconds(self) -> float:
        return self.end_time - self.start_time


class ConsistencyChecker:
    """Tracks images by integer id. An image whose add or delete was not acknowledged is not checked."""

    def __init__(self, url: str, api_key: str, jpegs: Sequence[bytes], **options: Any) -> None:
        headers = {"Authorization": f"Bearer {api_key}"}
        self._http = httpx.Client(base_url=url, headers=headers, timeout=REQUEST_TIMEOUT_SECONDS, **options)
        self._jpegs = jpegs
        self._id_counter = itertools.count()
        self._expected_presence: dict[int, bool] = {}
        self._lost_ids: set[int] = set()
        self._resurrected_ids: set[int] = set()
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._timings: list[RequestTiming] = []
        self._drops_allowed_until = 0.0

    @contextmanager
    def allow_dropped_requests(self) -> Iterator[None]:
        """Tolerate dropped requests while the gateway is down. At any other time they count as faults."""
        self._drops_allowed_until = float("inf")
        yield
        self._drops_allowed_until = time.monotonic()

    def add_images(self, count: int, gateway_url: str = "") -> list[int]:
        """Add `count` new images and return the acknowledged ids. Another `gateway_url` is not timed."""
        image_ids = [next(self._id_counter) for _ in range(count)]
        metadata = [json.dumps({"number": image_id}) for image_id in image_ids]
        if count == 1:
            fields = {"id": image_ids[0], "metadata": metadata[0]}
            response = self._try_request(
                "POST", f"{gateway_url}/images", files={"file": self._get_jpeg(image_ids[0])}, data=fields
            )
            added_ids = image_ids if response else []
        else:
            files = [("files", (str(image_id), self._get_jpeg(image_id))) for image_id in image_ids]
            response = self._try_request(
                "POST", f"{gateway_url}/images/batch", files=files, data={"metadata": metadata}
            )
            items = response.json()["items"] if response else []
            added_ids = [int(item["image_id"]) for item in items if not item["error"]]
        self._expected_presence.update(dict.fromkeys(added_ids, True))
        self._increment_count("acknowledged_adds", len(added_ids))
        return added_ids

    def delete_image(self, image_id: int) -> bool:
        self._expected_presence.pop(image_id)
        response = self._send_request("DELETE", f"/images/{image_id}")
        if response is not None and response.status_code == 404:
            self._lost_ids.add(image_id)
        if response is None or not response.is_success:
            return False
        self._expected_presence[image_id] = False
        self._increment_count("acknowledged_deletes")
        return True

    def check_search(self, image_id: int, id_count: int = 1) -> bool:
        """Query and confirm among `id_count` ids from `image_id`. Return False if either request failed."""
        query = self._try_request("POST", "/query", files={"file": self._get_jpeg(image_id)})
        options = {"filter": {"number": {"gte": image_id, "lte": image_id + id_count - 1}}, "limit": id_count}
        page = query and self._try_request(
            "POST", f"/query/{query.json()['session_id']}/confirm", json=options
        )
        if page:
            self._check_items(range(image_id, image_id + id_count), page.json()["results"])
            self._increment_count("searches")
        return page is not None

    def probe_readiness(self) -> None:
        self._send_request("GET", "/readyz")

    def list_waits(self, start_time: float, end_time: float) -> list[RequestTiming]:
        """Return the timings of the requests that overlap this interval, clipped to it."""
        return [
            replace(t, start_time=max(t.start_time, start_time), end_time=min(t.end_time, end_time))
            for t in self._timings
            if t.start_time < end_time and t.end_time > start_time
        ]

    def audit_collection(self) -> None:
        """Check every image in the listing and in the index, and fetch every thumbnail."""
        page = self._http.get("/images").raise_for_status().json()
        items = page["items"]
        while cursor := page["next_cursor"]:
            page = self._http.get("/images", params={"cursor": cursor}).raise_for_status().json()
            items += page["items"]
        self._check_items(self._expected_presence, items)
        thumbnail_ids = [n for n in self._expected_presence if self._try_request("GET", f"/thumbnails/{n}")]
        self._check_items(self._expected_presence, [{"image_id": image_id} for image_id in thumbnail_ids])
        for start in range(0, max(self._expected_presence) + 1, AUDIT_PAGE_SIZE):
            if not self.check_search(start, AUDIT_PAGE_SIZE):
                raise RuntimeError("Search failed during the audit.")

    def get_fault_counts(self) -> dict[str, int]:
        counts = {name: self._counts[name] for name in ("hung", "non_problem_errors", "internal_errors")}
        return {"lost": len(self._lost_ids), "resurrected": len(self._resurrected_ids), **counts}

    def get_totals(self) -> dict[str, object]:
        return {
            **{
                name: self._counts[name] for name in ("acknowledged_adds", "acknowledged_deletes", "searches")
            },
            "requests": len(self._timings),
            "responses": dict(sorted(Counter(timing.outcome for timing in self._timings).items())),
            "slowest_request_seconds": round(max(timing.seconds for timing in self._timings), 1),
        }

    def _get_jpeg(self, image_id: int) -> bytes:
        return self._jpegs[image_id % len(self._jpegs)]

    def _check_items(self, image_ids: Iterable[int], items: list[dict[str, Any]]) -> None:
        actual_ids = {int(item["image_id"]) for item in items}
        self._lost_ids.update(
            n for n in image_ids if self._expected_presence.get(n) is True and n not in actual_ids
        )
        self._resurrected_ids.update(n for n in actual_ids if self._expected_presence.get(n) is False)

    def _try_request(self, method: str, path: str, **body: Any) -> httpx.Response | None:
        """Return the response if it is successful, otherwise None."""
        response = self._send_request(method, path, **body)
        return response if response is not None and response.is_success else None

    def _send_request(self, method: str, path: str, **body: Any) -> httpx.Response | None:
        start_time, response = time.monotonic(), None
        try:
            response = self._http.request(method, path, **body)
            outcome = str(response.status_code)
            self._increment_count(
                "non_problem_errors", not response.is_success and not _is_problem_response(response)
            )
            self._increment_count("internal_errors", response.status_code == 500)
        except httpx.TimeoutException:
            self._increment_count(outcome := "hung")
        except httpx.TransportError:
            outcome = "dropped"
            self._increment_count("non_problem_errors", start_time > self._drops_allowed_until)
        if path.startswith("/"):
            self._timings.append(RequestTiming(path, outcome, start_time, time.monotonic()))
        return response

    def _increment_count(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self._counts[name] += amount


def _is_problem_response(response: httpx.Response) -> bool:
    if response.headers.get("content-type") != "application/problem+json":
        return False
    if response.status_code in (429, 503) and "retry-after" not in response.headers:
        return False
    return {"status", "code", "detail"} <= response.json().keys()
