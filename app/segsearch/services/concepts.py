"""Training of a collection's custom concepts from labelled boxes in stored images."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from heapq import nlargest

import numpy as np

from segsearch.core.boxes import clip_box, validate_box
from segsearch.core.concepts import normalise_concept_name, resolve_concept
from segsearch.core.ids import check_image_id, has_control_characters
from segsearch.core.linear_classifier import train_linear_classifier
from segsearch.core.types import OBJECT, Analysis, Box, ModelInfo
from segsearch.core.vectors import l2_normalise, quantise_vector, sample_keys
from segsearch.db.repositories import Repositories
from segsearch.db.repositories.collections import Collection
from segsearch.db.repositories.custom_concepts import CustomConcept, Example
from segsearch.errors import Conflict, InvalidRequest, UnknownConcept
from segsearch.ingest.image_analyser import ImageAnalyser
from segsearch.schemas import Lesson
from segsearch.services.candidate_regions import find_regions_at_box
from segsearch.settings import Settings

MAX_CONCEPT_NAME_LENGTH = 64
MAX_TAUGHT_CONCEPTS = 500
MAX_EXAMPLES = 500
BACKGROUND_SAMPLE_SIZE = 500
MIN_SAME_OBJECT_SIMILARITY = 0.6
"""Minimum cosine similarity between an example and a region that is treated as the same object."""


@dataclass(frozen=True)
class LabelledBox:
    image_id: str
    box: Box | None = None
    """None selects the main subject of the whole image."""
    is_positive: bool = True
    """False for a negative example."""


class ConceptTrainer:
    def __init__(self, repositories: Repositories, analyser: ImageAnalyser, settings: Settings) -> None:
        self._repositories = repositories
        self._concepts = repositories.custom_concepts
        self._images = repositories.images
        self._analyser = analyser
        self._max_batch = settings.max_batch

    def teach_concept(self, collection_name: str, name: str, boxes: Sequence[LabelledBox]) -> str:
        """Create the concept `name` or add examples to it, and return its canonical name."""
        collection = self._repositories.collections.get(collection_name)
        concept = _validate_concept_name(collection, name)
        if concept not in collection.taught and len(collection.taught) >= MAX_TAUGHT_CONCEPTS:
            raise InvalidRequest(f"The limit is {MAX_TAUGHT_CONCEPTS} taught concepts. Delete one first.")
        if len(boxes) > self._max_batch:
            raise InvalidRequest(f"Got {len(boxes)} examples, but SEGSEARCH_MAX_BATCH is {self._max_batch}.")

        resolved_boxes = [self._resolve_box(collection, box) for box in boxes]
        added = self._embed_boxes(collection, collection.model, resolved_boxes)
        existing = self._concepts.list_examples(collection, concept)
        examples = list({(e.key, e.box): e for e in (*existing, *added)}.values())
        if not any(example.fits for example in examples):
            raise InvalidRequest("A concept requires at least one positive example. Five are recommended.")
        if len(examples) > MAX_EXAMPLES:
            raise InvalidRequest(f"The limit is {MAX_EXAMPLES} examples per concept. Delete and recreate it.")
        self._train_and_store(collection, collection.model, concept, examples)
        return concept

    def delete_concept(self, collection_name: str, name: str) -> None:
        collection = self._repositories.collections.get(collection_name)
        self._concepts.delete(collection, _validate_concept_name(collection, name))

    def retrain_concepts(self, collection: Collection, model: ModelInfo) -> None:
        """Retrain the collection's custom concepts for `model`, which must have analysed the images."""
        for concept in self._concepts.list_outdated_concepts(collection, model):
            existing = self._concepts.list_examples(collection, concept)
            examples = self._embed_boxes(collection, model, [(e.key, e.box, e.fits) for e in existing])
            # Replace examples from deleted images with the concept's most confident matches.
            if deleted_count := sum(e.fits for e in existing) - sum(e.fits for e in examples):
                regions = self._concepts.list_top_regions(collection, concept, deleted_count)
                examples += self._embed_boxes(collection, model, [(key, box, True) for key, box in regions])
            with suppress(Conflict):  # The concept changed concurrently. The next pass retrains it.
                self._train_and_store(collection, model, concept, examples)

    def _resolve_box(self, collection: Collection, labelled_box: LabelledBox) -> tuple[int, Box, bool]:
        check_image_id(labelled_box.image_id)
        record = self._images.get(collection, labelled_box.image_id)
        box = labelled_box.box or (0, 0, record.width, record.height)
        return record.key, clip_box(box, record.width, record.height), labelled_box.is_positive

    def _embed_boxes(
        self, collection: Collection, model: ModelInfo, boxes: Sequence[tuple[int, Box, bool]]
    ) -> list[Example]:
        working_copies = self._images.get_working_copies(collection, [key for key, _, _ in boxes])
        boxes = [item for item in boxes if item[0] in working_copies]
        focused_copies = [replace(working_copies[key], focus=box) for key, box, _ in boxes]
        analyses = self._analyser.analyse_images(model, focused_copies, urgent=True)
        return [_build_example(*item, analysis) for item, analysis in zip(boxes, analyses, strict=True)]

    def _train_and_store(
        self, collection: Collection, model: ModelInfo, concept: str, examples: list[Example]
    ) -> None:
        all_keys = self._images.list_keys(collection).astype(np.int64)
        other_keys = np.setdiff1d(all_keys, [example.key for example in examples])
        keys = sample_keys(other_keys, BACKGROUND_SAMPLE_SIZE).tolist()
        collection_at_model = replace(collection, model=model)
        regions = self._repositories.analyses.get_regions_by_keys(collection_at_model, keys).get(OBJECT)
        background = regions.get_vectors(slice(None)) if regions else np.zeros((0, model.dimensions), np.int8)
        positives = [l2_normalise(example.codes) for example in examples if example.fits]
        negatives = [l2_normalise(example.codes) for example in examples if not example.fits]
        classifier = train_linear_classifier(positives, negatives, l2_normalise(background))
        self._concepts.put(collection, model, CustomConcept(concept, examples, classifier))


