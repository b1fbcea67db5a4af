"""Export of a checkpoint as a model directory."""

import json
from collections.abc import Collection
from pathlib import Path
from statistics import mode

import torch

from segsearch.core.concepts import BACKGROUND, resolve_concept
from segsearch.vision.backbones import DINOV2_SMALL
from segsearch.vision.manifest import BUILT_IN_DIRECTORY, MANIFEST_FILE_NAME
from segsearch.vision.projection import Projection
from segsearch_workers.datasets.taxonomy import Vocabulary
from segsearch_workers.training.checkpoint import Checkpoint
from segsearch_workers.training.graphs import ARCHITECTURES, write_graph
from segsearch_workers.training.head import OUTPUT_NAMES
from segsearch_workers.training.whitening import attach_blocks


def export_model(
    checkpoint: Checkpoint,
    output_directory: Path,
    crop_backbone: str | None = None,
    excluded_concepts: Collection[str] = (),
) -> None:
    """Write `checkpoint` to `output_directory`.

    Region vectors are pooled from the head's backbone, unless `crop_backbone` names one to run on masked
    crops. Each of `excluded_concepts` is merged into its parent (brick wall into wall) or the background.
    """
    excluded = {resolve_concept(name, checkpoint.classes[1:]) for name in excluded_concepts}
    vocabulary = Vocabulary(tuple(name for name in checkpoint.classes if name not in excluded))
    classes = [
        names[0] if len(names) == 1 else BACKGROUND
        for names in map(vocabulary.resolve_label, checkpoint.classes)
    ]
    output_directory.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        features = ARCHITECTURES[checkpoint.backbone]().eval()(torch.zeros(2, 3, 70, 98))
    inputs = {name: x.contiguous() for name, x in zip(("early", "deep", "summary"), features, strict=True)}
    write_graph(checkpoint.head, inputs, OUTPUT_NAMES, output_directory / "segmenter.onnx")
    (output_directory / "classes.txt").write_text("".join(f"{name}\n" for name in classes), encoding="utf-8")

    if crop_backbone is None:
        _add_look_alike_blocks(checkpoint).write_file(output_directory / "projection.safetensors")
        vectors = {"kind": "pooled", "backbone": checkpoint.backbone, "projection": "projection.safetensors"}
    else:
        vectors = {"kind": "crops", "backbone": crop_backbone}
    thresholds = dict(zip(checkpoint.classes, checkpoint.thresholds, strict=True))
    default_threshold = mode(checkpoint.thresholds)
    segmenter = {
        "graph": "segmenter.onnx",
        "classes": "classes.txt",
        "backbone": checkpoint.backbone,
        "threshold": default_threshold,
        "thresholds": {
            name: thresholds[name] for name in vocabulary.classes[1:] if thresholds[name] != default_threshold
        },
    }
    (output_directory / MANIFEST_FILE_NAME).write_text(
        json.dumps({"segmenter": segmenter, "vectors": vectors}, indent=2) + "\n"
    )


def _add_look_alike_blocks(checkpoint: Checkpoint) -> Projection:
    """Return the projection with the built-in model's blocks, which depend only on the backbone."""
    if checkpoint.backbone != DINOV2_SMALL.name:
        return checkpoint.projection
    built_in = Projection.from_file(
        BUILT_IN_DIRECTORY / DINOV2_SMALL.name / "projection.safetensors", DINOV2_SMALL.channels
    )
    return attach_blocks(checkpoint.projection, built_in.blocks)
