"""The batch dimensions that may vary, and the sizes for which a trace holds."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic
from torch.utils._sympy.functions import FloorDiv, Mod, PythonMod

from ..errors import CaptureError
from . import conditions
from .data.env import Env
from .graph import Origin, Size, computed_in

MaxShapes = Mapping[str, Sequence[int]]
# A batch's shapes, by key.
Shapes = Mapping[str, Sequence[int]]
# A key and an axis.
Place = tuple[str, int]
# Dimension number -> size.
Point = dict[int, int]


@dataclass
class Dim:
    label: str
    example: int
    high: int
    low: int = 1
    # Why `low` is above 1.
    reason: str = ""
    # Whether the user expects it to vary, and so would want to hear that it cannot.
    is_meant_to_vary: bool = True
    # Whether some micro-batches have nothing along it. The trace is that of the global batch, which has.
    may_be_empty: bool = False
    # Its sizes are multiples of this, and all the numbers above count those.
    unit: int = 1


def shapes_of(batch: Mapping[str, torch.Tensor]) -> dict[str, list[int]]:
    return {key: list(tensor.shape) for key, tensor in batch.items()}


def _size_in(shapes: Shapes, key: str, axis: int) -> int | None:
    return shapes[key][axis] if axis < len(shapes.get(key, ())) else None


def _pattern(seen: Sequence[Shapes], key: str, axis: int) -> tuple[int | None, ...]:
    return axis == 0, *(_size_in(shapes, key, axis) for shapes in seen)


def possible_bounds(seen: Sequence[Shapes], max_shapes: MaxShapes, floors: Mapping[str, int]) -> list[dict[Place, int]]:
    """The readings of `max_shapes`, with the likeliest first. `seen` has this rank's example, then any others.

    Dimension 0 always varies. A dimension that is not named may follow a named one that has its size in
    every example; or it may have that size by chance. `floors` has the least bound for dimension 0 of some keys.
    """
    example = seen[0]
    for key, bounds in max_shapes.items():
        if key not in example:
            raise CaptureError(f"max_shapes names '{key}', which is not in the example batch")
        if len(bounds) != len(example[key]) or any(b < s for b, s in zip(bounds, example[key], strict=True)):
            raise CaptureError(
                f"max_shapes['{key}'] is {list(bounds)}, which does not hold the example's {example[key]}"
            )
    named = {(key, axis): bound for key, bounds in max_shapes.items() for axis, bound in enumerate(bounds)}
    least: dict[object, int] = defaultdict(int)
    for key in floors.keys() & example.keys():
        least[_pattern(seen, key, 0)] = max(least[_pattern(seen, key, 0)], floors[key])
    leaders = [(_pattern(seen, *place), bound) for place, bound in named.items()]

    readings: list[dict[Place, int]] = []
    for followed in (dict(reversed(leaders)), dict(leaders), {p: bound for p, bound in leaders if p[0]}, {}):
        reading = {}
        for place in ((key, axis) for key, shape in example.items() for axis in range(len(shape))):
            pattern = _pattern(seen, *place)
            sizes = [size for size in pattern[1:] if size is not None]
            may_be_empty = 0 in sizes and any(sizes)
            own = max(*sizes, least[pattern]) if place[1] == 0 or may_be_empty else 0
            bound = max(named.get(place, followed.get(pattern, own)), 2 * may_be_empty)
            if bound > 1 and any(sizes):
                reading[place] = bound
        readings += [] if reading in readings else [reading]
    return readings


@dataclass(frozen=True)
class Settled:
    """What a trace has found out about the batch's dimensions, by their places."""

    bounds: Mapping[Place, int]
    units: Mapping[Place, int]
    lows: dict[Place, int]


