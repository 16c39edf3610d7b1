"""Appends calls to a graph without running them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from ..graph import Call, Node, Origin, Size, TensorType, Value, View


def float64(sizes: Sequence[Size] = ()) -> TensorType:
    return TensorType(torch.float64, tuple(sizes), ()).row_major()


def mapped(arguments: Sequence[object], new: Callable[[Value], Value]) -> list[object]:
    return [mapped(a, new) if isinstance(a, list) else new(a) if isinstance(a, Value) else a for a in arguments]


@dataclass(frozen=True)
class Builder:
    """Its arithmetic is in float64, and the second operand of each operation is a scalar or has the first's shape."""

    nodes: list[Node]
    origin: Origin
    # Whether a size is 0 in some micro-batches.
    may_be_zero: Callable[[object], bool] = lambda size: False

    def call(self, operator: str, *arguments: object, type: TensorType) -> Value:
        result = Value(type)
        self.nodes.append(Call(operator, list(arguments), [result], self.origin))
        return result

    def copy(self, node: View | Call, new: Callable[[Value], Value]) -> list[Value]:
        """Repeats `node` on new operands, and returns the results."""
        if isinstance(node, View):
            return [self.view(new(node.source), node.offset, node.result.type)]
        results = [Value(result.type) for result in node.results]
        self.nodes.append(replace(node, arguments=mapped(node.arguments, new), results=results))
        return results

    def view(self, source: Value, offset: Size, type: TensorType) -> Value:
        result = Value(type)
        self.nodes.append(View(source, offset, result, self.origin))
        return result

    def wide(self, quantity: Value | Size | float) -> Value:
        """A row-major float64 tensor; a scalar if it has one element."""
        if not isinstance(quantity, Value):
            return self.call("aten.scalar_tensor", quantity, torch.float64, type=float64())
        sizes = quantity.type.sizes
        if quantity.type != float64(sizes):
            quantity = self.call("aten._to_copy", quantity, torch.float64, type=float64(sizes))
        return self.view(quantity, 0, float64()) if sizes and set(sizes) == {1} else quantity

    def narrow(self, value: Value, type: TensorType) -> Value:
        """The reverse of `wide`."""
        if value.type.sizes != type.sizes:
            value = self.view(value, 0, float64(type.sizes))
        if not type.dtype.is_floating_point:
            value = self.call("aten.round", value, type=value.type)
        return value if value.type == type else self.call("aten._to_copy", value, type.dtype, type=type)

    def _binary(self, operator: str, first: Value | Size | float, second: Value | Size | float) -> Value:
        left = self.wide(first)
        return self.call(operator, left, self.wide(second), type=left.type)

    def times(self, first: Value | Size | float, second: Value | Size | float) -> Value:
        """A mean over nothing is NaN, but times its count it is the sum, which is 0."""
        product = self.wide(first) if second == 1 else self._binary("aten.mul.Tensor", first, second)
        return self.unless_zero(self.wide(second), product, 0) if self.may_be_zero(second) else product

    def minus(self, first: Value | Size | float, second: Value | Size | float) -> Value:
        return self._binary("aten.sub.Tensor", first, second)

    def over(self, first: Value | Size | float, second: Value | Size | float) -> Value:
        return self._binary("aten.div.Tensor", first, second)

    def unless_zero(self, count: Value, value: Value, otherwise: float) -> Value:
        is_zero = self.call("aten.eq.Scalar", count, 0, type=TensorType(torch.bool, (), ()))
        return self.call("aten.masked_fill.Scalar", value, is_zero, otherwise, type=value.type.row_major())
