from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import exc, func, select

from segsearch.core.region_vectors import WHOLE_IMAGE_KEY
from segsearch.db import tables
from segsearch.db.repositories import Repositories
from segsearch.db.repositories.concept_statistics import ConceptCounts
from segsearch.errors import Conflict, ModelMismatch, SegsearchError
from tests.support.processes import run_segsearch
from tests.support.synthetic import MODEL, insert_analyses, make_analysis, make_prepared_image

rng = np.random.default_rng(1)


def test_migrations_match_table_definitions(repositories):
    with repositories.database.connect() as connection:
        context = MigrationContext.configure(connection)
        assert compare_metadata(context, tables.schema) == []
        assert context.get_current_revision() == tables.SCHEMA_REVISION


def test_newer_schema_revision_is_rejected(repositories):
    with repositories.database.begin_write() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = 'later'")
    with pytest.raises(SegsearchError, match="newer segsearch"):
        Repositories(repositories.database.url)


def test_failed_transaction_is_rolled_back(repositories):
    invalid_image = make_prepared_image("b", make_analysis(rng))
    invalid_image.content[1].analysis["labels"] = None
    with pytest.raises(exc.IntegrityError):
        repositories.images.upsert_images(
            repositories.collections.get("default"),
            [make_prepared_image("a", make_analysis(rng)), invalid_image],
        )
    collection = repositories.collections.get("default")
    assert (repositories.images.count_images(collection), collection.version) == (0, 0)


def test_batch_with_repeated_id_is_applied_sequentially(repositories):
    def make_image_version(sha256, concept, **upsert_fields):
        return make_prepared_image("a", make_analysis(rng, [concept]), sha256=sha256, **upsert_fields)

    prepared_images = [
        make_image_version("1", "cat", metadata={"shop": "north"}),
        make_prepared_image("b", make_analysis(rng, ["sky"])),
        make_image_version("1", "cat"),
        make_image_version("2", "dog"),
        make_image_version("2", "dog", replace=True),
    ]
    added_result, _, unchanged_result, conflict_error, updated_result = repositories.images.upsert_images(
        repositories.collections.get("default"), prepared_images
    )

    assert [
        (s.status, s.record.key, s.record.concepts) for s in (added_result, unchanged_result, updated_result)
    ] == [
        ("added", 1, ["cat"]),
        ("unchanged", 1, ["cat"]),
        ("updated", 4, ["dog"]),
    ]
    assert isinstance(conflict_error, Conflict)
    assert updated_result.record.metadata == {"shop": "north"}
    assert repositories.collections.get("default").version == 4


def test_analysis_round_trips(repositories):
    expected = make_analysis(rng, ["cat", "sky"])
    insert_analyses(repositories, {"a": expected})

    actual = repositories.analyses.get(repositories.collections.get("default"), 1)

    assert [(r.concept, r.confidence, r.box) for r in actual.regions] == [
        (r.concept, r.confidence, r.box) for r in expected.regions
    ]
    assert (
        min(actual.vector @ expected.vector, actual.regions[1].vector @ expected.regions[1].vector) > 0.9999
    )
    assert np.array_equal(actual.labels, expected.labels)


def test_image_deletion_removes_dependent_rows(repositories):
    insert_analyses(repositories, {"a": make_analysis(rng, ["cat"])}, lambda _: {"shop": "north"})
    repositories.images.delete(repositories.collections.get("default"), "a")

    with repositories.database.connect() as connection:
        for table in tables.working_copies, tables.analyses, tables.regions, tables.attributes:
            assert connection.scalar(select(func.count()).select_from(table)) == 0


def test_incremental_reader_sees_every_concurrent_write(repositories):
    analyses = {str(index): make_analysis(rng) for index in range(60)}
    keys, version = [], 0
    with ThreadPoolExecutor(6) as pool:
        futures = [
            pool.submit(insert_analyses, repositories, {image_id: image_analysis})
            for image_id, image_analysis in analyses.items()
        ]
        while version < len(analyses) and not any(future.done() and future.exception() for future in futures):
            collection = repositories.collections.get("default")
            if regions_by_concept := repositories.analyses.get_changes(collection, version).added:
                keys += regions_by_concept[WHOLE_IMAGE_KEY].keys.tolist()
            version = collection.version
    assert keys == list(range(1, 61))


def test_write_after_model_change_raises_model_mismatch(repositories):
    stale_collection = repositories.collections.get("default")
    assert repositories.models.set_model_if_empty(replace(MODEL, id="another"))
    with pytest.raises(ModelMismatch):
        repositories.images.upsert_images(stale_collection, [make_prepared_image("a", make_analysis(rng))])


def test_model_cannot_be_replaced_when_images_exist(repositories):
    insert_analyses(repositories, {"a": make_analysis(rng)})
    assert repositories.models.set_model_if_empty(MODEL)
    assert not repositories.models.set_model_if_empty(replace(MODEL, id="another"))


@pytest.mark.parametrize("repositories", ["sqlite"], indirect=True)
def test_mismatched_model_setting_does_not_block_backup_or_key_revocation(repositories, tmp_path):
    insert_analyses(repositories, {"a": make_analysis(rng)})
    secret = repositories.api_keys.create("read", None, 5)
    variables = {"SEGSEARCH_DATABASE_URL": repositories.database.url, "SEGSEARCH_MODEL": "resnet50"}
    run_segsearch("backup", tmp_path / "backup", variables=variables)
    run_segsearch("keys", "revoke", secret, variables=variables)
    assert repositories.api_keys.find_by_secret(secret) is None


def test_concept_counts_accumulate(repositories):
    collection = repositories.collections.get("default")
    for increments in (
        {"cat": ConceptCounts(2, 1)},
        {},
        {"cat": ConceptCounts(3, 0), "dog": ConceptCounts(1, 1)},
    ):
        repositories.concept_statistics.increment_counts(collection, increments)
    assert repositories.concept_statistics.get_counts(collection) == {"cat": (5, 1), "dog": (1, 1)}


def test_unpinned_weights_are_recorded_at_first_use(repositories):
    first, second = (replace(make_analysis(rng), weights_sha256=sha256) for sha256 in ("first", "second"))
    insert_analyses(repositories, {"a": first, "b": first})
    collection = repositories.collections.get("default")
    assert collection.model.weights_sha256 == "first"
    with pytest.raises(ModelMismatch, match="SHA-256 second"):
        insert_analyses(repositories, {"c": second})

    new_model = replace(MODEL, id="new")
    repositories.models.add_analyses(collection, new_model, {1: replace(second, model="new")})
    with pytest.raises(ModelMismatch, match="SHA-256 first"):
        repositories.models.add_analyses(collection, new_model, {2: replace(first, model="new")})
    repositories.models.delete_other_model_data(collection)
    repositories.models.delete_unused_models()
    repositories.models.add_analyses(collection, new_model, {2: replace(first, model="new")})
