"""The service container, built from a deployment's inference, session and search backends."""

from segsearch.core.types import Analysis, WorkingCopy
from segsearch.db.repositories import Repositories
from segsearch.db.repositories.collections import Collection
from segsearch.inference.base import Inference
from segsearch.ingest.image_analyser import ImageAnalyser
from segsearch.ingest.pipeline import IngestPipeline
from segsearch.search.base import Search
from segsearch.services.collections import CollectionService
from segsearch.services.concepts import ConceptTrainer
from segsearch.services.images import ImageService
from segsearch.services.search import SearchService
from segsearch.services.sessions import SessionStore
from segsearch.services.signatures import SignatureService, add_signatures
from segsearch.settings import Settings


class Services:
    def __init__(
        self,
        settings: Settings,
        repositories: Repositories,
        inference: Inference,
        sessions: SessionStore,
        search: Search,
    ) -> None:
        self.settings = settings
        self.repositories = repositories
        self.inference = inference
        self.search = search
        self.analyser = analyser = ImageAnalyser(inference, settings)
        self.ingest_pipeline = IngestPipeline(repositories, analyser, self._add_signatures, settings)
        self.images = ImageService(repositories, settings)
        self.collections = CollectionService(repositories.collections, self.images, search)
        self.signature_service = SignatureService(repositories)
        self.search_service = SearchService(
            repositories, analyser, inference, sessions, search, self.signature_service, settings
        )
        self.concept_trainer = ConceptTrainer(repositories, analyser, settings)

    def check_ready(self) -> None:
        """Raise `Unavailable` unless the database, search and inference are all ready."""
        self.repositories.database.check_ready()
        self.search.check_ready()
        self.inference.check_ready()

    def close(self) -> None:
        self.signature_service.close()
        self.search_service.concept_selector.flush_counts()

    def _add_signatures(
        self, collection: Collection, working_copy: WorkingCopy, analysis: Analysis
    ) -> Analysis:
        state = self.repositories.signatures.get_backfill_state(collection)
        return add_signatures(state, collection, working_copy, analysis)
