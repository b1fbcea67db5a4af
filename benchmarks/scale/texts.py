"""Text queries, and their exact ten best images."""

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from segsearch.core.region_vectors import WHOLE_IMAGE_KEY, RegionVectors
from segsearch.core.types import OBJECT, REGION_TEXT_SCALE
from segsearch.core.vectors import l2_normalise, quantise_vector
from segsearch.schemas import SearchOptions
from segsearch.search.ranking import TEXT_MATCH_COSINE, TEXT_MATCH_SLOPE
from segsearch.vision.model import load_model
from segsearch.vision.registry import get_model_info

PHRASES = (
    "a child", "bicycle", "white horse", "wooden fence", "red car", "street sign", "sleeping cat", "sofa",
    "sailing boat", "snowy mountain", "un chien", "grass", "wine bottle", "dining table", "Flugzeug", "cloud",
    "steam locomotive", "bridge", "laptop", "houseplant", "motorcycle helmet", "crowd", "violin", "penguin",
)  # fmt: skip
CAPTIONS = (
    "a man riding a horse over a jump",
    "two people sitting at a table with drinks",
    "a double-decker bus on a city street",
    "a bird on a branch",
    "waves breaking on a beach at sunset",
    "sheep grazing in a green field",
    "a living room with a television",
    "skyscrapers at night",
    "a motorway with little traffic",
    "ein Zug im Bahnhof",
    "a woman holding a puppy",
    "an astronaut on the moon",
)


def list_text_queries(model_name: str) -> dict[str, list[SearchOptions]]:
    if not get_model_info(model_name).has_text_encoder:
        return {}
    return {
        "text": [SearchOptions(text=text, limit=10) for text in CAPTIONS + PHRASES],
        "phrase": [SearchOptions(phrases=[phrase], limit=10) for phrase in PHRASES],
        "two_phrases": [
            SearchOptions(phrases=PHRASES[n : n + 2], limit=10) for n in range(0, len(PHRASES), 2)
        ],
    }


@cache
def _encode_texts(model_name: str) -> dict[str, np.ndarray]:
    return dict(zip(CAPTIONS + PHRASES, load_model(model_name).encode_texts(CAPTIONS + PHRASES), strict=True))


def search_texts_exactly(
    regions_by_concept: Mapping[str, RegionVectors],
    model_name: str,
    queries: Sequence[SearchOptions],
) -> list[list[int]]:
    """Return each query's ten best keys, by the product of its texts' match probabilities."""
    text_vectors = _encode_texts(model_name)
    matrix = l2_normalise(np.array([quantise_vector(vector) for vector in text_vectors.values()])).T
    images, regions = regions_by_concept[WHOLE_IMAGE_KEY], regions_by_concept[OBJECT]
    image_cosines, region_cosines = (
        np.vstack(
            [l2_normalise(x.get_vectors(batch)) @ matrix for batch in np.array_split(range(len(x.rows)), 50)]
        )
        for x in (images, regions)
    )
    phrase_cosines, has_regions = image_cosines.copy(), images.keys.searchsorted(regions.keys)
    region_cosines /= REGION_TEXT_SCALE
    phrase_cosines[has_regions] += np.maximum.reduceat(region_cosines, regions.offsets[:-1])
    phrase_cosines[has_regions] /= 2
    expected_keys = []
    for query in queries:
        columns = [list(text_vectors).index(text) for text in query.phrases or [query.text]]
        cosines = (phrase_cosines if query.phrases else image_cosines)[:, columns].astype(np.float64)
        losses = np.logaddexp(0, TEXT_MATCH_SLOPE * (TEXT_MATCH_COSINE - cosines)).sum(axis=1)
        expected_keys.append(images.keys[np.argsort(losses)[:10]].tolist())
    return expected_keys
