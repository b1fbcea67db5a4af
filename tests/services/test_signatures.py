import shutil
import sys
from dataclasses import replace
from io import BytesIO

import pytest

from segsearch.bootstrap.embedded import open_embedded_services
from segsearch.core.search_methods import Features
from segsearch.core.uploads import Upload
from segsearch.db.backup import create_backup, restore_backup
from segsearch.db.repositories.images import ImageUpsert, PreparedImage
from segsearch.errors import InvalidRequest
from segsearch.schemas import SearchOptions
from segsearch.services import signatures
from segsearch.services.reindex import Reindexer
from segsearch.settings import Settings
from tests.support import sample_images
from tests.support.processes import run_segsearch

IMAGE_NAMES = ["cat", "coffee", "motorcycle", "motorcycle-again", "rocket"]
FAST_HOG_FEATURES = Features("fast", "hog")


@pytest.fixture(scope="module")
def template_data_directory(tmp_path_factory):
    with open_embedded_services(Settings(data=tmp_path_factory.mktemp("added"), cores=1)) as services:
        for name in IMAGE_NAMES:
            services.ingest_pipeline.add_image(
                "default", Upload(BytesIO(sample_images.make_jpeg(name)), name)
            )
        return services.settings.data


@pytest.fixture
def settings(template_data_directory, tmp_path):
    return Settings(data=shutil.copytree(template_data_directory, tmp_path / "data"), cores=1)


@pytest.fixture
def services(settings):
    with open_embedded_services(settings) as services:
        yield services


def search_by_signature(services, **options):
    return services.search_service.search_images(
        "default", "motorcycle", SearchOptions(method="bosw", **options)
    )


def get_scores(services):
    return {result.record.image_id: result.score for result in search_by_signature(services).results}


def iter_backfill(services):
    return services.signature_service.backfill_signatures(services.repositories.collections.get("default"))


def test_default_signatures_stay_active_until_resumed_backfill_completes(settings, monkeypatch):
    monkeypatch.setattr(signatures, "BACKFILL_BATCH_SIZE", 2)
    with open_embedded_services(settings) as services:
        default_scores, cursor = get_scores(services), search_by_signature(services, limit=1).next_cursor
        assert services.signature_service.set_features("default", FAST_HOG_FEATURES).pending == 5
        assert next(iter_backfill(services)) == 2
        assert get_scores(services) == default_scores

    with open_embedded_services(settings) as services:
        assert services.signature_service.set_features("default", FAST_HOG_FEATURES).pending == 3
        assert sum(iter_backfill(services)) == 3

        assert get_scores(services).keys() == default_scores.keys()
        assert not get_scores(services).items() & default_scores.items()
        with pytest.raises(InvalidRequest, match="another search"):
            search_by_signature(services, cursor=cursor)


def test_image_in_flight_during_feature_change_is_searchable(services):
    services.signature_service.set_features("default", FAST_HOG_FEATURES)
    sum(iter_backfill(services))
    get_scores(services)
    repositories, collection = services.repositories, services.repositories.collections.get("default")
    key = repositories.images.get(collection, "motorcycle").key
    unsigned_content = (
        repositories.images.get_working_copies(collection, [key])[key],
        repositories.analyses.get(collection, key),
    )

    repositories.images.upsert_images(
        collection, [PreparedImage(ImageUpsert("late", "late"), unsigned_content)]
    )

    assert get_scores(services)["late"] == 1


def test_features_and_signatures_survive_backup_and_restore(services, tmp_path):
    output = run_segsearch("signatures", "--descriptor", "hog", "--data", services.settings.data).stdout
    assert output == "detector corners, descriptor hog\n"
    create_backup(services.repositories.database, tmp_path / "backup")

    with open_embedded_services(Settings(data=tmp_path / "restored")) as restored_services:
        restore_backup(restored_services.repositories.database, tmp_path / "backup")
        assert get_scores(restored_services) == get_scores(services)


def test_signatures_are_backfilled_again_after_model_change(services):
    default_scores = get_scores(services)
    services.signature_service.set_features("default", FAST_HOG_FEATURES)
    sum(iter_backfill(services))
    opencv_scores, old_model = get_scores(services), services.repositories.collections.get("default").model

    class ModelAliasInference:
        def analyse_images(self, model, working_copies, urgent):
            return [
                replace(a, model=model.id)
                for a in services.inference.analyse_images(old_model, working_copies, urgent=urgent)
            ]

    sum(
        Reindexer(
            services.repositories,
            ModelAliasInference(),
            id,
            replace(old_model, id="other"),
            services.settings,
        ).run()
    )

    assert get_scores(services) == default_scores
    assert sum(iter_backfill(services)) == 5
    assert get_scores(services) == opencv_scores


def test_missing_opencv_error_names_extra_and_keeps_features(services, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    monkeypatch.delitem(sys.modules, "segsearch.vision.opencv_signatures", raising=False)

    with pytest.raises(InvalidRequest, match="`opencv` extra"):
        services.signature_service.set_features("default", FAST_HOG_FEATURES)

    assert services.signature_service.set_features("default", Features()).serves
    assert len(get_scores(services)) == 4
