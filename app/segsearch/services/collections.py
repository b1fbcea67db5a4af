"""Creation and deletion of collections, and each collection's vocabulary and tree."""

from pathlib import PurePath

from segsearch import schemas
from segsearch.core.types import OBJECT
from segsearch.db.repositories.collection_lifecycle import CollectionRepository
from segsearch.db.repositories.collections import Collection
from segsearch.search.base import Search
from segsearch.services.images import ImageService


class CollectionService:
    def __init__(self, collections: CollectionRepository, images: ImageService, search: Search) -> None:
        self._collections = collections
        self._images = images
        self._search = search

    def list_collections(self, only_name: str | None = None) -> list[schemas.Collection]:
        return [self._to_schema(c) for c in self._collections.list_all() if only_name in (None, c.name)]

    def create_collection(self, name: str) -> schemas.Collection:
        return self._to_schema(self._collections.create(name))

    def delete_collection(self, name: str) -> None:
        self._collections.delete(name)

    def list_concepts(self, collection_name: str) -> list[schemas.Concept]:
        collection = self._collections.get(collection_name)
        counts = {node.concepts: node.images for node in self._search.summarise_tree(collection).nodes}
        return [
            schemas.Concept(concept=name, images=counts.get((name,), 0), taught=name in collection.taught)
            for name in sorted(set(collection.concepts) - {OBJECT})
        ]

    def get_concept(self, collection_name: str, name: str) -> schemas.Concept:
        """Return the taught concept `name`, with no images if it was deleted concurrently."""
        matches = (concept for concept in self.list_concepts(collection_name) if concept.concept == name)
        return next(matches, schemas.Concept(concept=name, images=0, taught=True))

    def summarise_tree(self, collection_name: str) -> schemas.Tree:
        collection = self._collections.get(collection_name)
        return schemas.Tree.model_validate(self._search.summarise_tree(collection))

    def rebuild_tree(self, collection_name: str) -> schemas.Tree:
        return schemas.Tree.model_validate(self._search.rebuild_tree(self._collections.get(collection_name)))

    def _to_schema(self, collection: Collection) -> schemas.Collection:
        # Do not expose the server's model directory path to clients.
        model_name = PurePath(collection.model.name).name
        image_count = self._images.count_images(collection)
        return schemas.Collection(name=collection.name, model=model_name, images=image_count)
