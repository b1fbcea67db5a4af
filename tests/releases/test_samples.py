"""This version opens the data written by every release, even if the model has changed since."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from segsearch.bootstrap.embedded import open_embedded_services, open_index_store
from segsearch.cli import maintenance
from segsearch.core.search_methods import SIGNATURES
from segsearch.core.uploads import Upload
from segsearch.errors import ModelMismatch
from segsearch.schemas import SearchOptions
from segsearch.settings import Settings
from segsearch.vision import registry
from tests.releases.sample import CURRENT_SAMPLE_PATH, SAMPLE_DIRECTORY, collect_contents, make_small_jpeg


@pytest.fixture(params=sorted(SAMPLE_DIRECTORY.glob("*.zip")), ids=lambda file: file.stem)
def release_contents(request, tmp_path):
    shutil.unpack_archive(request.param, tmp_path)
    return json.loads((tmp_path / "contents.json").read_text())


def search_image_ids(services, collection, query_image, *concepts, **options):
    page = services.search_service.search_images(
        collection, query_image, SearchOptions(concepts=concepts, **options)
    )
    return [result.record.image_id for result in page.results]


def check_searches(services):
    assert search_image_ids(services, "default", "pets/été cat.jpg", "cat") == ["both"]
    assert search_image_ids(services, "default", None, "person", filter={"price": {"gt": 10}}) == [
        "later than the tree"
    ]
    assert sorted(search_image_ids(services, "shop", None, "espresso")) == ["00417", "00418"]
    for method in "regions", "whole", *SIGNATURES:
        assert search_image_ids(services, "shop", "00417", method=method) == ["00418", "9"]


def test_current_sample_has_row_in_every_table(tmp_path):
    shutil.unpack_archive(CURRENT_SAMPLE_PATH, tmp_path)
    with closing(sqlite3.connect(tmp_path / "data" / "segsearch.db")) as database:
        tables = database.execute(
            "SELECT name FROM sqlite_schema WHERE type = 'table' ORDER BY name"
        ).fetchall()
        empty_tables = [
            name for (name,) in tables if not database.execute(f"SELECT 1 FROM {name}").fetchone()
        ]
    assert empty_tables == ["placements"]  # Only Postgres has cluster layouts.


def test_released_data_directory_opens_unchanged(release_contents, tmp_path, caplog):
    with open_embedded_services(Settings(data=tmp_path / "data")) as services:
        assert collect_contents(services, release_contents["secrets"]) == release_contents
        check_searches(services)
    assert "damaged" not in caplog.text


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_released_backup_restores_unchanged(release_contents, tmp_path, database, request, monkeypatch):
    if database == "postgres":
        monkeypatch.setenv("SEGSEARCH_DATABASE_URL", request.getfixturevalue("postgres").create_database())
    maintenance.restore_backup(tmp_path / "backup", tmp_path / "new")

    with open_embedded_services(Settings(data=tmp_path / "new")) as services:
        # Backups omit indexes, so build them as a server does.
        with open_index_store(services.settings, services.repositories) as index_store:
            for collection in services.repositories.collections.list_all():
                index_store.build_index(collection, keep_tree=True)
        assert collect_contents(services, release_contents["secrets"]) == release_contents
        check_searches(services)


def test_add_raises_model_mismatch_until_reindex(release_contents, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(registry, "PIPELINE_VERSION", registry.PIPELINE_VERSION + 1)
    with open_embedded_services(Settings(data=tmp_path / "data")) as services:
        model = services.repositories.collections.get("default").model.name
    reindex_command = f"segsearch reindex --model {model}"

    with open_embedded_services(Settings(data=tmp_path / "data", model=model), serving=True) as services:
        assert reindex_command in caplog.text
        check_searches(services)
        with pytest.raises(ModelMismatch, match=reindex_command):
            services.ingest_pipeline.add_image("default", Upload(make_small_jpeg("rocket"), "new"))

        maintenance.reindex_images(model, tmp_path / "data")

        assert collect_contents(services, release_contents["secrets"])["gave"] == release_contents["gave"]
        check_searches(services)
        services.ingest_pipeline.add_image("default", Upload(make_small_jpeg("rocket"), "new"))
        assert search_image_ids(services, "default", make_small_jpeg("rocket", 5))[0] == "new"
