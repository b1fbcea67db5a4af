"""Catalogue, caption and phrase search, each beside a baseline: plain whole-image SigLIP 2 in fp32."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Annotated

import msgspec
import numpy as np
from PIL import Image
from pydantic import ValidationError

from segsearch.core.types import Box, Vector
from segsearch.db.repositories.collections import DEFAULT_COLLECTION
from segsearch.db.repositories.images import ImageRecord
from segsearch.errors import InvalidRequest
from segsearch.schemas import SearchOptions
from segsearch.schemas.search import MAX_TEXT_LENGTH
from segsearch.vision.onnx_session import Runtime
from segsearch.vision.registry import DEFAULT_MODEL, get_model_info
from segsearch.vision.siglip import ReferenceEncoder
from segsearch_workers.datasets.coco import AnnotatedImage, RelativeBox
from segsearch_workers.datasets.ground_truth import sample_evenly
from segsearch_workers.datasets.images import load_upright_image
from segsearch_workers.evaluation import EvaluationContext
from segsearch_workers.evaluation.analysis_cache import CachedAnalyser, get_or_compute, load_working_copy
from segsearch_workers.evaluation.metrics import compute_box_iou, compute_precision
from segsearch_workers.evaluation.temporary_collection import TemporaryCollection, open_temporary_collection

BASELINE = "SigLIP 2, whole image"
RECALL_DEPTHS = (1, 5, 10)
PHRASE_DEPTH, PAIR_DEPTH = 10, 5
"""Precision is measured at these depths. A query with fewer relevant images than its depth is not run."""
MAX_CLASS_FRACTION = 0.9
"""A class that is in a larger fraction of the images is not queried, because any ranking would score well."""
MAX_PAIR_COUNT = 100
BOX_IOU_THRESHOLD = 0.3

QueryScores = dict[str, dict[str, list[float]]]
"""One query's samples, by method and metric. The box metric has one per match in a relevant result."""
Phrase = Annotated[str, msgspec.Meta(pattern=r"\S", max_length=MAX_TEXT_LENGTH)]
PhraseSets = Mapping[str, Mapping[str, str]]
"""The phrase for each class, in named sets such as "synonyms" or "German"."""


@dataclass(frozen=True)
class TaskScores:
    query_count: int
    scores: dict[str, dict[str, float]]
    """The mean of all samples, by method, then by metric."""


@dataclass(frozen=True)
class ComparisonReport:
    model: str
    image_count: int
    tasks: dict[str, TaskScores]


class Baseline:
    """Ranks `paths` by the exact cosine of their whole-image vectors. It reads the original files."""

    def __init__(self, context: EvaluationContext, paths: Sequence[Path]) -> None:
        # On CUDA the towers would run in fp16.
        self._encoder = ReferenceEncoder(Runtime("cpu", 1, context.settings.weights))
        self._cache_directory = context.cache_directory and context.cache_directory / "siglip2-fp32"
        self._paths = paths
        self._vectors = np.array(list(context.map_with_progress("Baseline", self.embed_image, paths)))

    def embed_image(self, path: Path) -> Vector:
        return get_or_compute(
            self._cache_directory,
            path.read_bytes(),
            "image",
            np.ndarray,
            lambda: self._encoder.embed_images([_load_original(path)])[0],
        )

    def encode_text(self, text: str) -> Vector:
        return get_or_compute(
            self._cache_directory,
            text.encode(),
            "text",
            np.ndarray,
            lambda: self._encoder.encode_texts([text])[0],
        )

    def rank_images(self, query_vector: Vector) -> list[Path]:
        return [self._paths[index] for index in np.argsort(-self._vectors @ query_vector, kind="stable")]


def evaluate_catalogue(
    context: EvaluationContext, catalogue: Mapping[Path, str], queries: Mapping[Path, str]
) -> ComparisonReport:
    """Measure how often a query image finds its product. Both mappings give each image's product."""
    analyser = CachedAnalyser.from_context(context)
    with _open_searchers(context, analyser, list(catalogue)) as (collection, baseline):
        service = collection.services.search_service

        def run_query(path: Path) -> QueryScores:
            analysis = analyser.analyse_image(path)
            session_id = service.create_query(DEFAULT_COLLECTION, analysis).session_id
            page = service.confirm_query(DEFAULT_COLLECTION, session_id, SearchOptions())
            rankings = {
                "query and confirm": [collection.get_path(result) for result in page.results],
                "method=whole": collection.search_images(analysis, SearchOptions(method="whole")),
                BASELINE: baseline.rank_images(baseline.embed_image(path)),
            }
            return _score_recall(
                rankings, {p for p, product in catalogue.items() if product == queries[path]}
            )

        task = _average_scores(context.map_with_progress("Searching", run_query, queries))
    return ComparisonReport(analyser.model.info.name, len(catalogue), {"catalogue": task})