class BatchShapes:
    """The dimensions in `bounds` vary; together, if they have one bound and one size in each of `seen`."""

    def __init__(
        self,
        batch: Mapping[str, torch.Tensor],
        bounds: Mapping[Place, int],
        seen: Sequence[Shapes],
        units: Mapping[Place, int] | None = None,
    ) -> None:
        self._batch, self._units = batch, units or {}
        self._bounds = bounds
        self._seen = seen
        self._dim_at: dict[Place, int] = {}
        self.dims: list[Dim] = []
        numbers: dict[object, int] = {}
        for (key, axis), bound in bounds.items():
            size, number = (
                batch[key].shape[axis],
                numbers.setdefault((_pattern(seen, key, axis), bound), len(self.dims)),
            )
            if number == len(self.dims):
                is_empty = any(_size_in(shapes, key, axis) == 0 for shapes in seen)
                label = f"dimension {axis} of '{key}'"
                unit, varies = self._units.get((key, axis), 1), axis == 0 or bound > size
                self.dims.append(Dim(label, size // unit, bound // unit, 1, "", varies, is_empty, unit))
            self._dim_at[key, axis] = number

    def __repr__(self) -> str:
        """It has all that a trace goes by."""
        return repr((self.dims, self._dim_at, self._bounds, self._units, self._seen))

    def having_seen(self, more: Sequence[Shapes]) -> BatchShapes:
        return BatchShapes(self._batch, self._bounds, [*self._seen, *more], self._units)

    def settled(self, lows: dict[Place, int]) -> Settled:
        return Settled(self._bounds, self._units, lows)

    def as_settled(self, settled: Settled) -> BatchShapes:
        return BatchShapes(self._batch, settled.bounds, self._seen, settled.units)

    def in_multiples(self, units: Mapping[int, int]) -> BatchShapes | None:
        """With some dimensions, by their numbers, in larger units. None unless the batches so far allow one.

        The samples stay single, since a step deals them out as they come.
        """
        wanted = {place: units[number] for place, number in self._dim_at.items() if number in units}
        samples = self._dim_at.get((self.sample_key() or "", 0))
        new = {
            place: unit
            for place, unit in wanted.items()
            if place not in self._units and self._dim_at[place] != samples and self._bounds[place] >= 2 * unit
            if all((_size_in(shapes, *place) or 0) % unit == 0 for shapes in self._seen)
        }
        return BatchShapes(self._batch, self._bounds, self._seen, {**self._units, **new}) if new else None

    def lows(self, dims: Sequence[Dim]) -> dict[Place, int]:
        return {place: dims[number].low for place, number in self._dim_at.items()}

    def is_split_by(self, shapes: Shapes) -> bool:
        """Whether a batch within the bounds gives different sizes to dimensions that have varied together."""
        sizes: dict[int, set[int]] = defaultdict(set)
        for place, number in self._dim_at.items():
            size = _size_in(shapes, *place)
            if size is None or not 0 <= size <= self.dims[number].high * self.dims[number].unit:
                return False
            sizes[number].add(size)
        return any(len(found) > 1 for found in sizes.values())

    def highest(self) -> dict[str, list[int]]:
        return self.at([dim.high for dim in self.dims])  # type: ignore[return-value]

    def emptiable_keys(self) -> set[str]:
        return {key for (key, axis), number in self._dim_at.items() if axis == 0 and self.dims[number].may_be_empty}

    def takes_empty(self, shapes: Shapes) -> bool:
        """Whether each dimension that is empty in a batch may be."""
        places = ((key, axis) for key, shape in shapes.items() for axis, size in enumerate(shape) if size == 0)
        fixed = {key: list(tensor.shape) for key, tensor in self._batch.items()}
        return all(
            self.dims[self._dim_at[p]].may_be_empty if p in self._dim_at else _size_in(fixed, *p) == 0 for p in places
        )

    def outgrown_keys(self, shapes: Shapes) -> list[str]:
        """Those that count something other than the samples, such as images, and have more rows than their bound."""
        key, highest = self.sample_key(), self.highest()
        firsts = {each: size for each in highest if highest[each] and (size := _size_in(shapes, each, 0)) is not None}
        if key not in firsts or firsts[key] > highest[key][0]:
            return []
        return [each for each, size in firsts.items() if size > highest[each][0]]

    def sample_key(self) -> str | None:
        """The key whose dimension 0 counts the samples: one of the most common size, and above 1 if any is."""
        sizes = {key: tensor.shape[0] for key, tensor in self._batch.items() if tensor.dim()}
        votes = Counter(sizes.values())
        emptiable = self.emptiable_keys()
        return max(
            sizes, key=lambda key: (key not in emptiable, (key, 0) in self._dim_at, votes[sizes[key]]), default=None
        )

    def at(self, sizes: Sequence[int | torch.SymInt]) -> dict[str, list[int | torch.SymInt]]:
        """The shape of each key, given the size of each varying dimension."""
        sizes = [size if dim.unit == 1 else size * dim.unit for size, dim in zip(sizes, self.dims, strict=True)]
        return {
            key: [
                sizes[self._dim_at[key, axis]] if (key, axis) in self._dim_at else size
                for axis, size in enumerate(tensor.shape)
            ]
            for key, tensor in self._batch.items()
        }


class Symbols:
    """Stands for the varying dimensions during one trace, which follows the branches of `hints`."""

    def __init__(self, dims: Sequence[Dim], hints: Sequence[int]) -> None:
        self.dims = [replace(dim) for dim in dims]
        self.hints = list(hints)
        self.env = Env()
        # For each size in the trace, the first line that makes a tensor with it.
        self.origins: dict[Size, Origin] = {}
        self.symbols: list[sympy.Symbol] = []
        self.sizes: list[torch.SymInt] = []
        for number, (dim, hint) in enumerate(zip(dims, hints, strict=True)):
            source = ConstantSource(f"dim{number}")
            symbol = self.env.create_symbol(hint, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=True)
            # With less room, ruling out a size of 1 would leave one value, for which the symbol is then replaced.
            self.env.constrain_symbol_range(symbol, 1, max(dim.high, 4))
            self.symbols.append(symbol)
            self.env.highs[symbol], self.env.hints[symbol] = dim.high, sympy.Integer(hint)
            self.env.emptiable.update([symbol] if dim.may_be_empty else [])
            self.sizes.append(self.env.create_symintnode(symbol, hint=hint, source=source))  # type: ignore[arg-type]

    def evaluate(self, size: Size, point: Point) -> int:
        """`size` at `point`; dimensions that the point leaves out are at their hints."""
        if isinstance(size, int):
            return size
        values = {s: sympy.Integer(point.get(n, self.hints[n])) for n, s in enumerate(self.symbols)}
        return int(size.xreplace(values))

    def failures(self, condition: sympy.Basic) -> list[Point]:
        """Where in the ranges `condition` fails; see `conditions.failures`."""
        ranges = {symbol: range(dim.low, dim.high + 1) for symbol, dim in zip(self.symbols, self.dims, strict=True)}
        found = conditions.failures(condition, ranges)
        return [{self.symbols.index(symbol): size for symbol, size in sizes.items()} for sizes in found]

    def divisors(self) -> dict[int, int]:
        """By the numbers of the dimensions that the trace divides into equal groups: the size of a group."""
        found: dict[int, int] = {}
        for guard in (guard.expr for guard in self.env.guards if isinstance(guard.expr, sympy.Eq)):
            parts = (part.args for part in guard.atoms(FloorDiv, Mod, PythonMod))
            divisions = [(self.symbols.index(a), int(b)) for a, b, *_ in parts if a in self.symbols and b.is_Integer]
            if divisions and not computed_in(guard) and len(self.failures(guard)) > conditions.FEW:
                found |= {number: math.lcm(found.get(number, 1), divisor) for number, divisor in divisions}
        return found

    def exclude(self, points: list[Point], reason: str) -> None:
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
