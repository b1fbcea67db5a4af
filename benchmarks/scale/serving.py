"""Time searches in a new process that loads everything a server does, including the model."""

import multiprocessing
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import psutil

from benchmarks.scale.synthesis import Query
from segsearch.bootstrap.embedded import open_embedded_services
from segsearch.core.types import Analysis
from segsearch.db.repositories.collections import DEFAULT_COLLECTION
from segsearch.schemas import SearchOptions
from segsearch.services.container import Services
from segsearch.services.pagination import Page
from segsearch.services.search_responses import to_results_response
from segsearch.services.thumbnail_urls import UrlSigner
from segsearch.settings import Settings

QueriesByType = Mapping[str, Sequence[Query | SearchOptions]]


@dataclass
class ServingResults:
    result_keys: dict[str, list[list[int]]] = field(default_factory=dict)
    latencies_ms: dict[str, list[float]] = field(default_factory=dict)
    resident_mb: float = 0


def measure_in_subprocess(data_directory: Path, queries_by_type: QueriesByType) -> ServingResults:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure_queries, data_directory, queries_by_type).result()


def _measure_queries(data_directory: Path, queries_by_type: QueriesByType) -> ServingResults:
    settings = Settings(data=data_directory, database_url=None, model=None)
    with open_embedded_services(settings, serving=True) as services:
        results = ServingResults()
        for query_type, queries in queries_by_type.items():
            for query in queries:
                if isinstance(query, SearchOptions):
                    search = prepare_search(services, None, query)
                else:
                    options = SearchOptions(concepts=query.concepts, limit=10)
                    search = prepare_search(services, query.analysis, options)
                start = time.perf_counter()
                page = search()
                to_results_response(page, UrlSigner(DEFAULT_COLLECTION)).model_dump_json()
                results.latencies_ms.setdefault(query_type, []).append((time.perf_counter() - start) * 1000)
                results.result_keys.setdefault(query_type, []).append([r.record.key for r in page.results])
        results.resident_mb = psutil.Process().memory_info().rss / 1e6
    return results


def prepare_search(
    services: Services, analysis: Analysis | None, options: SearchOptions
) -> Callable[[], Page]:
    """Return the call to time: the confirmation of a query for `analysis`, or else a text search."""
    if analysis is None:
        search = partial(services.search_service.search_images, DEFAULT_COLLECTION, None, options)
        search()  # This caches the text vectors, so that no timing includes a model.
        return search
    session_id = services.search_service.create_query(DEFAULT_COLLECTION, analysis).session_id
    return partial(services.search_service.confirm_query, DEFAULT_COLLECTION, session_id, options)
