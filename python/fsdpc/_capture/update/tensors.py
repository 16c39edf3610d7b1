"""Stand-ins for tensors. Each is a window onto a cell, whose value an operator in place replaces for all aliases."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._mode_utils import no_dispatch

from ...errors import CaptureError
from . import nodes
from .nodes import Node, Shape


class Window(NamedTuple):
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    offset: int = 0


class Operator(NamedTuple):
    """The detail of a "call". `arguments` is MLIR text, with a `{}` for each operand."""

    name: str
    arguments: str
    results: tuple[tuple[torch.dtype, Shape], ...]
    is_pointwise: bool = False


@dataclass(eq=False, slots=True)
class Cell:
    """A storage. `node` is row-major. `read_only` is what to call it in an error, if the step must not write it."""

    node: Node
    read_only: str = ""


class StandIn(torch.Tensor):
    """It has no data, and claims to be on the CPU."""

    stands_for = torch.Tensor
    cell: Cell
    window: Window

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *_: object, **__: object) -> Any:
        raise CaptureError("this tensor is left over from a trace of the optimizer's step(), and has no values")


_CPU = torch.device("cpu")


def over(cell: Cell, window: Window) -> StandIn:
    tensor: StandIn = torch.Tensor._make_wrapper_subclass(
        StandIn, window.shape, window.strides, window.offset, dtype=window.dtype, device=_CPU
    )
    tensor.cell, tensor.window = cell, window
    return tensor


def holding(node: Node) -> StandIn:
    """A tensor with a cell of its own."""
    if node.strides is not None and (order := nodes.memory_order(node.shape, node.strides)) is not None:
        return over(Cell(nodes.permuted(node, order)), Window(node.dtype, node.shape, node.strides))
    return over(Cell(nodes.contiguous(node)), Window(node.dtype, node.shape, nodes.row_major(node.shape)))


def read(tensor: StandIn) -> Node:
    node, (_, shape, strides, offset) = tensor.cell.node, tensor.window
    if shape == node.shape and not offset and strides == nodes.row_major(shape):
        return node
    return nodes.view(node, shape, strides, offset)


def write(tensor: StandIn, value: Node) -> None:
    cell, (dtype, shape, strides, offset) = tensor.cell, tensor.window
    value, order = nodes.expanded(nodes.cast(value, dtype), shape), nodes.memory_order(shape, strides)
    if value.strides is None and shape == cell.node.shape and strides == nodes.row_major(shape):
        cell.node = value
    elif order is not None and math.prod(shape) == math.prod(cell.node.shape):
        cell.node = nodes.view(nodes.contiguous(nodes.permuted(value, order)), cell.node.shape)
    else:
        old = cell.node
        base = nodes.make("clone", (old,), dtype, old.shape) if old.op == "view" else old
        arguments = f"{{}}, {{}}, {list(shape)}, {list(strides)}, {offset}"
        [cell.node] = call(Operator("aten.as_strided_scatter", arguments, ((dtype, old.shape),)), (base, value))


def call(operator: Operator, operands: tuple[Node, ...]) -> list[Node]:
    first = nodes.make("call", operands, *operator.results[0], operator)
    return [first, *(nodes.make("result", (first,), *type, at) for at, type in enumerate(operator.results) if at)]


def rebind(tensor: StandIn, other: StandIn) -> None:
    """Makes `tensor` an alias of `other`, as an assignment to `.data` does."""
    if tensor.window != other.window:
        with no_dispatch():
            vars(torch._C.TensorBase)["data"].__set__(tensor, other)
    tensor.cell, tensor.window = other.cell, other.window
