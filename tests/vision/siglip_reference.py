"""SigLIP 2 vectors recorded from `transformers`, which cannot be installed beside `tokenizers` 1.0.

To record them again, in an environment with transformers: python -m tests.vision.siglip_reference
"""

from pathlib import Path

import numpy as np
from PIL import Image

from segsearch.vision.backbones import SIGLIP_WEIGHTS
from tests.vision.samples import load_image

REFERENCE_PATH = Path(__file__).with_suffix(".npz")
TEXTS = ["A cat", "ein rotes Motorrad in einer Garage", "一杯のコーヒー", "a rocket, " * 20]


def load_reference_images():
    cutout = Image.new("RGB", (400, 400), "white")
    cutout.paste(load_image("coffee").resize((240, 160)), (80, 120))
    return [load_image("cat"), load_image("motorcycle"), cutout]


def record_reference():
    from transformers import AutoTokenizer, SiglipImageProcessorPil, SiglipModel

    repository, revision = SIGLIP_WEIGHTS.repository, SIGLIP_WEIGHTS.revision
    model = SiglipModel.from_pretrained(repository, revision=revision, use_kernels=False)
    tokenizer = AutoTokenizer.from_pretrained(repository, revision=revision)
    processor = SiglipImageProcessorPil.from_pretrained(repository, revision=revision)
    texts = [text.lower() for text in TEXTS]
    outputs = model.requires_grad_(False)(
        input_ids=tokenizer(texts, padding="max_length", max_length=64, return_tensors="pt").input_ids,
        **processor(load_reference_images(), return_tensors="pt"),
    )
    np.savez(REFERENCE_PATH, images=outputs.image_embeds.numpy(), texts=outputs.text_embeds.numpy())


if __name__ == "__main__":
    record_reference()
