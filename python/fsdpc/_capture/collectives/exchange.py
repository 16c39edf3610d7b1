"""The one operator that all of a model's collectives are traced as, and the tensors that it can send."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..graph import EXCHANGE, Call, Node, Size, TensorType, Value, View

# The sum of a layer's statistics. To the loss it is a constant of the step, as a norm's statistics are.
STATISTICS = "statistics"
# With these, dimension 0 of the operand, or of the result, has a part for each rank.
_SENDS_PARTS = ("reduce_scatter", "all_to_all")
_YIELDS_PARTS = ("all_gather", "all_to_all")

torch.library.define("fsdpc::exchange", "(Tensor input, str kind, int ranks, int root) -> Tensor")


def _shape(input: Tensor, kind: str, ranks: int, _root: int) -> Tensor:
    part = input.shape[1:] if kind in _SENDS_PARTS else input.shape
    return input.new_empty((ranks, *part) if kind in _YIELDS_PARTS else part)


torch.library.register_fake("fsdpc::exchange", _shape)


def exchange(input: Tensor, kind: str, ranks: int, root: int = 0) -> Tensor:
    """Sums are taken in float32 or float64, which holds integers exactly."""
    wide = input.dtype
    if kind in ("all_reduce", "reduce_scatter", "maximum", STATISTICS):
        is_single = input.is_floating_point() and input.dtype != torch.float64 and kind != "maximum"
        wide = torch.float32 if is_single else torch.float64
    if input.is_complex() and wide != input.dtype:
        return torch.view_as_complex(exchange(torch.view_as_real(input), kind, ranks, root))
    result: Tensor = torch.ops.fsdpc.exchange(input.to(wide).contiguous(), kind, ranks, root)
    return result.to(input.dtype)


class Gathered(torch.autograd.Function):
    """Makes what an all-gather of `own` has yielded differentiable."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, gathered: Tensor) -> Tensor:
        ctx.shape = own.shape
        return gathered.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return exchange(gradient, "reduce_scatter", gradient.shape[0]).reshape(ctx.shape), None


def with_constant_sizes(nodes: Sequence[Node], highest: Callable[[Size], int]) -> Iterator[Node]:
    """Pads each rank's part to its bound. No batch and no data can then change what a rank sends."""
    for node in nodes:
        if not isinstance(node, Call) or node.operator != EXCHANGE:
            yield node
            continue
        source, kind, ranks, root = node.arguments
        assert isinstance(source, Value)
        assert isinstance(ranks, int)
        result, origin, dtype = node.results[0], node.origin, source.type.dtype

        def flat(*sizes: Size, dtype: torch.dtype = dtype) -> Value:
            return Value(TensorType(dtype, sizes, ()).row_major())

        sent, received = (ranks if kind in kinds else 1 for kinds in (_SENDS_PARTS, _YIELDS_PARTS))
        part = source.type.sizes[kind in _SENDS_PARTS :]
        length = math.prod(part)
        bound, rows = max(1, highest(length)), flat(sent, length)
        padded, yielded = rows if length == bound else flat(sent, bound), flat(received * bound)
        yield View(source, 0, rows, origin)
        if padded is not rows:
            yield Call("aten.constant_pad_nd", [rows, [0, bound - length]], [padded], origin)
        yield View(padded, 0, operand := flat(sent * bound), origin)
        yield replace(node, arguments=[operand, "all_reduce" if kind == STATISTICS else kind, root], results=[yielded])
        strides = TensorType(dtype, part, ()).row_major().strides
        seen = Value(TensorType(dtype, result.type.sizes, (bound, *strides) if kind in _YIELDS_PARTS else strides))
        yield View(yielded, 0, seen, origin)
        yield Call("aten.clone", [seen], [result], origin)
