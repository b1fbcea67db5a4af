"""Resolve a model name and read its metadata, without downloading or loading the model."""

import hashlib
import json
from pathlib import Path

from segsearch.core.concepts import BACKGROUND, SCENERY, normalise_concept_name, read_classes
from segsearch.core.types import REGION_TEXT_SCALE, ModelInfo
from segsearch.errors import InvalidRequest, ModelUnavailable
from segsearch.vision.backbones import BACKBONES, SIGLIP_POOLING, SIGLIP_VISION, SIGLIP_WEIGHTS
from segsearch.vision.manifest import (
    BUILT_IN_DIRECTORY,
    JointSpec,
    Manifest,
    PooledSpec,
    list_built_in_models,
    read_manifest,
)
from segsearch.vision.projection import JointProjection, Projection

DEFAULT_MODEL = "dinov2-small"

PIPELINE_VERSION = 4
"""Part of every model id. Increment it with any change to this package that alters regions or vectors."""


def find_model_directory(name: str) -> Path:
    """Resolve `name` to a directory. Built-in names take precedence: use ./resnet50 for a local path."""
    if name in list_built_in_models():
        return BUILT_IN_DIRECTORY / name
    model_directory = Path(name).expanduser()
    if not name or not model_directory.is_dir():
        raise ModelUnavailable(
            f"Unknown model {name!r}. Use {', '.join(list_built_in_models())}, or a model directory's path."
        )
    return model_directory.resolve()


def get_model_info(name: str) -> ModelInfo:
    model_directory = find_model_directory(name)
    manifest = read_manifest(model_directory)
    try:
        classes = read_classes(manifest.segmenter.classes)
    except InvalidRequest as error:
        raise ModelUnavailable(str(error)) from error
    concepts = tuple(dict.fromkeys(concept for concept in classes if concept != BACKGROUND))
    scenery = SCENERY
    if manifest.segmenter.scenery is not None:
        scenery = frozenset(map(normalise_concept_name, manifest.segmenter.scenery))
    referenced_names = {
        *map(normalise_concept_name, manifest.segmenter.scenery or ()),
        *manifest.segmenter.thresholds,
    }
    if unknown_names := ", ".join(sorted(referenced_names.difference(concepts))):
        raise ModelUnavailable(
            f"The manifest of {model_directory} names concepts missing from its class list: {unknown_names}."
        )
    prefix = manifest.vectors.kind if isinstance(manifest.vectors, JointSpec) else manifest.vectors.backbone
    return ModelInfo(
        name=name if name in list_built_in_models() else str(model_directory),
        id=f"{prefix}-{_compute_model_digest(manifest, classes)}",
        concepts=concepts,
        scenery=tuple(concept for concept in concepts if concept in scenery),
        dimensions=_get_dimensions(manifest),
    )


def _get_dimensions(manifest: Manifest) -> int:
    vector_spec = manifest.vectors
    if isinstance(vector_spec, JointSpec):
        return len(JointProjection.from_file(vector_spec.projection).offset_axis)
    channels = BACKBONES[vector_spec.backbone].channels
    if not isinstance(vector_spec, PooledSpec):
        return channels
    if vector_spec.projection is None:
        return 2 * channels
    return int(Projection.from_file(vector_spec.projection, channels).matrix.shape[1])


def _compute_model_digest(manifest: Manifest, classes: tuple[str, ...]) -> str:
    """Hash all inputs that affect a vector. Files are hashed by content, so a model can be moved."""
    settings = manifest.model_dump(exclude={"segmenter": {"classes"}})
    backbones = [BACKBONES[name] for name in (manifest.segmenter.backbone, manifest.vectors.backbone) if name]
    network_ids: list[object] = [b.weights.sha256 or b.weights.repository for b in backbones]
    if isinstance(manifest.vectors, JointSpec):
        network_ids += [
            SIGLIP_WEIGHTS.sha256,
            SIGLIP_VISION.graph_path,
            SIGLIP_POOLING.graph_path,
            REGION_TEXT_SCALE,
        ]
    payload = json.dumps(
        [PIPELINE_VERSION, settings, classes, network_ids],
        sort_keys=True,
        default=lambda path: hashlib.sha256(path.read_bytes()).hexdigest(),
    )
    return hashlib.sha256(payload.encode()).hexdigest()[:12]
