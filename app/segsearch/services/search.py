"""Two-step search: propose a query image's concepts, then rank images by the confirmed ones."""

import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import BinaryIO

from cachetools import LRUCache

from segsearch.core.boxes import clip_box
from segsearch.core.ids import check_image_id
from segsearch.core.region_vectors import WHOLE_IMAGE_KEY, QuantisedVector, group_regions_by_concept
from segsearch.core.search_methods import RERANK_SIGNATURE, SIGNATURES
from segsearch.core.types import OBJECT, Analysis, Box
from segsearch.core.vectors import quantise_vector
from segsearch.db.repositories import Repositories
from segsearch.db.repositories.collections import Collection
from segsearch.db.repositories.images import make_not_found_error
from segsearch.errors import InvalidRequest, ModelMismatch, NotFound
from segsearch.inference.base import Inference
from segsearch.ingest.image_analyser import ImageAnalyser
from segsearch.schemas import SearchOptions
from segsearch.search.base import ConceptProposal, Search
from segsearch.services.candidate_regions import Candidate, get_main_regions, list_candidates
from segsearch.services.concept_selection import ConceptSelector, describe_subject, get_dominant_concepts
from segsearch.services.pagination import Cursor, Page, build_page
from segsearch.services.query_planner import (
    QueryVectors,
    RelevanceFeedback,
    build_rank_request,
    get_search_identity,
    list_requested_concepts,
    normalise_options,
)
from segsearch.services.sessions import Session, SessionStore
from segsearch.services.signatures import SignatureService
from segsearch.settings import Settings

DEFAULT_RESULT_LIMIT = 20
TEXT_CACHE_SIZE = 4096
"""The number of cached text vectors, of about 1 kB each."""

QueryImage = BinaryIO | str | Analysis
"""An image file, the id of a stored image, or an existing analysis."""


@dataclass(frozen=True)
class Query:
    session_id: str
    expires_at: datetime
    analysis: Analysis
    candidates: list[Candidate]
    proposal: ConceptProposal


