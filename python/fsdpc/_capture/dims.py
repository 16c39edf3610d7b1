"""The batch dimensions that may vary, and the sizes for which a trace holds."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from ..errors import CaptureError
from .graph import Size

MaxShapes = Mapping[str, Sequence[int]]
# Dimension number -> size.
Point = dict[int, int]

# A condition on several dimensions is tried at about this many combinations of sizes.
_GRID_POINTS = 1 << 12
# A branch taken at no more sizes than this may be a mere shortcut, and is looked at.
_MAX_PROBES = 3


@dataclass
class Dim:
    label: str
    example: int
    high: int
    low: int = 1
    # Why `low` is above 1.
    reason: str = ""


class BatchShapes:
    """Finds what varies: dimension 0, and the dimensions that `max_shapes` raises.

    Dimensions that agree in axis, example size and bound vary together.
    """

    def __init__(self, batch: Mapping[str, torch.Tensor], max_shapes: MaxShapes) -> None:
        for key in max_shapes:
            if key not in batch:
                raise CaptureError(f"max_shapes names '{key}', which is not in the example batch")
        self.dims: list[Dim] = []
        self._batch = batch
        self._dim_at: dict[tuple[str, int], int] = {}
        numbers: dict[tuple[int, int, int], int] = {}
        for key, tensor in batch.items():
            shape = list(tensor.shape)
            bounds = list(max_shapes.get(key, shape))
            if len(bounds) != len(shape) or any(b < s for b, s in zip(bounds, shape, strict=True)):
                raise CaptureError(f"max_shapes['{key}'] is {bounds}, which does not hold the example's {shape}")
            for axis, (size, bound) in enumerate(zip(shape, bounds, strict=True)):
                if bound > 1 and (axis == 0 or key in max_shapes):
                    number = numbers.setdefault((axis, size, bound), len(self.dims))
                    if number == len(self.dims):
                        self.dims.append(Dim(f"dimension {axis} of '{key}'", size, bound))
                    self._dim_at[key, axis] = number

    def sample_key(self) -> str | None:
        """The key whose dimension 0 counts the samples: one of the most common size, and above 1 if any is."""
        sizes = {key: tensor.shape[0] for key, tensor in self._batch.items() if tensor.dim()}
        votes = Counter(sizes.values())
        return max(sizes, key=lambda key: ((key, 0) in self._dim_at, votes[sizes[key]]), default=None)

    def shape_of(self, key: str, sizes: Sequence[int | torch.SymInt]) -> list[int | torch.SymInt]:
        """The shape of a batch key, given the size of each varying dimension."""
        return [
            sizes[self._dim_at[key, axis]] if (key, axis) in self._dim_at else size
            for axis, size in enumerate(self._batch[key].shape)
        ]


class Symbols:
    """Stands for the varying dimensions during one trace, which follows the branches of `hints`."""

    def __init__(self, dims: Sequence[Dim], hints: Sequence[int]) -> None:
        self.dims = [Dim(dim.label, dim.example, dim.high) for dim in dims]
        self.hints = list(hints)
        self.env = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, specialize_zero_one=False)
        self.symbols: list[sympy.Symbol] = []
        self.sizes: list[torch.SymInt] = []
        for number, (dim, hint) in enumerate(zip(dims, hints, strict=True)):
            source = ConstantSource(f"dim{number}")
            symbol = self.env.create_symbol(hint, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=True)
            self.env.constrain_symbol_range(symbol, 1, dim.high)
            self.symbols.append(symbol)
            self.sizes.append(self.env.create_symintnode(symbol, hint=hint, source=source))  # type: ignore[arg-type]

    def evaluate(self, size: Size, point: Point) -> int:
        """`size` at `point`; dimensions that the point leaves out are at their hints."""
        if isinstance(size, int):
            return size
        values = {s: sympy.Integer(point.get(n, self.hints[n])) for n, s in enumerate(self.symbols)}
        return int(size.xreplace(values))

    def points(self, expr: sympy.Basic) -> Iterator[tuple[Point, Any]]:
        """The value of `expr` over the ranges of the dimensions in it."""
        numbers = [n for n, symbol in enumerate(self.symbols) if symbol in expr.free_symbols]
        most = max(4, round(_GRID_POINTS ** (1 / max(1, len(numbers)))))
        for sizes in itertools.product(*(_spread(self.dims[n], most) for n in numbers)):
            point = dict(zip(numbers, sizes, strict=True))
            yield point, expr.xreplace({self.symbols[n]: sympy.Integer(s) for n, s in point.items()})

    def narrow(self, is_same_at: Callable[[Point], bool]) -> None:
        """Cuts each range down to where the branches that the trace took are the right ones.

        Libraries often branch on a size of 1 only to save a copy. `is_same_at` traces such
        a point by itself and tells whether it computes the same.
        """
        for guard in self.env.guards:
            failing = [point for point, holds in self.points(guard.expr) if not holds]
            # Once a symbol has been replaced by its value, the rest of the trace no longer follows it.
            if len(failing) <= _MAX_PROBES and guard.expr.free_symbols.isdisjoint(self.env.replacements):
                failing = [point for point in failing if not is_same_at(point)]
            if failing:
                self._exclude(failing, f"the code at {str(guard.sloc).strip('()')} depends on it")

    def _exclude(self, points: list[Point], reason: str) -> None:
        """Raises the one lower bound that rules out all the points at the least loss, if one does."""
        lows = {number: max(point[number] for point in points) + 1 for number in points[0]}
        best = min(lows, key=lambda number: (lows[number] - 1) / self.dims[number].high)
        if lows[best] <= self.dims[best].high or len(lows) == 1:
            self.raise_low(best, lows[best], reason)
        else:
            for number in lows:
                self.raise_low(number, None, reason)

    def raise_low(self, number: int, low: int | None, reason: str) -> None:
        """Rules out sizes below `low` or, without one, all but the largest."""
        dim = self.dims[number]
        low = dim.high if low is None else low
        if low > dim.low:
            dim.low, dim.reason = low, reason


def _spread(dim: Dim, most: int) -> list[int]:
    """Every size in the range or, of a long range, both ends and evenly spaced sizes between."""
    sizes = range(dim.low, dim.high + 1)
    if len(sizes) <= most:
        return list(sizes)
    return sorted({*sizes[:3], *sizes[-3:], *sizes[:: (len(sizes) // most) | 1]})
