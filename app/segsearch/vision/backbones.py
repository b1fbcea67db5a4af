"""Pretrained networks. Their graphs ship with the package; their weights are downloaded."""

from dataclasses import dataclass, replace
from pathlib import Path

from segsearch.vision.weights import HubFile


@dataclass(frozen=True)
class Network:
    """An ONNX graph without weights. Each input with a dot in its name is a tensor of `weights`."""

    name: str
    weights: HubFile
    is_quantised: bool
    """Whether it runs in int8 on a CPU. Dynamic quantisation speeds up transformers, not convolutions."""

    @property
    def graph_path(self) -> Path:
        return Path(__file__).parent / "graphs" / f"{self.name}.onnx"


@dataclass(frozen=True)
class Backbone(Network):
    """A network that maps `pixels` to the feature maps `early` and `deep` and the vector `summary`."""

    channels: int
    """Channel count of `deep` and `summary`."""
    cell_size: int
    """Side length, in input pixels, of one cell of `preprocessing.GRID_SIZES`."""


DINOV2_SMALL = Backbone(
    name="dinov2-small",
    weights=HubFile(
        "facebook/dinov2-small",
        revision="ed25f3a31f01632728cabb09d1542f84ab7b0056",
        sha256="ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
    ),
    is_quantised=True,
    channels=384,
    cell_size=14,
)
RESNET50 = Backbone(
    name="resnet50",
    weights=HubFile(
        "timm/resnet50.a1_in1k",
        revision="767268603ca0cb0bfe326fa87277f19c419566ef",
        sha256="773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
    ),
    is_quantised=False,
    channels=2048,
    cell_size=24,
)
RESNET101 = replace(RESNET50, name="resnet101", weights=HubFile("timm/resnet101.a1_in1k", "main", None))

BACKBONES = {
    backbone.name: backbone
    for backbone in (
        DINOV2_SMALL,
        RESNET50,
        RESNET101,
        replace(RESNET50, name="resnet50-atrous"),
        replace(RESNET101, name="resnet101-atrous"),
    )
}

SIGLIP_WEIGHTS = HubFile(
    "google/siglip2-base-patch16-224",
    revision="75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    sha256="612923381c76ec5a9bed335d1c48827e3f2e506ac31b044b63b2031fadee6a0b",
)
SIGLIP_TOKENIZER = replace(
    SIGLIP_WEIGHTS,
    name="tokenizer.json",
    sha256="cb9140fae3ac5122c972d37adf83e1248471a38147ad76f8215c8872c6fd8322",
)
SIGLIP_VISION = Network("siglip2-base-vision", SIGLIP_WEIGHTS, is_quantised=True)
SIGLIP_POOLING = Network("siglip2-base-pooling", SIGLIP_WEIGHTS, is_quantised=False)
"""Not quantised: an image's regions would share one int8 scale, so each vector would depend on the others."""
SIGLIP_TEXT = Network("siglip2-base-text", SIGLIP_WEIGHTS, is_quantised=True)
SIGLIP_REFERENCE = Network("siglip2-base-reference", SIGLIP_WEIGHTS, is_quantised=False)
"""The vision tower as published, without token merging: the baseline of evaluations and benchmarks."""
