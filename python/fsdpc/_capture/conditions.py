"""Finds the sizes at which a condition on batch dimensions fails. Each size is tried, or covered by a proof."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import sympy
from torch.utils._sympy import functions
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

Box = Mapping[sympy.Symbol, range]
Sizes = dict[sympy.Symbol, int]

# Up to this many failures are listed in full.
FEW = 3
# A box of up to this many combinations of sizes is evaluated as one array.
_ARRAY_SIZE = 1 << 20
# After this many arrays, the combinations that are left count as failures.
_MAX_ARRAYS = 128

_BINARY: dict[type, Callable[[Any, Any], Any]] = {
    sympy.Add: numpy.add,
    sympy.Mul: numpy.multiply,
    sympy.And: numpy.logical_and,
    sympy.Or: numpy.logical_or,
    sympy.Eq: numpy.equal,
    sympy.Ne: numpy.not_equal,
    sympy.Lt: numpy.less,
    sympy.Le: numpy.less_equal,
    sympy.Gt: numpy.greater,
    sympy.Ge: numpy.greater_equal,
    functions.FloorDiv: numpy.floor_divide,
    functions.CleanDiv: numpy.floor_divide,
    functions.Mod: numpy.mod,
    functions.PythonMod: numpy.mod,
    functions.Max: numpy.maximum,
    functions.Min: numpy.minimum,
    functions.IntTrueDiv: numpy.true_divide,
    functions.FloatTrueDiv: numpy.true_divide,
}
_UNARY: dict[type, Callable[[Any], Any]] = {
    sympy.Not: numpy.logical_not,
    functions.ToFloat: numpy.float64,
    functions.TruncToInt: lambda values: numpy.trunc(values).astype(numpy.int64),
    functions.FloorToInt: lambda values: numpy.floor(values).astype(numpy.int64),
    functions.CeilToInt: lambda values: numpy.ceil(values).astype(numpy.int64),
}


def _number(value: sympy.Basic) -> bool | int | float:
    return bool(value) if value in (sympy.true, sympy.false) else int(value) if value.is_Integer else float(value)


def _evaluate(expr: sympy.Basic, axes: Mapping[sympy.Symbol, Any]) -> Any:
    """`expr` over the grid that the arrays in `axes` span."""
    if expr.is_Atom:
        return axes[expr] if expr.is_Symbol else _number(expr)
    if type(expr) in _BINARY:
        return functools.reduce(_BINARY[type(expr)], (_evaluate(part, axes) for part in expr.args))
    if type(expr) in _UNARY:
        return _UNARY[type(expr)](_evaluate(expr.args[0], axes))
    if isinstance(expr, sympy.Pow) and expr.exp.is_Integer and expr.exp > 0:
        return _evaluate(expr.base, axes) ** int(expr.exp)
    # SymPy evaluates any other function, one combination at a time.
    symbols = list(expr.free_symbols)

    def at(*sizes: int) -> bool | int | float:
        return _number(expr.xreplace(dict(zip(symbols, map(sympy.Integer, sizes), strict=True))))

    return numpy.array(numpy.frompyfunc(at, len(symbols), 1)(*(axes[symbol] for symbol in symbols)).tolist())


def _is_proven(condition: sympy.Basic, box: Box) -> bool:
    """By the signs of a polynomial's coefficients around the lowest corner, or by interval arithmetic."""
    if isinstance(condition, sympy.Rel):
        shift = {symbol: sizes[0] + sympy.Dummy(integer=True, nonnegative=True) for symbol, sizes in box.items()}
        if condition.func(sympy.expand((condition.lhs - condition.rhs).xreplace(shift)), 0) is sympy.true:
            return True
    bounds = bound_sympy(condition, {symbol: ValueRanges(sizes[0], sizes[-1]) for symbol, sizes in box.items()})
    return bounds.lower is sympy.true


def _failures_in_array(condition: sympy.Basic, box: Box) -> list[Sizes]:
    axes = dict(zip(box, numpy.ix_(*(numpy.arange(sizes.start, sizes.stop) for sizes in box.values())), strict=True))
    with numpy.errstate(all="ignore"):
        holds = numpy.broadcast_to(_evaluate(condition, axes), [len(sizes) for sizes in box.values()])
    places = numpy.argwhere(numpy.logical_not(holds))
    rows = sorted({*range(min(FEW + 1, len(places))), *(places.argmax(0) if len(places) else ())})
    return [{symbol: box[symbol][places[row, axis]] for axis, symbol in enumerate(box)} for row in rows]


def failures(condition: sympy.Basic, ranges: Box) -> list[Sizes]:
    """All failures if there are `FEW` at most. Otherwise more than that, among them the highest in each dimension."""
    found: list[Sizes] = []
    boxes = [{symbol: sizes for symbol, sizes in ranges.items() if symbol in condition.free_symbols}]
    arrays = 0
    while boxes:
        box = boxes.pop()
        volume = math.prod(len(sizes) for sizes in box.values())
        if not volume or (len(found) > FEW and all(any(f[s] >= box[s][-1] for f in found) for s in box)):
            continue
        if volume <= _ARRAY_SIZE and arrays < _MAX_ARRAYS:
            found += _failures_in_array(condition, box)
            arrays += 1
        elif not _is_proven(condition, box):
            if arrays == _MAX_ARRAYS:
                found += [{symbol: sizes[-1] for symbol, sizes in box.items()}] * (FEW + 1)
                continue
            longest = max(box, key=lambda symbol: len(box[symbol]))
            half = len(box[longest]) // 2
            boxes += [{**box, longest: box[longest][:half]}, {**box, longest: box[longest][half:]}]
    return found
