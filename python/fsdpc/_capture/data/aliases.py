"""Refuses a write in place whose effect depends on the side that a branch on data has taken.

After `if c: y = y * 2`, `y` is the older tensor itself on one side only. The merged `y` is a copy on both.
"""

from __future__ import annotations

from collections import defaultdict

from torch import Tensor

from ..graph import Origin
from ..recorder import Recorder, storage_key


class Aliases:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        # For a storage, those that it may be in PyTorch, each with the branch that decides.
        self._links: dict[int, dict[int, Origin]] = defaultdict(dict)

    def note_merge(self, merged: Tensor, sides: tuple[Tensor, Tensor], origin: Origin) -> None:
        own = storage_key(merged)
        for other in [each for side in map(storage_key, sides) for each in (side, *self._links[side])]:
            self._links[own][other] = self._links[other][own] = origin

    def note_write(self, storage: int) -> None:
        for other, origin in self._links.get(storage, {}).items():
            self._recorder.forbid_reading(
                other,
                f"it shares its memory with another tensor on one side of the branch at {origin}, and "
                f"{self._recorder.origin()} has written that one in place; compute a new tensor there instead",
            )
