"""The checkpoint file that `segsearch train` writes and `segsearch export` reads."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from segsearch.errors import InvalidRequest
from segsearch.vision.projection import Projection
from segsearch_workers.training.head import Head

RENAMED_MODULES = {
    "whole": "image_pooling",
    "narrow": "bottleneck",
    "hint": "refinement_input",
    "own": "deep_projection",
    "shared": "context_projection",
    "spread": "atrous_layers",
    "place": "output_projection",
    "spot": "local_presence",
    "glance": "global_presence",
}
"""The current name of each submodule of `Head` in a checkpoint of release 0.1.0."""


@dataclass(frozen=True)
class Checkpoint:
    backbone: str
    classes: tuple[str, ...]
    head: Head
    thresholds: tuple[float, ...]
    """Minimum region confidence for each class."""
    projection: Projection

    def save(self, path: Path) -> None:
        content = {
            "backbone": self.backbone,
            "classes": self.classes,
            "head": self.head.state_dict(),
            "thresholds": self.thresholds,
            "mean": torch.from_numpy(self.projection.mean),
            "matrix": torch.from_numpy(self.projection.matrix),
            "context": self.projection.context,
        }
        torch.save(content, path)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            content = torch.load(path, weights_only=True)
            head = Head(content["backbone"], len(content["classes"]))
            head.load_state_dict({_migrate_key(key): tensor for key, tensor in content["head"].items()})
            projection = Projection(content["mean"].numpy(), content["matrix"].numpy(), content["context"])
            return cls(content["backbone"], content["classes"], head, content["thresholds"], projection)
        except (OSError, EOFError, LookupError, RuntimeError, pickle.UnpicklingError) as error:
            raise InvalidRequest(f"{path} is not a checkpoint written by `segsearch train`.") from error


def _migrate_key(key: str) -> str:
    return ".".join(RENAMED_MODULES.get(name, name) for name in key.split("."))
