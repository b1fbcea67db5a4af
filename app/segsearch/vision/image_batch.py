"""A batch of images with cached encoder features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from PIL import Image

from segsearch.vision.backbones import Backbone
from segsearch.vision.onnx_session import Arrays, OnnxSession
from segsearch.vision.preprocessing import preprocess_image, select_input_size


class ImageEncoder(Protocol):
    def extract_features(self, images: Sequence[Image.Image]) -> list[Arrays]: ...


@dataclass(frozen=True)
class BackboneEncoder:
    backbone: Backbone
    session: OnnxSession

    def extract_features(self, images: Sequence[Image.Image]) -> list[Arrays]:
        cell_size = self.backbone.cell_size
        pixels = (preprocess_image(image, select_input_size(image.size, cell_size)) for image in images)
        return self.session.run([{"pixels": array} for array in pixels])


class ImageBatch:
    """Caches each encoder's outputs, so that masks and vectors share one forward pass."""

    def __init__(self, images: Sequence[Image.Image]) -> None:
        self.images = [image if image.mode == "RGB" else image.convert("RGB") for image in images]
        self._features: dict[ImageEncoder, list[Arrays]] = {}

    def get_features(self, encoder: ImageEncoder) -> list[Arrays]:
        if encoder not in self._features:
            self._features[encoder] = encoder.extract_features(self.images)
        return self._features[encoder]

    def select_image(self, index: int) -> ImageBatch:
        """Return a batch with only the image at `index` and its cached features."""
        batch = ImageBatch([self.images[index]])
        batch._features = {encoder: [outputs[index]] for encoder, outputs in self._features.items()}
        return batch
