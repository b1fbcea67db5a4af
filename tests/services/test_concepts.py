"""Custom concepts across a backup, a model change, and image additions and deletions."""

import json
from contextlib import closing
from dataclasses import replace
from io import BytesIO

import pytest

from segsearch.bootstrap.embedded import open_embedded_services
from segsearch.core.linear_classifier import MIN_BACKGROUND_COUNT
from segsearch.core.uploads import Upload
from segsearch.db.backup import create_backup, restore_backup
from segsearch.db.database import Database, make_sqlite_url
from segsearch.db.repositories.collections import update_collection
from segsearch.errors import Conflict, NotFound
from segsearch.schemas import SearchOptions
from segsearch.services.concepts import LabelledBox
from segsearch.services.reindex import Reindexer
from segsearch.settings import Settings
from segsearch.vision.registry import get_model_info
from tests.support import sample_images
from tests.support.synthetic import insert_analyses


def find_images_with_concept(services):
    return {
        r.record.image_id
        for r in services.search_service.search_images(
            "default", None, SearchOptions(concepts=["moggy"])
        ).results
    }


def test_custom_concept_survives_example_deletion_restore_and_reindex(tmp_path):
    with open_embedded_services(Settings(data=tmp_path / "first")) as services:
        for file in sample_images.write_images(
            tmp_path / "images", ["cat", "astronaut-and-cat", "motorcycle"]
        ).iterdir():
            services.ingest_pipeline.add_image("default", Upload(file, file.stem))
        services.concept_trainer.teach_concept("default", "Moggy", [LabelledBox("cat")])
        services.images.delete_image("default", "cat")
        create_backup(services.repositories.database, tmp_path / "backup")
    (tmp_path / "second").mkdir()
    with closing(Database(make_sqlite_url(tmp_path / "second" / "segsearch.db"))) as database:
        restore_backup(database, tmp_path / "backup")
    manifest = {"segmenter": "dinov2-small", "vectors": {"kind": "pooled", "backbone": "dinov2-small"}}
    (tmp_path / "model.json").write_text(json.dumps(manifest))
    new_model = get_model_info(str(tmp_path))

    with open_embedded_services(Settings(data=tmp_path / "second")) as services:
        assert find_images_with_concept(services) == {"astronaut-and-cat"}
        dependencies = services.repositories, services.inference, lambda _: None
        with pytest.raises(Conflict, match="moggy"):
            list(Reindexer(*dependencies, replace(new_model, concepts=("moggy",)), services.settings).run())

        list(Reindexer(*dependencies, new_model, services.settings).run())

        services.ingest_pipeline.add_image("default", Upload(tmp_path / "images" / "cat.jpg", "again"))
        assert services.repositories.collections.get("default").model == new_model
        assert find_images_with_concept(services) == {"astronaut-and-cat", "again"}


def test_classifier_is_independent_of_collection_version(tmp_path):
    with open_embedded_services(Settings(data=tmp_path)) as services:
        repositories = services.repositories
        services.ingest_pipeline.add_image("default", Upload(BytesIO(sample_images.make_jpeg("cat")), "cat"))
        cat_analysis = services.search_service.create_query("default", "cat").analysis
        insert_analyses(repositories, dict.fromkeys(map(str, range(MIN_BACKGROUND_COUNT)), cat_analysis))
        services.concept_trainer.teach_concept("default", "before", [LabelledBox("cat")])
        with repositories.database.begin_write() as connection:
            update_collection(connection, repositories.collections.get("default"), version=100_000)
        services.concept_trainer.teach_concept("default", "after", [LabelledBox("cat")])
        classifiers = repositories.custom_concepts.get_classifiers(repositories.collections.get("default"))
    assert classifiers["after"].bias == classifiers["before"].bias


def test_teach_looks_up_id_longer_than_max_id_length(tmp_path):
    with (
        open_embedded_services(Settings(data=tmp_path, max_id_length=3)) as services,
        pytest.raises(NotFound, match="long-id"),
    ):
        services.concept_trainer.teach_concept("default", "moggy", [LabelledBox("long-id")])
