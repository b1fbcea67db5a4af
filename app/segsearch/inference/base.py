"""The protocol that all inference backends implement."""

from collections.abc import Sequence
from typing import Protocol

from segsearch.core.types import Analysis, ModelInfo, Vector, WorkingCopy
from segsearch.errors import UnreadablePhoto


class Inference(Protocol):
    def analyse_images(
        self, model: ModelInfo, working_copies: Sequence[WorkingCopy], *, urgent: bool
    ) -> Sequence[Analysis | UnreadablePhoto]:
        """Return an analysis or an error for each working copy, in order. `urgent` calls have priority.

        Raise `Unavailable`, within a bounded time, if the failure is not caused by a specific image.
        """

    def encode_texts(self, model: ModelInfo, texts: Sequence[str]) -> list[Vector]:
        """Return a unit vector in `model`'s vector space for each text, at the priority of a query.

        Raise `InvalidRequest` if a text exceeds the token limit, and `Unavailable` as `analyse_images` does.
        """

    def check_ready(self) -> None:
        """Raise `Unavailable` unless images can be analysed."""
