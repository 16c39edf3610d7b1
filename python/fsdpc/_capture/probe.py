"""Finds out which tensors and numbers of a trace grow with the number of samples.

Where dimension 0 of the batch is a symbol, the sizes say so. Where it is fixed, as in a batch of one sample or after
`len(x)`, forward is traced at another size too, and the two graphs are compared.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import sympy
import torch

from ..errors import CaptureError
from .data.env import Env
from .dims import BatchShapes, Shapes, Symbols
from .graph import Graph, to_size
from .growth import Comparison, FromSymbols, Growth

Sizes = Mapping[str, Sequence[int | torch.SymInt]]


class NeedsComparison(CaptureError):
    """Ends a trace that cannot go on without a second one. Traces do not nest."""

    def __init__(self, tables: Collection[str]) -> None:
        super().__init__("the step must be traced at another size")
        self.tables = tables


@dataclass(frozen=True)
class Probe:
    symbols: Symbols
    # Dimension 0 of each key that has samples, and that of the key that counts the samples.
    first_sizes: Mapping[str, int | torch.SymInt]
    samples: int | torch.SymInt
    # The keys whose dimension 0 has turned out not to count samples.
    tables: frozenset[str]
    # Whether a trace at another size has been tried.
    has_tried: bool
    # A trace at another size, and how many times the samples it has.
    other: tuple[Graph, float] | None

    def with_tables(self, tables: Collection[str]) -> Probe:
        firsts = {key: size for key, size in self.first_sizes.items() if key not in tables}
        is_counted_by_table = any(self.first_sizes.get(key) is self.samples for key in tables)
        samples = next(iter(firsts.values())) if is_counted_by_table else self.samples
        return Probe(self.symbols, firsts, samples, self.tables | set(tables), has_tried=False, other=None)

    def from_symbols(self, graph: Graph) -> Growth | None:
        """None if the trace so far has fixed a number of samples."""
        symbols, sizes = self.symbols, [sympy.S(to_size(size)).as_coeff_Mul()[1] for size in self.first_sizes.values()]
        if not all(size in symbols.symbols for size in sizes):
            return None
        numbers = sorted({symbols.symbols.index(size) for size in sizes})

        def holds_at(guard: sympy.Basic, number: int, step: int) -> bool:
            sizes = {
                s: hint + step * (n == number)
                for n, (s, hint) in enumerate(zip(symbols.symbols, symbols.hints, strict=True))
            }
            return min(sizes.values()) > 0 and bool(guard.xreplace({s: sympy.Integer(n) for s, n in sizes.items()}))

        for number in numbers:
            guards = (guard.expr for guard in symbols.env.guards if symbols.symbols[number] in guard.expr.free_symbols)
            if any(not holds_at(guard, number, 2) and not holds_at(guard, number, -2) for guard in guards):
                return None
        return FromSymbols(symbols, numbers, graph)

    def from_comparison(self, graph: Graph) -> Growth:
        if not self.has_tried:
            raise NeedsComparison(self.tables)
        return Growth() if self.other is None else Comparison(graph, *self.other, self.symbols)


def _keys_with_samples(example: Shapes) -> list[str]:
    """Beside larger first dimensions, a key of one element is a setting."""
    has_several = any(shape and shape[0] > 1 for shape in example.values())
    return [key for key, shape in example.items() if shape and not (has_several and math.prod(shape) == 1)]


def _other_sizes(example: Shapes, samples: int, tables: Collection[str]) -> Iterator[tuple[Sizes, float]]:
    """If the step fails with all keys resized, some are meant to broadcast, or are tables such as class weights."""
    firsts = {key: example[key][0] for key in _keys_with_samples(example) if key not in tables}
    choices = [
        tuple(firsts),
        tuple(key for key, first in firsts.items() if first > 1),
        tuple(key for key, first in firsts.items() if first == samples),
    ]
    # Sizes 1 and 2 would not tell `max(len(x) - 1, 1)` from a constant.
    ratios = (4, 2) if samples == 1 else (2, 0.5)
    for keys, ratio in itertools.product(filter(None, dict.fromkeys(choices)), ratios):
        if all(firsts[key] * ratio % 1 == 0 for key in keys):
            yield {**example, **{key: [int(firsts[key] * ratio), *example[key][1:]] for key in keys}}, ratio


def run_with_probe(
    run: Callable[[Sizes, Env | None, Probe | None], Graph], shapes: BatchShapes, hints: Sequence[int]
) -> tuple[Graph, Symbols]:
    """Has `run` trace the whole step, along the branches that it takes at the sizes `hints`."""
    example = {key: list(map(int, shape)) for key, shape in shapes.at(hints).items()}
    sample_key = shapes.sample_key()

    def trace(tables: Collection[str] | None) -> tuple[Graph, Symbols]:
        """With `tables`, it first traces at another size, in which those keys stay as they are."""
        other = None
        samples = 1 if sample_key is None else example[sample_key][0]
        for resized, ratio in () if tables is None else _other_sizes(example, samples, tables):
            with contextlib.suppress(CaptureError):
                other = run(resized, None, None), ratio
                break
        symbols, known = Symbols(shapes.dims, hints), frozenset(tables or ())
        sizes = shapes.at(symbols.sizes)
        firsts = {key: sizes[key][0] for key in _keys_with_samples(example) if key not in known}
        counted = firsts.get(sample_key or "", next(iter(firsts.values()), 1))
        probe = Probe(symbols, firsts, counted, known, tables is not None, other)
        return run(sizes, symbols.env, probe), symbols

    tables = None
    while True:
        try:
            return trace(tables)
        except NeedsComparison as need:
            tables = need.tables
