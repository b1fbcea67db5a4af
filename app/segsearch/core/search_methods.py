"""Names of the search methods, and of the local features from which signatures are computed."""

from dataclasses import dataclass
from typing import Literal

Method = Literal["regions", "whole", "bosp", "bosl", "bosw"]
SIGNATURES = "bosp", "bosl", "bosw"
RERANK_SIGNATURE = "bosl"
"""The signature used to rerank whole-image results."""
PQ_COMPATIBLE_SIGNATURES = ("bosw",)
"""Signatures built from patch features, which are as widely distributed as region vectors."""
Detector = Literal["corners", "sift", "kaze", "harris", "fast", "mineigen", "mser"]
Descriptor = Literal["patches", "sift", "kaze", "hog"]


@dataclass(frozen=True)
class Features:
    """The keypoint detector of BoSL and the descriptor of BoSW. Non-default values require OpenCV."""

    detector: Detector = "corners"
    descriptor: Descriptor = "patches"

    @property
    def non_default_methods(self) -> tuple[str, ...]:
        """The methods whose signatures differ from the default ones."""
        return ("bosl",) * (self.detector != "corners") + ("bosw",) * (self.descriptor != "patches")