def evaluate_text_search(
    context: EvaluationContext, images: Sequence[AnnotatedImage], phrase_sets: PhraseSets
) -> ComparisonReport:
    """Search by each image's first caption, by class name, by `phrase_sets`, and by pairs of class names."""
    model = get_model_info(context.settings.model or DEFAULT_MODEL)
    if not model.has_text_encoder:
        raise InvalidRequest(f"Model {model.name} has no text encoder. Pass --model siglip2-base.")
    class_counts = Counter(name for image in images for name in image.boxes)
    classes = sorted(
        name for name, count in class_counts.items() if count <= MAX_CLASS_FRACTION * len(images)
    )
    names = {name: name.replace("_", " ") for name in classes}
    pair_counts = Counter(p for image in images for p in combinations(sorted(image.boxes.keys() & names), 2))
    pairs = sample_evenly(
        sorted(p for p, count in pair_counts.items() if count >= PAIR_DEPTH), MAX_PAIR_COUNT
    )
    queries_by_task = {
        f"one phrase: {title}": [
            {name: phrases[name]}
            for name in classes
            if name in phrases and class_counts[name] >= PHRASE_DEPTH
        ]
        for title, phrases in {"class names": names, **phrase_sets}.items()
    }
    queries_by_task["two phrases"] = [{name: names[name] for name in pair} for pair in pairs]
    captioned_images = [image for image in images if image.captions]
    if not captioned_images and not any(queries_by_task.values()):
        raise InvalidRequest(f"The dataset has no caption, and no class with {PHRASE_DEPTH} images.")

    images_by_path, tasks = {image.path: image for image in images}, {}
    with _open_searchers(context, CachedAnalyser.from_context(context), list(images_by_path)) as searchers:
        if captioned_images:
            run_query = partial(_run_caption_query, *searchers)
            tasks["captions"] = _average_scores(
                context.map_with_progress("Captions", run_query, captioned_images)
            )
        for title, queries in queries_by_task.items():
            if queries:
                run_phrases = partial(_run_phrase_query, *searchers, images_by_path)
                tasks[title] = _average_scores(context.map_with_progress("Phrases", run_phrases, queries))
    return ComparisonReport(model.name, len(images), tasks)


def read_phrase_sets(path: Path) -> PhraseSets:
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, dict[str, Phrase]])
    except (OSError, msgspec.DecodeError) as error:
        raise InvalidRequest(f'Cannot read {path} as {{"SET": {{"CLASS": "PHRASE"}}}}: {error}') from error


@contextmanager
def _open_searchers(
    context: EvaluationContext, analyser: CachedAnalyser, paths: Sequence[Path]
) -> Iterator[tuple[TemporaryCollection, Baseline]]:
    analyses = dict(
        zip(paths, context.map_with_progress("Analysing", analyser.analyse_image, paths), strict=True)
    )
    baseline, model_name = Baseline(context, paths), analyser.model.info.name
    with open_temporary_collection(
        model_name, analyses, with_tree=True, model_settings=context.settings
    ) as collection:
        yield collection, baseline


def _run_caption_query(
    collection: TemporaryCollection, baseline: Baseline, image: AnnotatedImage
) -> QueryScores:
    caption = image.captions[0]
    try:
        rankings = {
            "text": collection.search_images(None, SearchOptions(text=caption)),
            BASELINE: baseline.rank_images(baseline.encode_text(caption)),
        }
    except (InvalidRequest, ValidationError) as error:
        raise InvalidRequest(f"Cannot search by the caption of {image.path}: {error}") from error
    return _score_recall(rankings, {image.path})


def _run_phrase_query(
    collection: TemporaryCollection,
    baseline: Baseline,
    images: Mapping[Path, AnnotatedImage],
    phrase_by_class: Mapping[str, str],
) -> QueryScores:
    """An image is relevant if it has an instance of every class in `phrase_by_class`."""
    phrases, text = list(phrase_by_class.values()), " and ".join(phrase_by_class.values())
    depth = PHRASE_DEPTH if len(phrases) == 1 else PAIR_DEPTH
    options = SearchOptions(phrases=phrases, limit=depth)
    results = collection.services.search_service.search_images(DEFAULT_COLLECTION, None, options).results
    rankings = {
        "phrases": [collection.get_path(result) for result in results],
        "text": collection.search_images(None, SearchOptions(text=text, limit=depth)),
        BASELINE: baseline.rank_images(baseline.encode_text(text)),
    }
    if len(phrases) > 1:
        rankings[f"{BASELINE}, mean of phrases"] = baseline.rank_images(
            np.mean([*map(baseline.encode_text, phrases)], axis=0)
        )
    relevant_paths = {path for path, image in images.items() if image.boxes.keys() >= phrase_by_class.keys()}
    scores = {
        method: {f"P@{depth}": [compute_precision([path in relevant_paths for path in paths], depth)]}
        for method, paths in rankings.items()
    }
    scores["phrases"][f"box IoU >= {BOX_IOU_THRESHOLD}"] = [
        _is_on_instance(match.box, result.record, boxes)
        for result, path in zip(results, rankings["phrases"], strict=True)
        if path in relevant_paths
        for match, name in zip(result.matches, phrase_by_class, strict=True)
        if (boxes := images[path].boxes[name])
    ]
    return scores


def _is_on_instance(box: Box, record: ImageRecord, instance_boxes: Sequence[RelativeBox]) -> bool:
    pixel_boxes = np.rint(np.multiply(instance_boxes, (record.width, record.height) * 2)).astype(int).tolist()
    return any(compute_box_iou(box, instance_box) >= BOX_IOU_THRESHOLD for instance_box in pixel_boxes)


def _score_recall(rankings: Mapping[str, Sequence[Path]], relevant_paths: Set[Path]) -> QueryScores:
    return {
        method: {f"R@{depth}": [not relevant_paths.isdisjoint(paths[:depth])] for depth in RECALL_DEPTHS}
        for method, paths in rankings.items()
    }


def _average_scores(query_scores: Iterable[QueryScores]) -> TaskScores:
    queries = list(query_scores)
    means = {
        method: {
            metric: fmean(samples)
            for metric in metrics
            if (samples := [sample for query in queries for sample in query[method][metric]])
        }
        for method, metrics in queries[0].items()
    }
    return TaskScores(len(queries), means)


def _load_original(path: Path) -> Image.Image:
    try:
        return load_upright_image(path)
    except OSError, Image.DecompressionBombError:  # A file that only segsearch's decoders accept.
        return Image.open(BytesIO(load_working_copy(path).jpeg))
