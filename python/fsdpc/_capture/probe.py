"""Finds out which tensors and numbers of a trace grow with the number of samples.

Where dimension 0 of the batch is a symbol, the sizes say so. Where it is fixed, as in a batch of one sample or after
`len(x)`, forward is traced at another size too, and the two graphs are compared.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes

from ..errors import CaptureError
from .dims import BatchShapes, Shapes, Symbols
from .graph import Call, Graph, Origin, Size, Value, to_size

Sizes = Mapping[str, Sequence[int | torch.SymInt]]

# The degree of a number that changes with the batch, but not as a power of its size, as `len(x) - 1` does.
IRREGULAR = math.nan


class Growth:
    """Gives degrees: 1 for what doubles with the samples, 0 for what stays. This base class knows none of them."""

    is_known = False

    def of_value(self, value: Value) -> int | None:
        """The degree of the number of elements, if it is known."""
        return None

    def of_argument(self, call: Call, index: int) -> float:
        return 0

    def of_constant(self, name: str) -> float:
        """The degree of the number in a constant tensor, such as `torch.tensor(len(x))`."""
        return 0

    def repeats_of(self, call: Call) -> Sequence[Call]:
        """If a Python loop makes the call once for each sample, all of those calls."""
        return ()


def _degree(small: float, large: float, ratio: float) -> float:
    if small == large or (math.isnan(small) and math.isnan(large)):
        return 0
    return next((d for d in (1, -1) if math.isclose(large, small * ratio**d, rel_tol=1e-6)), IRREGULAR)


def _degree_of_size(small: int, large: int, ratio: float) -> int:
    """Rounded, so that a slice that leaves out one sample still counts as linear."""
    return 0 if small == large else max(1, math.floor(math.log(max(large, 1) / max(small, 1), ratio) + 0.2))


class _FromSymbols(Growth):
    is_known = True

    def __init__(self, symbols: Symbols, numbers: Sequence[int]) -> None:
        self._symbols = symbols
        self._points = [dict.fromkeys(numbers, size) for size in (1 << 10, 1 << 11)]
        self._of_sizes = functools.cache(self._degree_of)

    def _at_both(self, size: Size) -> tuple[int, int]:
        small, large = (self._symbols.evaluate(size, point) for point in self._points)
        return small, large

    def _degree_of(self, sizes: tuple[Size, ...]) -> int:
        return _degree_of_size(*self._at_both(math.prod(sizes)), 2)

    def of_value(self, value: Value) -> int:
        return self._of_sizes(value.type.sizes)

    def of_argument(self, call: Call, index: int) -> float:
        argument = call.arguments[index]
        return _degree(*self._at_both(argument), 2) if isinstance(argument, sympy.Expr) else 0


def _calls_by_line(graph: Graph) -> dict[tuple[str, Origin], list[Call]]:
    calls = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node, Call):
            calls[node.operator, node.origin].append(node)
    return calls


class _FromComparison(Growth):
    """`other` was traced with `ratio` times the samples of `graph`."""

    is_known = True

    def __init__(self, graph: Graph, other: Graph, ratio: float, symbols: Symbols) -> None:
        self._constants, self._ratio, self._symbols = (graph.constants, other.constants), ratio, symbols
        self._twins: dict[Call, Call] = {}
        self._repeats: dict[Call, list[Call]] = {}
        self._degrees: dict[Value, int] = {}
        self._compare(list(graph.inputs.values()), list(other.inputs.values()))
        others = _calls_by_line(other)
        for line, calls in _calls_by_line(graph).items():
            # A line may make a call for each sample, and then some more for all of them.
            repeated = (len(others[line]) - len(calls)) / (ratio - 1)
            if repeated.is_integer() and 0 <= repeated <= len(calls):
                repeats, rest = calls[: int(repeated)], calls[int(repeated) :]
                self._repeats.update(dict.fromkeys(repeats, repeats))
                self._twins.update(zip(reversed(rest), reversed(others[line]), strict=False))
        for call, twin in self._twins.items():
            self._compare([*call.operands(), *call.results], [*twin.operands(), *twin.results])

    def _compare(self, values: Sequence[Value], twins: Sequence[Value]) -> None:
        for pair in zip(values, twins, strict=True) if len(values) == len(twins) else ():
            own, other = (self._symbols.evaluate(math.prod(value.type.sizes), {}) for value in pair)
            self._degrees[pair[0]] = max(self._degrees.get(pair[0], 0), _degree_of_size(own, other, self._ratio))

    def of_value(self, value: Value) -> int | None:
        return self._degrees.get(value)

    def of_argument(self, call: Call, index: int) -> float:
        twin = self._twins.get(call)
        if twin is None or index >= len(twin.arguments):
            return 0
        own, other = call.arguments[index], twin.arguments[index]
        own = self._symbols.evaluate(own, {}) if isinstance(own, sympy.Expr) else own
        return (
            _degree(own, other, self._ratio) if isinstance(own, int | float) and isinstance(other, int | float) else 0
        )

    def of_constant(self, name: str) -> float:
        own, other = (constants.get(name) for constants in self._constants)
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            if own is None or other is None or own.numel() != 1 or other.numel() != 1 or own.is_complex():
                return 0
            return _degree(own.item(), other.item(), self._ratio)

    def repeats_of(self, call: Call) -> Sequence[Call]:
        return self._repeats.get(call, ())


class _NeedsComparison(CaptureError):
    """Ends a trace that cannot go on without a second one. Traces do not nest."""


@dataclass(frozen=True)
class Probe:
    symbols: Symbols
    # Dimension 0 of each key that has samples, and that of the key that counts the samples.
    first_sizes: Sequence[int | torch.SymInt]
    samples: int | torch.SymInt
    # Whether a trace at another size has been tried.
    has_tried: bool
    # A trace at another size, and how many times the samples it has.
    other: tuple[Graph, float] | None

    def from_symbols(self) -> Growth | None:
        """None if the trace so far has fixed a number of samples."""
        symbols, sizes = self.symbols, [to_size(size) for size in self.first_sizes]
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
        return _FromSymbols(symbols, numbers)

    def from_comparison(self, graph: Graph) -> Growth:
        if not self.has_tried:
            raise _NeedsComparison
        return Growth() if self.other is None else _FromComparison(graph, *self.other, self.symbols)


def _keys_with_samples(example: Shapes) -> list[str]:
    """Beside larger first dimensions, a key of one element is a setting."""
    has_several = any(shape and shape[0] > 1 for shape in example.values())
    return [key for key, shape in example.items() if shape and not (has_several and math.prod(shape) == 1)]


def _other_sizes(example: Shapes, samples: int) -> Iterator[tuple[Sizes, float]]:
    """If the step fails with all keys resized, some are meant to broadcast, or are tables such as class weights."""
    firsts = {key: example[key][0] for key in _keys_with_samples(example)}
    choices = [
        tuple(firsts),
        tuple(key for key, first in firsts.items() if first > 1),
        tuple(key for key, first in firsts.items() if first == samples),
    ]
    for keys, ratio in itertools.product(filter(None, dict.fromkeys(choices)), (2, 0.5)):
        if all(firsts[key] * ratio % 1 == 0 for key in keys):
            yield {**example, **{key: [int(firsts[key] * ratio), *example[key][1:]] for key in keys}}, ratio


def run_with_probe(
    run: Callable[[Sizes, ShapeEnv | None, Probe | None], Graph], shapes: BatchShapes, hints: Sequence[int]
) -> tuple[Graph, Symbols]:
    """Has `run` trace the whole step, along the branches that it takes at the sizes `hints`."""
    example = {key: list(map(int, shape)) for key, shape in shapes.at(hints).items()}
    sample_key = shapes.sample_key()

    def trace(has_tried: bool, other: tuple[Graph, float] | None) -> tuple[Graph, Symbols]:
        symbols = Symbols(shapes.dims, hints)
        sizes = shapes.at(symbols.sizes)
        firsts = [sizes[key][0] for key in _keys_with_samples(example)]
        probe = Probe(symbols, firsts, 1 if sample_key is None else sizes[sample_key][0], has_tried, other)
        return run(sizes, symbols.env if hints else None, probe), symbols

    with contextlib.suppress(_NeedsComparison):
        return trace(False, None)
    other = None
    for sizes, ratio in _other_sizes(example, 1 if sample_key is None else example[sample_key][0]):
        with contextlib.suppress(CaptureError):
            other = run(sizes, None, None), ratio
            break
    return trace(True, other)
