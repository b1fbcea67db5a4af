"""All repositories, sharing one database."""

from segsearch.db.database import Database
from segsearch.db.repositories.analyses import AnalysisRepository
from segsearch.db.repositories.api_keys import ApiKeyRepository
from segsearch.db.repositories.cluster_layouts import ClusterLayoutRepository
from segsearch.db.repositories.collection_lifecycle import CollectionRepository
from segsearch.db.repositories.concept_statistics import ConceptStatisticsRepository
from segsearch.db.repositories.custom_concepts import CustomConceptRepository
from segsearch.db.repositories.history import HistoryRepository
from segsearch.db.repositories.images import ImageRepository
from segsearch.db.repositories.models import ModelRepository
from segsearch.db.repositories.regions import RegionRepository
from segsearch.db.repositories.signatures import SignatureRepository
from segsearch.db.repositories.trees import TreeRepository


class Repositories:
    def __init__(self, url: str) -> None:
        self.database = Database(url)
        self.collections = CollectionRepository(self.database)
        self.history = HistoryRepository(self.database)
        self.images = ImageRepository(self.database)
        self.analyses = AnalysisRepository(self.database)
        self.signatures = SignatureRepository(self.database)
        self.trees = TreeRepository(self.database)
        self.regions = RegionRepository(self.database)
        self.cluster_layouts = ClusterLayoutRepository(self.database)
        self.models = ModelRepository(self.database)
        self.custom_concepts = CustomConceptRepository(self.database)
        self.concept_statistics = ConceptStatisticsRepository(self.database)
        self.api_keys = ApiKeyRepository(self.database)

    def close(self) -> None:
        self.database.close()
