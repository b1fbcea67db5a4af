"""A temporary collection that uses the production code, isolated from the user's data."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from segsearch.bootstrap.embedded import open_embedded_services, open_index_store
from segsearch.core.types import Analysis, WorkingCopy
from segsearch.db.repositories.collections import DEFAULT_COLLECTION
from segsearch.db.repositories.images import ImageUpsert, PreparedImage
from segsearch.schemas import SearchOptions, TagOptions
from segsearch.search.base import ConceptProposal
from segsearch.services.container import Services
from segsearch.services.pagination import Result
from segsearch.services.tagging import suggest_tags
from segsearch.settings import Settings
from segsearch.tree.types import Tree


@dataclass(frozen=True)
class TemporaryCollection:
    services: Services
    paths: tuple[Path, ...]
    """An image's id is its index in this tuple."""
    tree: Tree | None

    def propose_concepts(self, query: Analysis) -> ConceptProposal:
        return self.services.search_service.create_query(DEFAULT_COLLECTION, query).proposal

    def suggest_tags(self, query: Analysis | str) -> set[str]:
        return {
            tag.tag
            for tag in suggest_tags(self.services.search_service, DEFAULT_COLLECTION, query, TagOptions())
        }

    def search_images(self, query: Analysis | None, options: SearchOptions) -> list[Path]:
        """Search without a confirmation, which would leak test labels to automatic concept selection."""
        page = self.services.search_service.search_images(DEFAULT_COLLECTION, query, options)
        return [self.get_path(result) for result in page.results]

    def get_path(self, result: Result) -> Path:
        return self.paths[int(result.record.image_id)]


@contextmanager
def open_temporary_collection(
    model_name: str,
    analyses: Mapping[Path, Analysis],
    *,
    with_tree: bool,
    tags: Mapping[Path, list[str]] | None = None,
    model_settings: Settings | None = None,
) -> Iterator[TemporaryCollection]:
    """Yield a collection of `analyses`. Unless `with_tree`, it has no sub-nodes and search is exhaustive.

    `model_settings` gives the device and weights for encoding text.
    """
    with TemporaryDirectory(prefix="segsearch-eval-") as directory:
        depth = max(len(analyses), 1000)
        # model_construct ignores environment variables, so this cannot open the user's database.
        settings = Settings.model_construct(
            data=Path(directory), model=model_name, max_page=depth, max_depth=depth
        )
        if model_settings:
            settings = settings.model_copy(
                update=model_settings.model_dump(include={"cores", "device", "weights"})
            )
        with open_embedded_services(settings) as services:
            # Search does not read working copies, so they are empty.
            images = [
                PreparedImage(
                    ImageUpsert(str(index), "", {TagOptions().field: tags[path]} if tags else None),
                    (WorkingCopy(b"", analysis.width, analysis.height), analysis),
                )
                for index, (path, analysis) in enumerate(analyses.items())
            ]
            repositories = services.repositories
            repositories.images.upsert_images(repositories.collections.get(DEFAULT_COLLECTION), images)
            tree = None
            if with_tree:
                # No queries run concurrently, so the index is built in this process.
                with open_index_store(settings, repositories) as index_store:
                    collection = index_store.build_index(repositories.collections.get(DEFAULT_COLLECTION))
                tree = repositories.trees.get(collection)
            yield TemporaryCollection(services, tuple(analyses), tree)
