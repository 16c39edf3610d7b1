"""The programs that have been made for one set of flags, each with the guards under which it holds."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._capture.python_state.guards import Change, Guards
from .._capture.python_state.numbers import evaluate, spelled
from ..errors import CaptureError

# How many are kept for one set of flags.
_MAX_KEPT = 16
_TRACES_BEFORE_WARNING = 8


@dataclass(frozen=True)
class Variation:
    library: Path
    guards: Guards
    # By the hidden key of the batch that holds its value.
    expressions: Mapping[str, Any]

    def inputs(self) -> dict[str, tuple[str, float]]:
        """Hidden key -> what to call it in a message, and its present value."""
        values = self.guards.values()
        return {key: (spelled(each), float(evaluate(each, values))) for key, each in self.expressions.items()}


class Variations:
    """Learns from the guards that fail which numbers vary, and has the next program take those as inputs."""

    def __init__(self) -> None:
        # The one that was last in use comes first.
        self._known: dict[object, list[Variation]] = {}
        self._varying: frozenset[str] = frozenset()
        # The numbers with whose stand-ins the step cannot be traced.
        self._fixed: set[str] = set()
        self._traces: Counter[str] = Counter()

    def find(self, key: object, is_usable: Callable[[Variation], bool]) -> Variation | list[Change]:
        """One that holds now, or else what has changed since the last."""
        known, changes = self._known.get(key, []), list[Change]()
        for number, variation in enumerate(known):
            found = variation.guards.changes()
            if not found and is_usable(variation):
                known.insert(0, known.pop(number))
                return variation
            changes = changes or found
        return changes

    def make(self, changes: Collection[Change], compile: Callable[[frozenset[str]], Variation]) -> Variation:
        """`compile` takes the labels of the numbers that are to be inputs."""
        wanted = self._varying.union(change.label for change in changes if change.is_numeric) - self._fixed
        attempts = list(dict.fromkeys([wanted, self._varying, frozenset()]))
        for varying in attempts:
            try:
                variation = compile(varying)
                break
            except CaptureError:
                if varying is attempts[-1]:
                    raise
        self._varying = varying
        self._fixed |= wanted - varying
        for label in sorted({change.label for change in changes})[:1]:
            self._traces[label] += 1
            if self._traces[label] == _TRACES_BEFORE_WARNING:
                warnings.warn(
                    f"{label} keeps changing, and the step is traced again each time, which is slow; "
                    "a number that only takes part in arithmetic, a buffer or a key of the batch would not cost that",
                    RuntimeWarning,
                    stacklevel=7,
                )
        return variation

    def add(self, key: object, variation: Variation) -> None:
        self._known[key] = [variation, *self._known.get(key, ())][:_MAX_KEPT]

    def forget_programs(self) -> None:
        self._known = {}

    def forget_inputs(self) -> None:
        """The next program has no inputs."""
        self._varying, self._fixed, self._known = frozenset(), set(), {}
