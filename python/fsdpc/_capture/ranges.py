"""Cuts the range of each batch dimension down to the sizes at which a trace took the right branches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

import sympy
import torch
from torch.fx.experimental import _config as shape_config

from ..errors import CaptureError
from .conditions import FEW
from .data.env import Env
from .data.findings import NeedsFullTrace
from .dims import Point, Symbols
from .graph import computed_in
from .outline import differing_sizes, part_at_copy

# Traces the step at given sizes of the varying dimensions.
OutlineAt = Callable[[Sequence[int | torch.SymInt], Env | None], list[object]]


def allowing_size_one() -> AbstractContextManager[object]:
    """Otherwise PyTorch assumes, without a guard, that no symbolic size is 1."""
    return shape_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined,no-any-return]


def outline_again(symbols: Symbols, outline_at: OutlineAt) -> list[object]:
    """With the same names for the sizes. The conditions that it places on them join those of `symbols`."""
    again = Symbols(symbols.dims, symbols.hints)
    outline = outline_at(again.sizes, again.env)
    symbols.env.guards += [
        guard for guard in again.env.guards if guard.expr not in {each.expr for each in symbols.env.guards}
    ]
    symbols.env.replacements.update({s: size for s, size in again.env.replacements.items() if s in symbols.symbols})
    return outline


class Narrower:
    """Libraries often branch on a size of 1 only to save a copy. So where a branch goes the other way at a few
    points, each is traced by itself, and stays in the range if the model's code does the same there.

    The dimensions that a point leaves out stay symbolic in its trace, whose own branches are treated likewise.
    `outline` gives the outline of the trace that `symbols` stood in.
    """

    def __init__(self, symbols: Symbols, outline: Callable[[], list[object]], outline_at: OutlineAt) -> None:
        self._symbols = symbols
        self._outline = outline
        self._outline_at = outline_at
        # Points that remain to be traced, each with the branch that asks for it.
        self._pending: list[tuple[Point, str]] = []

    def run(self) -> None:
        self._follow_branches(self._symbols, {})
        done: list[Point] = []
        while self._pending:
            # A point of one dimension may rule out several of two.
            self._pending.sort(key=lambda entry: len(entry[0]))
            point, reason = self._pending.pop(0)
            if point not in done and all(size >= self._symbols.dims[n].low for n, size in point.items()):
                done.append(point)
                if not self._is_same_at(point, reason):
                    self._symbols.exclude([point], reason)

    def _branches(self, traced: Symbols) -> Iterator[tuple[sympy.Basic, str, bool]]:
        """Each condition of a trace, a reason that names its line, and whether it has fixed a symbol."""
        renamed = dict(zip(traced.symbols, self._symbols.symbols, strict=True))
        # A condition on a computed size is checked at run time.
        for guard in (guard for guard in traced.env.guards if not computed_in(guard.expr)):
            has_fixed = not guard.expr.free_symbols.isdisjoint(traced.env.replacements)
            # The graph holds this float. No outline shows one that a derivative made, as that of `var` does.
            has_fixed |= isinstance(guard.expr, sympy.Eq) and guard.expr.has(sympy.Float)
            yield guard.expr.xreplace(renamed), f"the code at {str(guard.sloc).strip('()')} depends on it", has_fixed

    def _follow_branches(self, traced: Symbols, point: Point) -> None:
        for condition, reason, has_fixed in self._branches(traced):
            failing = [point | each for each in self._symbols.failures(condition)]
            # Once a symbol has been replaced by its value, the rest of the trace no longer follows it.
            if failing and (len(failing) > FEW or has_fixed):
                self._symbols.exclude(failing, reason)
            else:
                self._pending += [(each, reason) for each in failing]

    def _is_same_at(self, point: Point, reason: str) -> bool:
        symbols = self._symbols
        known = {n: dim.high for n, dim in enumerate(symbols.dims) if dim.low == dim.high} | point
        traced = Symbols(symbols.dims, symbols.hints)
        sizes = [known.get(number, size) for number, size in enumerate(traced.sizes)]
        try:
            outlines = self._outline(), self._outline_at(sizes, traced.env if len(known) < len(sizes) else None)
        except CaptureError:
            return False
        fixed = {symbols.symbols[number]: sympy.Integer(size) for number, size in known.items()}
        renamed = dict(zip(traced.symbols, symbols.symbols, strict=True))
        unequal: list[Point] = []
        for pair in set(differing_sizes(*outlines)):
            if pair is None:
                if part_at_copy(*outlines):
                    raise NeedsFullTrace
                return False
            one, other = sympy.S(pair[0]).xreplace(fixed), sympy.S(pair[1]).xreplace(renamed)
            unequal += symbols.failures(sympy.Eq(one, other, evaluate=False))
        if unequal and (len(unequal) > FEW or {} in unequal):
            return False
        self._pending += [(point | each, reason) for each in unequal]
        self._follow_branches(traced, point)
        return True
