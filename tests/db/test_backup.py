from contextlib import closing

import numpy as np
import pytest

from segsearch.core.metadata import parse_filter
from segsearch.db.backup import create_backup, restore_backup
from segsearch.db.database import make_sqlite_url
from segsearch.db.repositories import Repositories
from segsearch.errors import Conflict, InvalidRequest
from tests.support.synthetic import MODEL, insert_analyses, make_analysis

rng = np.random.default_rng(2)


@pytest.fixture
def other_repositories(tmp_path):
    with closing(Repositories(make_sqlite_url(tmp_path / "other.db"))) as repositories:
        repositories.collections.create("default", MODEL)
        yield repositories


@pytest.mark.parametrize("repositories", ["sqlite", "postgres", "pgbouncer"], indirect=True)
@pytest.mark.parametrize("direction", ["out", "in"])
def test_restore_copies_all_data(repositories, other_repositories, tmp_path, direction):
    source, target = (
        (repositories, other_repositories) if direction == "out" else (other_repositories, repositories)
    )
    source.collections.create("shop")
    insert_analyses(
        source, {f"é/{n}": make_analysis(rng) for n in range(600)}, lambda name: {"name": name}, "shop"
    )
    source.images.delete(source.collections.get("shop"), "é/3")
    source_key, target_key = (
        source.api_keys.create("read", "shop", 5),
        target.api_keys.create("admin", None, 5),
    )

    create_backup(source.database, tmp_path / "backup")
    restore_backup(target.database, tmp_path / "backup")

    def read_contents(instance):
        collection = instance.collections.get("shop")
        vectors = {
            concept: region_vectors.get_vectors(slice(None)).tobytes()
            for concept, region_vectors in instance.analyses.get_changes(collection, 0).added.items()
        }
        matching_keys = instance.images.find_matching_keys(
            collection, *parse_filter({"name": "é/7"})
        ).tolist()
        return (
            collection.version,
            instance.images.list_records(collection, "", 1000),
            instance.images.get_jpeg(collection, "é/7"),
            vectors,
            matching_keys,
        )

    assert read_contents(target) == read_contents(source)
    assert (
        target.api_keys.find_by_secret(source_key).collection,
        target.api_keys.find_by_secret(target_key).scope,
    ) == ("shop", "admin")


def test_restore_invalidates_key_of_replaced_empty_collection(repositories, other_repositories, tmp_path):
    for instance in repositories, other_repositories:
        instance.collections.create("shop")
    key = repositories.api_keys.create("read", "shop", 5)
    create_backup(other_repositories.database, tmp_path / "backup")
    restore_backup(repositories.database, tmp_path / "backup")
    assert repositories.api_keys.find_by_secret(key) is None


def test_restore_raises_conflict_if_images_exist(repositories, other_repositories, tmp_path):
    create_backup(other_repositories.database, tmp_path / "backup")
    insert_analyses(repositories, {"a": make_analysis(rng)})
    with pytest.raises(Conflict):
        restore_backup(repositories.database, tmp_path / "backup")
    assert repositories.images.count_images(repositories.collections.get("default")) == 1


@pytest.mark.parametrize(
    "corrupt_bytes", [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: b"text" * 999]
)
def test_corrupt_backup_is_rejected_without_changes(
    repositories, other_repositories, tmp_path, corrupt_bytes
):
    insert_analyses(other_repositories, {str(n): make_analysis(rng) for n in range(200)})
    create_backup(other_repositories.database, file := tmp_path / "backup")
    file.write_bytes(corrupt_bytes(file.read_bytes()))
    collections_before = repositories.collections.list_all()

    with pytest.raises(InvalidRequest, match="damaged"):
        restore_backup(repositories.database, file)
    assert repositories.collections.list_all() == collections_before
