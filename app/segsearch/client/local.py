"""The client for a data directory or database, which runs the services in this process."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from io import BytesIO

from segsearch import schemas
from segsearch.bootstrap.embedded import open_embedded_services
from segsearch.client.base import Client, QueryInput, to_list
from segsearch.core.boxes import parse_box_or_point
from segsearch.core.metadata import Metadata, check_metadata
from segsearch.core.search_methods import Features
from segsearch.core.uploads import Upload
from segsearch.errors import SegsearchError
from segsearch.ingest.sync import SourceImage
from segsearch.services.concepts import list_labelled_boxes
from segsearch.services.container import Services
from segsearch.services.images import to_added_image, to_image_page, to_stored_image
from segsearch.services.search import QueryImage
from segsearch.services.search_responses import to_query_response, to_results_response
from segsearch.services.tagging import suggest_tags
from segsearch.services.thumbnail_urls import UrlSigner
from segsearch.settings import Settings

REBUILD_CHANGE_THRESHOLD = 2000
"""Number of images in one bulk add after which the index is rebuilt, so that later starts load faster."""


class LocalClient(Client):
    def __init__(self, settings: Settings, services: Services | None = None) -> None:
        """Open the embedded services, unless a server passes its own `services`."""
        super().__init__(settings)
        self._resources = ExitStack()
        self._services = services or self._resources.enter_context(open_embedded_services(settings))
        self._is_serving = services is not None
        self._url_signer = UrlSigner(self.collection)

    def list_images(
        self,
        *,
        limit: int | None = None,
        cursor: str | None = None,
        source: str = "",
        sha256: Sequence[str] = (),
    ) -> schemas.ImagePage:
        page = self._services.images.list_images(self.collection, limit, cursor, source, to_list(sha256))
        return to_image_page(page, self._url_signer)

    def get_image(self, image_id: str) -> schemas.StoredImage:
        return to_stored_image(self._services.images.get_image(self.collection, image_id), self._url_signer)

    def update_image(self, image_id: str, metadata: Metadata) -> schemas.StoredImage:
        check_metadata(metadata)
        record = self._services.images.update_image(self.collection, image_id, metadata)
        return to_stored_image(record, self._url_signer)

    def delete_image(self, image_id: str, *, source: str | None = None) -> None:
        self._services.images.delete_image(self.collection, image_id, source)

    def get_thumbnail(self, image_id: str, *, large: bool = False) -> bytes:
        return self._services.images.get_thumbnail(self.collection, image_id, large=large)

    def list_concepts(self) -> list[schemas.Concept]:
        return self._services.collections.list_concepts(self.collection)

    def delete_concept(self, name: str) -> None:
        self._services.concept_trainer.delete_concept(self.collection, name)

    def get_tree(self) -> schemas.Tree:
        return self._services.collections.summarise_tree(self.collection)

    def rebuild_tree(self) -> schemas.Tree:
        return self._services.collections.rebuild_tree(self.collection)

    def get_signatures(self) -> schemas.Signatures:
        return schemas.Signatures.model_validate(self._services.signature_service.get_status(self.collection))

    def list_collections(self) -> list[schemas.Collection]:
        return self._services.collections.list_collections()

    def create_collection(self, name: str) -> schemas.Collection:
        return self._services.collections.create_collection(name)

    def delete_collection(self, name: str) -> None:
        self._services.collections.delete_collection(name)

    def check_ready(self) -> None:
        self._services.check_ready()

    def close(self) -> None:
        self._resources.close()

    def _is_database_local(self) -> bool:
        return self._services.repositories.database.is_local()

    def _iter_source_images(self, source: str, hashes: Sequence[str]) -> Iterator[SourceImage]:
        cursor: str | None = ""
        while cursor is not None:
            page = self._services.images.list_images(
                self.collection, self._settings.max_page, cursor, source, hashes
            )
            for r in page.items:
                if r.source:
                    yield SourceImage(r.image_id, r.source, r.sha256, r.metadata, r.stamp)
            cursor = page.next_cursor

    def _add_uploads(self, uploads: Iterable[Upload]) -> Iterator[schemas.AddedImage | SegsearchError]:
        change_count = 0
        for outcome in self._services.ingest_pipeline.add_images(self.collection, uploads):
            if isinstance(outcome, SegsearchError):
                yield outcome
            else:
                change_count += outcome.status != "unchanged"
                yield to_added_image(outcome, self._url_signer)
        # A server rebuilds in the background, and a cluster puts new images in its existing sub-nodes.
        if change_count >= REBUILD_CHANGE_THRESHOLD and not (self._is_serving or self._settings.cluster_url):
            self.rebuild_tree()

    def _create_query(self, query_input: QueryInput) -> schemas.Query:
        box = parse_box_or_point(query_input.box, query_input.point)
        return to_query_response(
            self._services.search_service.create_query(self.collection, _get_query_image(query_input), box)
        )

    def _confirm_query(self, session_id: str, options: schemas.SearchOptions) -> schemas.Results:
        page = self._services.search_service.confirm_query(self.collection, session_id, options)
        return to_results_response(page, self._url_signer)

    def _give_feedback(self, session_id: str, feedback: schemas.Feedback) -> schemas.Results:
        page = self._services.search_service.apply_feedback(
            self.collection, session_id, feedback.relevant, feedback.irrelevant
        )
        return to_results_response(page, self._url_signer)

    def _search_images(self, query_input: QueryInput, options: schemas.SearchOptions) -> schemas.Results:
        has_image = query_input.content is not None or query_input.image_id is not None
        box = parse_box_or_point(query_input.box, query_input.point)
        page = self._services.search_service.search_images(
            self.collection, _get_query_image(query_input) if has_image else None, options, box
        )
        return to_results_response(page, self._url_signer)

    def _suggest_tags(self, query_input: QueryInput, options: schemas.TagOptions) -> list[schemas.Tag]:
        tags = suggest_tags(
            self._services.search_service, self.collection, _get_query_image(query_input), options
        )
        return [schemas.Tag.model_validate(tag) for tag in tags]

    def _create_preview(self, content: bytes) -> bytes:
        return self._services.analyser.decode_file(BytesIO(content), urgent=True).jpeg

    def _teach_concept(self, lesson: schemas.Lesson) -> schemas.Concept:
        boxes = list_labelled_boxes(lesson)
        name = self._services.concept_trainer.teach_concept(self.collection, lesson.name, boxes)
        return self._services.collections.get_concept(self.collection, name)

    def _set_signatures(self, features: schemas.Features) -> schemas.Signatures:
        """Also backfill the stored images, since no server may be running. Calling again resumes."""
        service = self._services.signature_service
        service.set_features(self.collection, Features(features.detector, features.descriptor))
        collection = self._services.repositories.collections.get(self.collection)
        sum(service.backfill_signatures(collection, self._settings.cores))
        return self.get_signatures()


def _get_query_image(query_input: QueryInput) -> QueryImage:
    return query_input.image_id if query_input.image_id is not None else BytesIO(query_input.content or b"")
