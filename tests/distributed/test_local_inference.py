"""Scheduling, timeouts and error isolation of in-process inference."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from segsearch.core.types import Analysis, WorkingCopy
from segsearch.errors import ModelUnavailable, Unavailable, UnreadablePhoto
from segsearch.imaging.working_copy import create_working_copy
from segsearch.inference import local
from segsearch.vision.registry import get_model_info
from tests.distributed.fake_inference import MODEL, FakeModel, create_inference, make_working_copies
from tests.support.processes import wait_until
from tests.support.sample_images import make_jpeg


def analyse_images(inference, *contents, urgent=False):
    return inference.analyse_images(MODEL, make_working_copies(*contents), urgent=urgent)


@pytest.mark.parametrize(
    ("max_delay_seconds", "timeout", "expected_order"),
    [(60, 0.2, [b"wait", b"add", b"add"]), (0.01, 60, [b"add", b"add", b"wait"])],
)
def test_adds_wait_for_running_query_until_timeout(monkeypatch, max_delay_seconds, timeout, expected_order):
    inference = create_inference(model := FakeModel())
    monkeypatch.setattr(local, "MAX_BULK_DELAY_SECONDS", max_delay_seconds)
    inference.warm_up(MODEL)
    with ThreadPoolExecutor() as pool:
        pool.submit(analyse_images, inference, b"wait", urgent=True)
        wait_until(lambda: model.batches)
        wait([pool.submit(analyse_images, inference, b"add", b"add")], timeout)
        model.resume_event.set()
    assert model.completed_images == expected_order


def test_only_call_without_competitor_uses_all_cores(monkeypatch):
    models, inference = {1: FakeModel(), 2: FakeModel()}, local.LocalInference("cpu", 2, None)
    monkeypatch.setattr(inference, "_load_cached", lambda _, thread_count: models[thread_count])
    analyse_images(inference, b"command")
    inference.warm_up(MODEL)
    analyse_images(inference, b"alone")
    analyse_images(inference, b"first", b"second")
    with ThreadPoolExecutor() as pool:
        pool.submit(analyse_images, inference, b"wait", urgent=True)
        wait_until(lambda: [b"wait"] in models[2].batches)
        analyse_images(inference, b"other add")
        analyse_images(inference, b"other query", urgent=True)
        inference.encode_texts(MODEL, ["text"])
        models[2].resume_event.set()
    assert models[1].completed_images == [b"command", b"first", b"second", b"other add", b"other query"]
    assert models[2].batches == [[b"alone"], [b"wait"], ["text"]]


@pytest.mark.parametrize("urgent", [True, False])
def test_waiting_for_slot_times_out(monkeypatch, urgent):
    monkeypatch.setattr(local, "QUERY_SLOT_TIMEOUT_SECONDS" if urgent else "BULK_SLOT_TIMEOUT_SECONDS", 0.05)
    inference = create_inference(model := FakeModel(), cores=1)
    with ThreadPoolExecutor() as pool:
        pool.submit(analyse_images, inference, b"wait", urgent=urgent)
        wait_until(lambda: model.batches)
        with pytest.raises(Unavailable, match=r"busy for 0\.05 s"):
            analyse_images(inference, b"other", urgent=urgent)
        inference.check_ready()
        model.resume_event.set()
    assert analyse_images(inference, b"other", urgent=urgent)


@pytest.mark.parametrize("is_serving", [True, False])
def test_model_exception_fails_only_its_image(is_serving):
    inference = local.LocalInference("cpu", 1, None)
    model = get_model_info("dinov2-small")
    if is_serving:
        inference.warm_up(model)
    valid_image = create_working_copy(make_jpeg("cat"))
    outcomes = inference.analyse_images(model, [WorkingCopy(b"not a JPEG", 1, 1), valid_image], urgent=False)
    assert list(map(type, outcomes)) == [UnreadablePhoto, Analysis]
    inference.check_ready()


def test_transient_model_exception_fails_no_image():
    assert list(map(type, analyse_images(create_inference(FakeModel()), b"raise once"))) == [Analysis]


def test_memory_error_is_not_attributed_to_image():
    with pytest.raises(Unavailable, match="MemoryError"):
        analyse_images(create_inference(FakeModel()), b"out of memory")


def test_broken_model_raises_unavailable_and_is_unready_until_it_recovers():
    inference = create_inference(model := FakeModel())
    model.is_broken = True
    with pytest.raises(Unavailable, match="model failed"):
        analyse_images(inference, b"first", b"second")
    with pytest.raises(Unavailable, match="model failed"):
        inference.check_ready()
    model.is_broken = False
    inference.check_ready()


def test_model_that_fails_warm_up_run_is_unready(monkeypatch):
    def load_model(*_, **__):
        raise ModelUnavailable("cuDNN is missing.")

    monkeypatch.setattr(local, "load_model", load_model)
    inference, model = local.LocalInference("cuda", 1, None), get_model_info("dinov2-small")
    with pytest.raises(ModelUnavailable):
        inference.warm_up(model)
    with pytest.raises(ModelUnavailable):
        inference.analyse_images(model, make_working_copies(b"image"), urgent=True)
    with pytest.raises(Unavailable, match="cuDNN"):
        inference.check_ready()
