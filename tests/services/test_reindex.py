from contextlib import closing
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from sqlalchemy import select

from segsearch.bootstrap.embedded import open_embedded_services
from segsearch.db.database import make_sqlite_url
from segsearch.db.repositories import Repositories
from segsearch.db.tables import analyses
from segsearch.errors import NotFound, UnreadablePhoto
from segsearch.schemas import SearchOptions
from segsearch.services.reindex import Reindexer
from segsearch.settings import Settings
from tests.support.synthetic import MODEL, insert_analyses, make_analysis

rng = np.random.default_rng(6)
NEW_MODEL = replace(MODEL, name="new", id="new-1")


class FakeDogInference:
    """Fake inference that labels every image "dog", so that a reindex can be stopped at a chosen point."""

    def analyse_images(self, model, working_copies, urgent):
        return [make_analysis(np.random.default_rng(0), ["dog"], model) for _ in working_copies]


def test_old_model_stays_active_until_resumed_reindex_completes(tmp_path):
    with closing(Repositories(make_sqlite_url(tmp_path / "segsearch.db"))) as repositories:
        repositories.collections.create("default", MODEL)
        insert_analyses(repositories, {str(index): make_analysis(rng, ["cat"]) for index in range(40)})

    with open_embedded_services(Settings(data=tmp_path)) as services:

        def add_image_before_switch(_):
            insert_analyses(services.repositories, {"late": make_analysis(rng, ["cat"])})

        reindexer = Reindexer(
            services.repositories, FakeDogInference(), add_image_before_switch, NEW_MODEL, Settings(cores=1)
        )
        session_id = services.search_service.create_query("default", "0").session_id
        assert sum(islice(reindexer.run(), 2)) == 16
        services.images.delete_image("default", "39")

        assert reindexer.count_pending_images() == 23
        options = SearchOptions(concepts=["cat"], strict=True, limit=99)
        assert len(services.search_service.confirm_query("default", session_id, options).results) == 38

        assert sum(reindexer.run()) == 24
        counts = {item.concept: item.images for item in services.collections.list_concepts("default")}
        assert (counts["cat"], counts["dog"]) == (0, 40)
        with pytest.raises(NotFound):
            services.search_service.confirm_query("default", session_id, SearchOptions())
        with services.repositories.database.connect() as connection:
            assert set(connection.scalars(select(analyses.c.model))) == {NEW_MODEL.id}


def test_reindex_error_names_failing_image(tmp_path):
    class FailingInference(FakeDogInference):
        def analyse_images(self, model, working_copies, urgent):
            return [*super().analyse_images(model, working_copies[1:], urgent), UnreadablePhoto("Cause.")]

    with closing(Repositories(make_sqlite_url(tmp_path / "segsearch.db"))) as repositories:
        repositories.collections.create("default", MODEL)
        insert_analyses(repositories, {name: make_analysis(rng) for name in ("good.jpg", "bad.jpg")})
        reindexer = Reindexer(repositories, FailingInference(), lambda _: None, NEW_MODEL, Settings(cores=1))
        with pytest.raises(UnreadablePhoto, match=r"'bad\.jpg' in collection 'default' failed: Cause"):
            sum(reindexer.run())


@pytest.mark.parametrize("stage", ["analysis", "index build"])
@pytest.mark.parametrize("is_recreated", [False, True])
def test_reindex_continues_after_collection_is_deleted(tmp_path, stage, is_recreated):
    with closing(Repositories(make_sqlite_url(tmp_path / "segsearch.db"))) as repositories:
        for name in "default", "archive":
            archive = repositories.collections.create(name, MODEL)
            insert_analyses(repositories, {str(n): make_analysis(rng) for n in range(20)}, collection=name)

        def delete_archive():
            repositories.collections.delete("archive")
            if is_recreated:
                repositories.collections.create("archive")

        def build_index(collection):
            if stage == "index build" and collection.id == archive.id:
                delete_archive()

        batches = Reindexer(repositories, FakeDogInference(), build_index, NEW_MODEL, Settings(cores=1)).run()
        next(batches)
        if stage == "analysis":
            delete_archive()
        sum(batches)

        assert [c.model.id for c in repositories.collections.list_all()] == [NEW_MODEL.id] * (
            1 + is_recreated
        )
