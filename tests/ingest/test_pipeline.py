import os
from io import BytesIO
from itertools import count, islice

import pytest

import segsearch
from segsearch.bootstrap.embedded import open_embedded_services
from segsearch.core.uploads import Upload
from segsearch.errors import InvalidRequest
from segsearch.settings import Settings
from tests.support.sample_images import make_blank_png, make_jpeg


def test_add_images_streams_unbounded_input_and_times_each_stage(tmp_path):
    uploads = (Upload(BytesIO(make_blank_png()), "same") for _ in count())
    with open_embedded_services(Settings(data=tmp_path, cores=1)) as services:
        services.ingest_pipeline.add_image("default", next(uploads))
        outcomes = services.ingest_pipeline.add_images("default", uploads)
        assert {outcome.status for outcome in islice(outcomes, 100)} == {"unchanged"}
        outcomes.close()
        stages = ["skip_unchanged", "decode_images", "analyse_images", "encode_rows", "commit_batch"]
        assert list(services.ingest_pipeline.stage_seconds) == stages


def test_add_continues_with_new_model_when_reindex_ends_before_commit(tmp_path, monkeypatch):
    with open_embedded_services(Settings(data=tmp_path)) as services, segsearch.connect(tmp_path) as client:
        images = services.repositories.images
        upsert_images = images.upsert_images

        def reindex_then_upsert(*arguments):
            monkeypatch.undo()
            client.admin.reindex("resnet50")
            return upsert_images(*arguments)

        monkeypatch.setattr(images, "upsert_images", reindex_then_upsert)
        [outcome] = services.ingest_pipeline.add_images("default", [Upload(BytesIO(make_jpeg("cat")), "cat")])

        assert (outcome.status, client.list_collections()[0].model) == ("added", "resnet50")
        assert "cat" in client.get_image("cat").concepts


def test_lowered_limits_leave_stored_images_listable_and_deletable(tmp_path):
    with segsearch.connect(tmp_path) as client:
        client.add_images(
            {"image": make_blank_png(), "image_id": name} for name in ("long id 1", "long id 2")
        )
    with segsearch.connect(tmp_path, max_id_length=3, max_page=1) as client:
        with pytest.raises(InvalidRequest, match="1 to 3 characters"):
            client.add_image(make_blank_png(), "long id 3")
        for image in list(client.iter_images()):
            client.delete_image(image.image_id)
        assert client.list_images().total == 0


def test_listing_by_source_counts_only_for_first_page(tmp_path, monkeypatch):
    with open_embedded_services(Settings(data=tmp_path)) as services:
        uploads = [Upload(BytesIO(make_blank_png()), name, source=f"ab/{name}") for name in "abc"]
        list(services.ingest_pipeline.add_images("default", uploads))
        page = services.images.list_images("default", 1, None, "ab")
        monkeypatch.setattr(services.repositories.images, "count_images", None)
        assert services.images.list_images("default", 1, page.next_cursor, "ab").total == 3


def test_image_deleted_after_planning_is_not_added_again(tmp_path):
    (directory := tmp_path / "images").mkdir()
    (directory / "a.png").write_bytes(make_blank_png())
    with segsearch.connect(tmp_path / "data") as client:
        client.add_directory(directory)
        os.utime(directory / "a.png", (0, 0))
        plan = client.plan_import(files := client.find_files([directory]), skip_deleted=True)
        client.delete_image("images/a.png")
        assert [event.status for event in client.run_import(files, plan)] == ["left deleted"]
