"""Repeats thousands of look-ups and compares their results, without running Python code for each."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

# A look-up that fails now has changed.
_ERRORS = (LookupError, AttributeError, ValueError, RuntimeError)


@dataclass
class _Calls:
    """Calls of one function, in columns."""

    function: Callable[..., Any]
    arguments: list[list[Any]]
    owners: list[Any] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)

    def run(self, arguments: list[list[Any]]) -> Iterator[Any]:
        results = map(self.function, *arguments)
        return map(next, results, itertools.repeat(None)) if self.function is reversed else results

    def failing(self) -> list[Any]:
        differs = operator.ne if self.function in (len, list) else operator.is_not
        try:
            return list(itertools.compress(self.owners, map(differs, self.run(self.arguments), self.results)))
        except _ERRORS:
            return self.owners


class Checks:
    """Results are compared by identity, but those of `len` and `list` by value. `reversed` stands for the last item."""

    def __init__(self) -> None:
        self._calls: dict[Callable[..., Any], _Calls] = {}

    def add(self, owner: Hashable, function: Callable[..., Any], *arguments: Any) -> None:
        """The call is to give what it gives now."""
        if function not in self._calls:
            self._calls[function] = _Calls(function, [[] for _ in arguments])
        calls = self._calls[function]
        try:
            calls.results.extend(calls.run([[argument] for argument in arguments]))
        except _ERRORS:
            calls.results.append(object())
        calls.owners.append(owner)
        for column, argument in zip(calls.arguments, arguments, strict=True):
            column.append(argument)

    def remove(self, owners: Collection[Any]) -> None:
        for calls in self._calls.values():
            removed = list(itertools.compress(itertools.count(), map(owners.__contains__, calls.owners)))
            for column in (calls.owners, calls.results, *calls.arguments):
                for at in reversed(removed):
                    del column[at]

    def failing(self) -> set[Any]:
        """The owners of the calls that now give something else."""
        return {owner for calls in self._calls.values() for owner in calls.failing()}
