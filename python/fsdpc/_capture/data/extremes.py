"""Bounds the integers in a tensor by the way that it was computed, so that a size made of them has a bound."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import sympy
import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..graph import Call, Node, Read, Size, Value, View
from ..schemas import argument_of, name_of

_KEEP_VALUES = frozenset(
    {"clone", "_to_copy", "index", "index_select", "gather", "masked_select", "flip", "roll", "repeat", "take"}
    | {"max", "min", "amax", "amin", "sort", "topk", "median", "_unique2", "unique_dim", "unique_consecutive"}
)
_JOIN = frozenset({"cat", "stack", "maximum", "minimum"})
_POSITIONS = frozenset({"argmax", "argmin", "nonzero", "count_nonzero", "bincount", "histc"})


@dataclass(frozen=True)
class Extremes:
    """`high` is in terms of the batch's dimensions, and grows with them."""

    low: int
    high: Size


class IntegerBounds:
    """`at_bounds` replaces the computed symbols of a size by their upper bounds, and gives None if one has none.

    `is_size` says whether an expression is known not to be negative.
    """

    def __init__(
        self,
        producers: Mapping[Value, Node],
        constants: Mapping[str, torch.Tensor],
        at_bounds: Callable[[Size], Size | None],
        is_size: Callable[[sympy.Expr], bool],
    ) -> None:
        self._is_size = is_size
        self._producers, self._constants, self._at_bounds = producers, constants, at_bounds
        self._known: dict[Value, Extremes | None] = {}

    def of(self, item: object) -> Extremes | None:
        """Of a value, a number or a size. None if nothing is known."""
        if isinstance(item, int):
            return Extremes(int(item), int(item))
        if isinstance(item, sympy.Expr):
            return self._up_to(item) if self._is_size(item) else None
        if not isinstance(item, Value):
            return None
        if item not in self._known:
            self._known[item] = Extremes(0, 1) if item.type.dtype == torch.bool else self._of_value(item)
        return self._known[item]

    def _up_to(self, size: Size) -> Extremes | None:
        return None if (high := self._at_bounds(size)) is None else Extremes(0, high)

    def _of_value(self, value: Value) -> Extremes | None:
        node = self._producers.get(value)
        if isinstance(node, View):
            return self.of(node.source) if node.source.type.dtype == value.type.dtype else None
        if isinstance(node, Read):
            constant = self._constants.get(node.name)
            if node.kind != "buffer" or constant is None or constant.is_floating_point() or not constant.numel():
                return None
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                return Extremes(int(constant.min()), int(constant.max()))
        return self._of_call(node, value) if isinstance(node, Call) and node.operator.startswith("aten.") else None

    def _of_call(self, call: Call, value: Value) -> Extremes | None:
        name, operands = name_of(call), call.operands()
        if name in _POSITIONS or (name in _KEEP_VALUES and value is not call.results[0]):
            return self._of_positions(call)
        if name in ("zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones"):
            return self.of(int("ones" in name))
        if name == "scalar_tensor":
            return self.of(call.arguments[0])
        if name == "arange":
            return self._joined([0, *call.arguments[: 1 if call.operator == "aten.arange" else 2]])
        if name in _JOIN or call.operator in ("aten.max.other", "aten.min.other"):
            return self._joined(list(operands))
        if name in _KEEP_VALUES:
            return self.of(operands[0])
        if name == "where":
            return self._joined(call.arguments[1:3])
        if name == "constant_pad_nd":
            return self._joined([operands[0], argument_of(call, "value")])
        if name in ("sum", "cumsum"):
            sizes, axes = operands[0].type.sizes, argument_of(call, "dim")
            counted = [sizes[axis] for axis in ([axes] if isinstance(axes, int) else axes or ()) if sizes] or sizes
            return self._summed(operands[0], math.prod(counted))
        if name in ("scatter_add", "index_add") and len(call.arguments) == 4:
            added = self._summed(operands[2], math.prod(operands[1].type.sizes))
            return _plus(self.of(operands[0]), added)
        return self._of_arithmetic(name, call)

    def _of_positions(self, call: Call) -> Extremes | None:
        """Indices into the first operand, or counts of its elements."""
        sizes, name = call.operands()[0].type.sizes, name_of(call)
        axis = None if "unique" in name else argument_of(call, "dim")
        is_count = "unique" in name or name in ("count_nonzero", "bincount", "histc")
        if name == "bincount" and len(call.operands()) > 1:
            return None
        return self._up_to((sizes[axis] if isinstance(axis, int) and sizes else math.prod(sizes)) - int(not is_count))

    def _joined(self, items: list[object]) -> Extremes | None:
        found = [each for each in map(self.of, items) if each is not None]
        if len(found) < len(items):
            return None
        return Extremes(min(each.low for each in found), sympy.Max(*(each.high for each in found)))

    def _summed(self, value: Value, count: Size) -> Extremes | None:
        each, most = self.of(value), self._at_bounds(count)
        return None if each is None or most is None or each.low < 0 else Extremes(0, each.high * most)

    def _of_arithmetic(self, name: str, call: Call) -> Extremes | None:
        first, second = (self.of(each) for each in [*call.arguments, None][:2])
        if name in ("clamp", "clamp_max", "clamp_min"):
            floor, ceiling = (self.of(argument_of(call, key)) for key in ("min", "max"))
            lows = [each.low for each in (first, floor) if each is not None]
            highest = ceiling or first
            if not lows or highest is None:
                return None
            return Extremes(
                min(max(lows), ceiling.low if ceiling else max(lows)),
                sympy.Max(highest.high, floor.high if floor else 0),
            )
        if name == "remainder" and second is not None and second.low > 0:
            return Extremes(0, second.high - 1)
        if first is None or second is None or (len(call.arguments) > 2 and name != "div"):
            return None
        if name == "add":
            return _plus(first, second)
        if name == "sub" and sympy.S(second.high).is_Integer:
            return Extremes(first.low - int(second.high), first.high - second.low)
        if name == "mul" and first.low >= 0 and second.low >= 0:
            return Extremes(first.low * second.low, first.high * second.high)
        if name in ("div", "floor_divide") and first.low >= 0 and second.low > 0:
            return Extremes(0, sympy.floor(sympy.S(first.high) / second.low))
        return None


def _plus(first: Extremes | None, second: Extremes | None) -> Extremes | None:
    return None if first is None or second is None else Extremes(first.low + second.low, first.high + second.high)