def _build_example(key: int, box: Box, is_positive: bool, analysis: Analysis) -> Example:
    """Build an example from the focus region and the model's regions at `box`.

    The index stores the model's regions, which can be segmented differently from the box.
    """
    assert analysis.focus is not None
    focus_vector = analysis.focus.region.vector
    vectors = [candidate.region.vector for candidate in find_regions_at_box(analysis, box)]
    if is_positive:
        nearest = nlargest(1, vectors, key=focus_vector.dot)
        vectors = [vector for vector in nearest if focus_vector @ vector >= MIN_SAME_OBJECT_SIMILARITY]
    return Example(key, box, is_positive, np.array([quantise_vector(v) for v in (focus_vector, *vectors)]))


def _validate_concept_name(collection: Collection, name: str) -> str:
    concept = normalise_concept_name(name)
    if not 0 < len(concept) <= MAX_CONCEPT_NAME_LENGTH or has_control_characters(concept):
        raise InvalidRequest(
            f"A concept name must have 1 to {MAX_CONCEPT_NAME_LENGTH} characters, and no control characters."
        )
    if not concept.strip(". -"):
        raise InvalidRequest("A concept name must not consist only of dots and dashes.")
    with suppress(UnknownConcept):
        concept = resolve_concept(concept, collection.concepts)
    if concept in (OBJECT, *collection.model.concepts):
        raise Conflict(f"Concept {concept!r} is built in, so it cannot be taught or deleted.")
    return concept


def list_labelled_boxes(lesson: Lesson) -> list[LabelledBox]:
    return [
        LabelledBox(example.image_id, validate_box(example.box) if example.box else None, is_positive)
        for is_positive, examples in ((True, lesson.examples), (False, lesson.counter_examples))
        for example in examples
    ]
