"""SigLIP 2 at run time: vectors for an image, its masks and text, in SigLIP's own 768-dimensional space."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image
from safetensors import safe_open

from segsearch.core.vectors import l2_normalise
from segsearch.errors import InvalidRequest
from segsearch.vision.backbones import (
    SIGLIP_POOLING,
    SIGLIP_REFERENCE,
    SIGLIP_TEXT,
    SIGLIP_TOKENIZER,
    SIGLIP_WEIGHTS,
    Network,
)
from segsearch.vision.mask_ops import Mask, resize_masks
from segsearch.vision.onnx_session import Arrays, OnnxSession, Runtime
from segsearch.vision.preprocessing import Floats
from segsearch.vision.weights import find_weights

if TYPE_CHECKING:
    from tokenizers import CompiledTokenizer

INPUT_SIZE = (224, 224)
GRID_SIDE = 14
MAX_TEXT_TOKENS = 64
"""Includes the end-of-text token."""
TOKEN_TABLE_NAME = "text_model.embeddings.token_embedding.weight"
REGION_LOGIT_SCALE = 0.5
"""Weight of the pooling head's attention logits inside a mask. At 0, patches count by coverage alone.
On training images, 0.5 matched products better than 0 or 1, and phrases equally well."""
MASKED_LOG_WEIGHT = -1e4
"""Log weight of a patch outside a mask. It is finite, so that fp16 attention cannot produce NaN."""


def preprocess_siglip_image(image: Image.Image) -> Floats:
    """Return (3, 224, 224) in -1..1. Pillow resizes, as in `transformers`; pic-scale's filter differs."""
    pixels = np.asarray(image.resize(INPUT_SIZE, Image.Resampling.BILINEAR))
    return pixels.transpose(2, 0, 1).astype(np.float32, order="C") / 127.5 - 1


@dataclass(frozen=True)
class SiglipImageEncoder:
    """Runs the vision tower once per image, and its pooling head once for the image and once per mask."""

    tower: OnnxSession
    pooling_head: OnnxSession

    def extract_features(self, images: Sequence[Image.Image]) -> list[Arrays]:
        return self.tower.run([{"pixels": preprocess_siglip_image(image)} for image in images])

    def pool_tokens(self, features: Sequence[Arrays], masks: Sequence[Sequence[Mask]]) -> list[Floats]:
        """Return unit rows for each image: the whole image, then each of its masks."""
        samples = list(map(_build_pooling_inputs, features, masks, strict=True))
        return [l2_normalise(outputs["vectors"]) for outputs in self.pooling_head.run(samples)]


def _build_pooling_inputs(features: Arrays, masks: Sequence[Mask]) -> Arrays:
    coverage = np.ones((1 + len(masks), GRID_SIDE**2), np.float32)
    if masks:
        coverage[1:] = resize_masks(masks, (GRID_SIDE, GRID_SIDE)).reshape(len(masks), -1)
    return {
        "log_weights": np.log(coverage, out=np.full_like(coverage, MASKED_LOG_WEIGHT), where=coverage > 0),
        "logit_scales": np.array([1, *[REGION_LOGIT_SCALE] * len(masks)], np.float32),
        "tokens": features["tokens"],
    }


class SiglipTextEncoder:
    """Loads the text tower on the first call, because adding images does not need it. Thread-safe."""

    def __init__(self, runtime: Runtime, network: Network = SIGLIP_TEXT) -> None:
        self._runtime = runtime
        # Prepared now, so that the first text query waits for neither a download nor a graph build.
        self._graph_path = runtime.get_graph_path(network)
        self._tokenizer_path = find_weights(SIGLIP_TOKENIZER, runtime.weights_directory).path
        self._load_lock = threading.Lock()
        self._tower: OnnxSession | None = None

    def encode_texts(self, texts: Sequence[str]) -> Floats:
        """Return one unit row per text. Raise `InvalidRequest` if a text exceeds `MAX_TEXT_TOKENS`."""
        with self._load_lock:
            tokenizer = _load_tokenizer(self._tokenizer_path)
            self._tower = self._tower or self._runtime.load_graph(self._graph_path)
            weights_path = find_weights(SIGLIP_WEIGHTS, self._runtime.weights_directory).path
        token_ids = [_tokenise_text(tokenizer, text) for text in texts]
        # The token table is 786 MB. It is memory-mapped, and a text reads only its own rows.
        with safe_open(weights_path, "numpy") as weights:
            table = weights.get_slice(TOKEN_TABLE_NAME)
            samples = [{"token_embeddings": np.vstack([table[i : i + 1] for i in ids])} for ids in token_ids]
        return l2_normalise(np.array([outputs["vector"] for outputs in self._tower.run(samples)]))


class ReferenceEncoder:
    """Plain whole-image SigLIP 2, without quantisation, token merging or projection."""

    def __init__(self, runtime: Runtime) -> None:
        self._image_encoder = SiglipImageEncoder(
            *map(runtime.load_network, (SIGLIP_REFERENCE, SIGLIP_POOLING))
        )
        self.encode_texts = SiglipTextEncoder(runtime, replace(SIGLIP_TEXT, is_quantised=False)).encode_texts

    def embed_images(self, images: Sequence[Image.Image]) -> Floats:
        """Return one unit row per RGB image."""
        features = self._image_encoder.extract_features(images)
        return np.vstack(self._image_encoder.pool_tokens(features, [()] * len(images)))


@cache
def _load_tokenizer(path: Path) -> CompiledTokenizer:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(path).compile()


def _tokenise_text(tokenizer: CompiledTokenizer, text: str) -> list[int]:
    """Return `MAX_TEXT_TOKENS` ids. SigLIP 2 was trained on lower-case text padded to exactly this length."""
    # The round trip replaces lone surrogates, which the tokenizer rejects.
    normalised_text = text.lower().encode(errors="replace").decode()
    ids = list(tokenizer.encode(normalised_text, encode_special_tokens=True).ids)
    if len(ids) > MAX_TEXT_TOKENS:
        raise InvalidRequest(
            f"Text {text[:30]!r}... has {len(ids)} tokens; the model's limit is {MAX_TEXT_TOKENS}."
        )
    return ids
