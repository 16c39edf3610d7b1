"""What `Trainer.profile` measured."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from .._support.files import replacing
from ..errors import StateError


class Profile:
    """As a string: this rank's mean time in a step, by operator and collective."""

    def __init__(self, results: Mapping[str, bytes]) -> None:
        self._results = results

    def _result(self, name: str) -> bytes:
        if name not in self._results:
            raise StateError("a profile has results only after its `with` block")
        return self._results[name]

    def __str__(self) -> str:
        return self._result("table").decode()

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the first steps of all ranks, for Perfetto. No other rank is involved."""
        with replacing(Path(path)) as partial:
            partial.write_bytes(self._result("trace"))
