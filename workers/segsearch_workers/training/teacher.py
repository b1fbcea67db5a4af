"""Teacher model: a COCO detector that adds boxes for objects that a dataset does not label."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from segsearch.core.types import Box
from segsearch.vision.preprocessing import Size, preprocess_image, select_input_size
from segsearch.vision.weights import HubFile, find_weights
from segsearch_workers.datasets.images import load_upright_image
from segsearch_workers.training.detr import Detr
from segsearch_workers.training.feature_cache import ImageView
from segsearch_workers.training.head import enable_autocast

DETR_WEIGHTS = HubFile(
    "facebook/detr-resnet-50",
    revision="1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
    sha256="830f5e2eeaada8c8c8281779dcc8ab12833972eb8514ed0a35be6c1d4420ad81",
)
DETR_CELL_SIZE = 26
_COCO_NAMES = (
    ",person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,,stop sign,"
    "parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,,backpack,umbrella,,,"
    "handbag,tie,suitcase,frisbee,skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,"
    "surfboard,tennis racket,bottle,,wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,"
    "broccoli,carrot,hot dog,pizza,donut,cake,chair,couch,potted plant,bed,,dining table,,,toilet,,tv,laptop,"
    "mouse,remote,keyboard,cell phone,microwave,oven,toaster,sink,refrigerator,,book,clock,vase,scissors,"
    "teddy bear,hair drier,toothbrush"
)
COCO_CATEGORIES = tuple(_COCO_NAMES.split(","))
"""Names indexed by COCO category id. Ids that COCO never labelled are empty strings."""

MIN_DETECTION_SCORE = 0.4
MIN_CONFIDENT_SCORE = 0.88


@dataclass(frozen=True)
class Detection:
    concept: str
    box: Box
    is_confident: bool


@dataclass(frozen=True)
class TeacherDetector:
    cache_directory: Path
    weights: Path | None = None

    def detect_objects(self, image_path: Path, size: Size) -> list[Detection]:
        """Return the detections with a score of at least `MIN_DETECTION_SCORE`."""
        path = self.cache_directory / "detr-resnet-50" / f"{ImageView(image_path).cache_key}.safetensors"
        if not path.exists():
            self._write_predictions(image_path, path)
        outputs = load_file(path)
        scores, category_ids = outputs["chances"][:, :-1].max(dim=1)
        boxes = (outputs["boxes"] * torch.tensor([*size, *size])).round().int()
        return [
            Detection(COCO_CATEGORIES[category_id], tuple(box), score >= MIN_CONFIDENT_SCORE)
            for score, category_id, box in zip(
                scores.tolist(), category_ids.tolist(), boxes.tolist(), strict=True
            )
            if score >= MIN_DETECTION_SCORE
        ]

    def _write_predictions(self, image_path: Path, output_path: Path) -> None:
        image = load_upright_image(image_path)
        pixels = torch.from_numpy(preprocess_image(image, select_input_size(image.size, DETR_CELL_SIZE)))
        with torch.no_grad(), enable_autocast():
            [scores], [boxes] = self._detr(pixels[None].contiguous(memory_format=torch.channels_last))
        output_path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = output_path.with_suffix(".draft")
        save_file({"chances": scores.half(), "boxes": boxes}, temporary_path)
        temporary_path.replace(output_path)

    @cached_property
    def _detr(self) -> Detr:
        return Detr.from_pretrained(load_file(find_weights(DETR_WEIGHTS, self.weights).path))
