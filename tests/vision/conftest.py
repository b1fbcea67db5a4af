import pytest

from segsearch.vision.model import load_model


@pytest.fixture(scope="session")
def dinov2_model():
    return load_model("dinov2-small")
