"""Decoding and analysis of image files, shared by adds and queries."""

from collections.abc import Sequence
from typing import BinaryIO

from segsearch.core.types import Analysis, ModelInfo, WorkingCopy
from segsearch.errors import TooLarge, UnreadablePhoto
from segsearch.imaging.working_copy import PixelLimits, create_working_copy
from segsearch.inference.base import Inference
from segsearch.settings import Settings


def check_file_size(file: BinaryIO, max_bytes: int) -> None:
    size = file.seek(0, 2)
    file.seek(0)
    if size > max_bytes:
        raise TooLarge(f"File size {size:,} exceeds the limit of {max_bytes:,} bytes. Send a smaller copy.")


class ImageAnalyser:
    def __init__(self, inference: Inference, settings: Settings) -> None:
        self._inference = inference
        self._max_bytes = settings.max_file_bytes
        self._pixel_limits = PixelLimits(settings.max_jpeg_pixels, settings.max_pixels)
        self._cores = settings.cores

    def decode_file(self, file: BinaryIO, *, urgent: bool = True) -> WorkingCopy:
        check_file_size(file, self._max_bytes)
        return create_working_copy(file, self._pixel_limits, urgent=urgent, cores=self._cores)

    def try_analyse_images(
        self, model: ModelInfo, working_copies: Sequence[WorkingCopy]
    ) -> Sequence[Analysis | UnreadablePhoto]:
        """Return an analysis or an error for each working copy, at bulk priority."""
        return self._inference.analyse_images(model, working_copies, urgent=False) if working_copies else []

    def analyse_images(
        self, model: ModelInfo, working_copies: Sequence[WorkingCopy], *, urgent: bool
    ) -> list[Analysis]:
        """Return the analyses, or raise the first image's error. `urgent` has priority over bulk adds."""
        if not working_copies:
            return []
        analyses = []
        for outcome in self._inference.analyse_images(model, working_copies, urgent=urgent):
            if isinstance(outcome, UnreadablePhoto):
                raise outcome
            analyses.append(outcome)
        return analyses
