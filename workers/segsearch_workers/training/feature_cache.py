"""Disk cache of the frozen backbone's outputs for training images."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from rich.progress import track
from safetensors.numpy import save_file

from segsearch.core.types import Box
from segsearch.vision.backbones import Backbone
from segsearch.vision.image_batch import BackboneEncoder
from segsearch.vision.onnx_session import Runtime
from segsearch_workers.datasets.images import load_upright_image


@dataclass(frozen=True)
class ImageView:
    """A training image, optionally cropped to `window` and mirrored."""

    image_path: Path
    mirrored: bool = False
    window: Box | None = None

    def apply_to(self, image: Image.Image) -> Image.Image:
        """Crop and mirror `image`, which may be the training image or its mask."""
        crop = image.crop(self.window)
        return ImageOps.mirror(crop) if self.mirrored else crop

    @property
    def cache_key(self) -> str:
        """File name derived from the image's content hash, `window` and `mirrored`."""
        # The prefix invalidates entries that were computed without the EXIF orientation.
        digest = hashlib.sha256(b"upright" + self.image_path.read_bytes()).hexdigest()[:32]
        return "-".join([digest, *map(str, self.window or ()), *["mirrored"] * self.mirrored])


def extract_features(
    views: Sequence[ImageView], backbone: Backbone, runtime: Runtime, cache_directory: Path, thread_count: int
) -> list[Path]:
    """Return one safetensors file per view, from the serving graph so the head learns its int8 noise."""
    encoder = BackboneEncoder(backbone, runtime.load_network(backbone))
    directory = cache_directory / backbone.name
    directory.mkdir(parents=True, exist_ok=True)

    def extract_view(view: ImageView) -> Path:
        path = directory / f"{view.cache_key}.safetensors"
        if not path.exists():
            [outputs] = encoder.extract_features([view.apply_to(load_upright_image(view.image_path))])
            # Channels-last is the fastest layout for torch convolutions on a CPU.
            float16_outputs = {
                name: np.moveaxis(x, 0, -1).astype(np.float16, order="C") for name, x in outputs.items()
            }
            temporary_path = path.with_suffix(f".{id(view)}")
            save_file(float16_outputs, temporary_path)
            temporary_path.replace(path)
        return path

    with ThreadPoolExecutor(thread_count) as pool:
        return list(track(pool.map(extract_view, views), "Running the backbone", total=len(views)))