class SearchService:
    def __init__(
        self,
        repositories: Repositories,
        analyser: ImageAnalyser,
        inference: Inference,
        sessions: SessionStore,
        search: Search,
        signature_service: SignatureService,
        settings: Settings,
    ) -> None:
        self._repositories = repositories
        self._analyser = analyser
        self._inference = inference
        self._sessions = sessions
        self._search = search
        self._signature_service = signature_service
        self._settings = settings
        self.concept_selector = ConceptSelector(repositories.concept_statistics)
        self._text_cache = LRUCache[tuple[str, str], QuantisedVector](TEXT_CACHE_SIZE)
        self._text_cache_lock = threading.Lock()

    def create_query(self, collection_name: str, query_image: QueryImage, box: Box | None = None) -> Query:
        """Analyse `query_image`, propose its concepts and start a session. `box` limits the candidates."""
        collection = self._repositories.collections.get(collection_name)
        analysis, vectors = self._analyse_image(collection, query_image, box, with_signatures=True)
        candidates, proposal, vectors = self._propose_candidates(collection, analysis, box, vectors)
        expires_at = datetime.now(UTC) + timedelta(seconds=self._settings.session_seconds)
        session_id = self._start_session(Session.from_collection(collection, vectors))
        return Query(session_id, expires_at, analysis, candidates, proposal)

    def confirm_query(self, collection_name: str, session_id: str, options: SearchOptions) -> Page:
        collection = self._repositories.collections.get(collection_name)
        options = self._validate_options(collection, options)

        def store_options(session: Session) -> Session:
            if options.cursor:
                return session
            if list_requested_concepts(options, session.vectors) and not session.vectors.has_focus:
                session = replace(session, is_counted=True)
            return session.with_options(options)

        previous, session = self._update_session(collection, session_id, store_options)
        vectors = session.vectors
        if session.is_counted and not previous.is_counted:
            confirmed = set(list_requested_concepts(options, vectors))
            self.concept_selector.record_confirmation(collection, set(dict(vectors.candidates)), confirmed)
        return self._get_page(collection, options, vectors, session.get_relevance_labels(options))

    def apply_feedback(
        self, collection_name: str, session_id: str, relevant: Sequence[str], irrelevant: Sequence[str]
    ) -> Page:
        """Rerank the session's last search with all its relevance labels, and return the first page."""
        collection = self._repositories.collections.get(collection_name)
        if conflicting_ids := sorted(set(relevant) & set(irrelevant)):
            raise InvalidRequest(f"Image id {conflicting_ids[0]!r} is in both relevant and irrelevant.")
        labels_by_id = dict.fromkeys(relevant, True) | dict.fromkeys(irrelevant, False)
        for image_id in labels_by_id:
            check_image_id(image_id)
        records = self._repositories.images.get_by_ids(collection, list(labels_by_id))

        def add_labels(session: Session) -> Session:
            if unknown_ids := [image_id for image_id in labels_by_id if image_id not in records]:
                raise InvalidRequest(f"Image id {unknown_ids[0]!r} does not exist. No label was applied.")
            session.get_options()
            labels = session.relevance_labels | {records[i].key: label for i, label in labels_by_id.items()}
            if len(labels) > (max_depth := self._settings.max_depth):
                raise InvalidRequest(f"A search accepts at most {max_depth:,} relevance labels.")
            version = collection.version, collection.version_token
            return replace(session, relevance_labels=labels, version=version)

        _, session = self._update_session(collection, session_id, add_labels)
        return self._get_page(collection, session.get_options(), session.vectors, session.relevance_labels)

    def search_images(
        self,
        collection_name: str,
        query_image: QueryImage | None,
        options: SearchOptions,
        box: Box | None = None,
    ) -> Page:
        """Query and confirm in one call. With only `concepts`, list their images by confidence."""
        collection = self._repositories.collections.get(collection_name)
        options, vectors = self._validate_options(collection, options), QueryVectors()
        if query_image is not None:
            analysis, vectors = self._analyse_image(
                collection, query_image, box, with_signatures=options.method in SIGNATURES
            )
            if options.method == "regions" or options.regions:
                *_, vectors = self._propose_candidates(collection, analysis, box, vectors)
        elif box:
            raise InvalidRequest("box and point require a query image: file or image_id.")
        page = self._get_page(collection, options, vectors, {})
        if query_image is None and (options.text or options.phrases) and not options.cursor:
            session = Session.from_collection(collection, vectors).with_options(options)
            return replace(page, session_id=self._start_session(session))
        return page

    def search_whole_images(
        self, collection_name: str, query_image: QueryImage, searches: Sequence[SearchOptions]
    ) -> list[Page]:
        """Run each of `searches`, analysing `query_image` once. Their limits can exceed `max_page`."""
        collection = self._repositories.collections.get(collection_name)
        _, vectors = self._analyse_image(collection, query_image, None, with_signatures=True)
        return [self._get_page(collection, options, vectors, {}) for options in searches]

    def _validate_options(self, collection: Collection, options: SearchOptions) -> SearchOptions:
        self._settings.resolve_page_limit(options.limit, DEFAULT_RESULT_LIMIT)
        options = normalise_options(options, collection.concepts)
        self._encode_texts(collection, options)  # Only the model can check the length in tokens.
        return options

    def _encode_texts(self, collection: Collection, options: SearchOptions) -> dict[str, QuantisedVector]:
        """Return the vectors of `options.text` and `options.phrases`, encoding those that are not cached."""
        model, texts = collection.model, dict.fromkeys(filter(None, [options.text, *(options.phrases or ())]))
        if texts and not model.has_text_encoder:
            raise ModelMismatch(
                f"The model of collection {collection.name!r} has no text encoder, which text and phrases "
                "require. Run `segsearch reindex --model siglip2-base`."
            )
        with self._text_cache_lock:
            vectors = {t: self._text_cache[model.id, t] for t in texts if (model.id, t) in self._text_cache}
        if uncached_texts := [text for text in texts if text not in vectors]:
            new_vectors = map(quantise_vector, self._inference.encode_texts(model, uncached_texts))
            vectors.update(zip(uncached_texts, new_vectors, strict=True))
            with self._text_cache_lock:
                self._text_cache.update({(model.id, text): vectors[text] for text in uncached_texts})
        return vectors

    def _start_session(self, session: Session) -> str:
        self._sessions.put_session(session_id := secrets.token_urlsafe(18), session)
        return session_id

    def _get_page(
        self,
        collection: Collection,
        options: SearchOptions,
        vectors: QueryVectors,
        relevance_labels: Mapping[int, bool],
    ) -> Page:
        requested_concepts = list_requested_concepts(options, vectors)
        vectors = replace(vectors, texts=self._encode_texts(collection, options))
        signature_name = None
        if options.method in SIGNATURES:
            signature_name = self._signature_service.get_signature_name(collection, options.method)
        if options.method != "regions" and vectors.image is not None:
            vectors = self._load_signature(collection, vectors, signature_name or RERANK_SIGNATURE)
        feedback = self._load_feedback(collection, relevance_labels, signature_name)

        # An uploaded file's vector is excluded: on another worker it may differ in the last bit.
        search = collection.id, vectors.key, signature_name, get_search_identity(options)
        if options.cursor:
            cursor = Cursor.decode(options.cursor, search)
            if not self._repositories.history.is_ancestor(collection, cursor.max_key, cursor.version_token):
                raise InvalidRequest("cursor has expired: the database was restored. Repeat the search.")
        else:
            concepts = requested_concepts or self.concept_selector.select_concepts(
                collection, options, vectors, feedback
            )
            cursor = Cursor.from_search(search, concepts, collection)
        max_depth = self._settings.max_depth
        limit = options.limit or self._settings.resolve_page_limit(None, DEFAULT_RESULT_LIMIT)
        if (limit := min(limit, max_depth - len(cursor.returned_keys))) <= 0:
            raise InvalidRequest(f"cursor is past the maximum depth of {max_depth:,} results.")

        # The extra hit shows whether there is a next page.
        request = build_rank_request(options, vectors, feedback, cursor, limit + 1, signature_name)
        ranking = self._search.rank_images(collection, request)
        records = self._repositories.images.get_by_keys(collection, [hit.key for hit in ranking.hits[:limit]])
        return build_page(ranking, records, options, cursor, limit, max_depth)

    def _load_signature(self, collection: Collection, vectors: QueryVectors, name: str) -> QueryVectors:
        """Return `vectors` with the signature `name`, which a stored analysis omits."""
        if name in vectors.signatures:
            return vectors
        signature = self._repositories.signatures.get(collection, name, vectors.key) if vectors.key else None
        if signature is None:
            raise NotFound("The query image was deleted or the signature features changed. Repeat the query.")
        return replace(vectors, signatures={name: signature})

    def _load_feedback(
        self, collection: Collection, labels: Mapping[int, bool], signature_name: str | None
    ) -> RelevanceFeedback:
        if not labels:
            return RelevanceFeedback()
        if not signature_name:
            regions = self._repositories.analyses.get_regions_by_keys(collection, list(labels))
            return RelevanceFeedback(labels, regions)
        rows = (
            (WHOLE_IMAGE_KEY, key, 0, 1.0, False, signature.tobytes())
            for key in labels
            if (signature := self._repositories.signatures.get(collection, signature_name, key)) is not None
        )
        return RelevanceFeedback(labels, group_regions_by_concept(rows))

    def _update_session(
        self, collection: Collection, session_id: str, transform: Callable[[Session], Session]
    ) -> tuple[Session, Session]:
        """Apply `transform` to the stored session and return its previous and current values."""
        not_found = NotFound("session_id is unknown or has expired. Create a new query.")

        def check_and_transform(session: Session) -> Session:
            if (session.collection_id, session.model_id) != (collection.id, collection.model.id):
                raise not_found
            return transform(session)

        if (sessions := self._sessions.update_session(session_id, check_and_transform)) is None:
            raise not_found
        # Checked after the update, so that no database query runs under the session store's lock.
        if not self._repositories.history.is_ancestor(collection, *sessions[0].version):
            self._sessions.update_session(session_id, lambda _: sessions[0])
            raise not_found
        return sessions

    def _analyse_image(
        self, collection: Collection, query_image: QueryImage, box: Box | None, *, with_signatures: bool
    ) -> tuple[Analysis, QueryVectors]:
        """Return the analysis and its whole-image vectors. `with_signatures` adds the non-default ones."""
        key, analysis = None, query_image if isinstance(query_image, Analysis) else None
        if isinstance(query_image, str):
            check_image_id(query_image)
            key = self._repositories.images.get(collection, query_image).key
            if box or not (analysis := self._repositories.analyses.get(collection, key)):
                if not (working_copies := self._repositories.images.get_working_copies(collection, [key])):
                    raise make_not_found_error(query_image)
                working_copy = working_copies[key]
        elif not isinstance(query_image, Analysis):
            working_copy = self._analyser.decode_file(query_image)
        if analysis is None:
            focus = box and clip_box(box, working_copy.width, working_copy.height)
            working_copy = replace(working_copy, focus=focus)
            [analysis] = self._analyser.analyse_images(collection.model, [working_copy], urgent=True)
            if with_signatures and not box:
                analysis = self._signature_service.add_query_signatures(collection, working_copy, analysis)
        return analysis, QueryVectors(
            image=quantise_vector(analysis.vector),
            signatures={name: quantise_vector(signature) for name, signature in analysis.signatures.items()},
            dominant_concepts=get_dominant_concepts(analysis.regions),
            has_focus=analysis.focus is not None,
            key=key,
        )

    def _propose_candidates(
        self, collection: Collection, analysis: Analysis, box: Box | None, vectors: QueryVectors
    ) -> tuple[list[Candidate], ConceptProposal, QueryVectors]:
        """Return the candidates that the tree accepts, its proposal, and `vectors` with the regions added."""
        if analysis.focus:
            box = clip_box(box or analysis.focus.region.box, analysis.width, analysis.height)
        classifiers = self._repositories.custom_concepts.get_classifiers(collection)
        candidates = list_candidates(analysis, box, classifiers)
        main_regions = get_main_regions(candidates)
        proposal = self._search.propose_concepts(collection, [r for r in main_regions if r.concept != OBJECT])
        candidates = [c for c in candidates if c.region.concept in (OBJECT, *proposal.concepts)]
        vectors = replace(
            vectors,
            candidates=tuple((c.region.concept, quantise_vector(c.region.vector)) for c in candidates),
            main_regions={region.concept: quantise_vector(region.vector) for region in main_regions},
            dominant_concepts=get_dominant_concepts([candidate.region for candidate in candidates]),
        )
        if not analysis.focus:
            vectors = describe_subject(vectors, analysis, candidates, collection.model)
        return candidates, proposal, vectors
