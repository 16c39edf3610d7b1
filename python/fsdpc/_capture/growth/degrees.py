"""A degree is 1 for what doubles with the samples, -1 for what halves, and 0 for what stays."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import sympy

from ..dims import Symbols
from ..graph import Call, Graph, Size, Value

# The degree of a number that changes with the batch, but not as a power of its size, as `len(x) - 1` does.
IRREGULAR = math.nan


class Growth:
    """This base class knows no degree."""

    is_known = False

    def of_value(self, value: Value) -> int | None:
        """The degree of the number of elements, if it is known."""
        return None

    def of_axis(self, value: Value, axis: int) -> int:
        return 0

    def of_argument(self, call: Call, index: int) -> float:
        return 0

    def of_constant(self, value: Value) -> tuple[float, float]:
        """The degree of the number that fills a constant, such as `torch.tensor(len(x))`, and that number."""
        return 0, 0

    def pieces_of(self, call: Call) -> Sequence[Value] | None:
        """If a Python loop makes the call for each sample or chunk, the operands that are not of the whole batch."""
        return None

    def is_sum_of_loop(self, value: Value) -> bool:
        return False

    def is_unexplained(self, call: Call, operand: Value) -> bool:
        """Whether other code computes this operand at another number of samples."""
        return False


def degree_of_number(own: float, other: float, ratio: float) -> float:
    if own == other or (math.isnan(own) and math.isnan(other)):
        return 0
    return next((d for d in (1, -1) if math.isclose(other, own * ratio**d, rel_tol=1e-6)), IRREGULAR)


def degree_of_size(own: int, other: int, ratio: float) -> int:
    """Rounded, so that a slice that leaves out one sample still counts as linear."""
    return 0 if own == other else max(1, math.floor(math.log(max(other, 1) / max(own, 1), ratio) + 0.2))


class FromSymbols(Growth):
    """`numbers` are those of the symbols that count samples. A computed size counts at its bound."""

    is_known = True

    def __init__(self, symbols: Symbols, numbers: Sequence[int], graph: Graph) -> None:
        self._symbols, self._graph = symbols, graph
        self._points = [dict.fromkeys(numbers, size) for size in (1 << 10, 1 << 11)]
        self._of_sizes = functools.cache(self._degree_of)

    def _at_both(self, size: Size) -> tuple[int, int]:
        small, large = (self._symbols.evaluate(self._graph.at_bounds(size) or 0, point) for point in self._points)
        return small, large

    def _degree_of(self, sizes: tuple[Size, ...]) -> int:
        return degree_of_size(*self._at_both(math.prod(sizes)), 2)

    def of_value(self, value: Value) -> int:
        return self._of_sizes(value.type.sizes)

    def of_axis(self, value: Value, axis: int) -> int:
        return self._of_sizes((value.type.sizes[axis],)) if value.type.sizes else 0

    def of_argument(self, call: Call, index: int) -> float:
        argument = call.arguments[index]
        return degree_of_number(*self._at_both(argument), 2) if isinstance(argument, sympy.Expr) else 0
