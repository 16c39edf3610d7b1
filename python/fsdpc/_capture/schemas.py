"""Reads a traced call by its operator's schema, and runs one on real tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .graph import Call, Size, Value, View


def name_of(call: Call) -> str:
    """Without the overload, and the same for the form that works in place."""
    return call.operator.split(".")[1].removesuffix("_")


def overload_of(call: Call) -> Any:
    namespace, name, overload = [*call.operator.split("."), "default"][:3]
    return getattr(getattr(getattr(torch.ops, namespace), name), overload)


def argument_of(call: Call, name: str) -> Any:
    for index, argument in enumerate(overload_of(call)._schema.arguments):
        if argument.name == name:
            return call.arguments[index] if index < len(call.arguments) else argument.default_value
    return None


def is_pointwise(call: Call) -> bool:
    return torch.Tag.pointwise in overload_of(call).tags


def yielded_by(call: Call, tensors: dict[Value, Tensor], size_of: Callable[[Size], int]) -> list[Any]:
    """Runs the operator on the real `tensors`: the new contents of what it writes, and then what it returns."""

    def real(argument: object) -> Any:
        if isinstance(argument, list):
            return list(map(real, argument))
        if isinstance(argument, Value):
            return tensors[argument]
        return size_of(argument) if isinstance(argument, sympy.Expr) else argument

    op = overload_of(call)
    given = [(a, real(v)) for a, v in zip(op._schema.arguments, call.arguments, strict=False)]
    given = [(a, v.clone() if a.is_write else v) for a, v in given]
    result = op(*(v for a, v in given if not a.kwarg_only), **{a.name: v for a, v in given if a.kwarg_only})
    written = [v for a, v in given if a.is_write]
    return written + [each for each in tree_leaves(result) if not any(each is other for other in written)]


def laid_out(tensor: Tensor, value: Value, size_of: Callable[[Size], int]) -> Tensor:
    """With the strides that the views of `value` expect."""
    strides = tuple(map(size_of, value.type.strides))
    return tensor if tensor.stride() == strides else tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def run_nodes(nodes: Iterable[Call | View], tensors: dict[Value, Tensor], size_of: Callable[[Size], int]) -> None:
    """Adds their results to `tensors`."""
    for node in nodes:
        if isinstance(node, Call):
            for value, tensor in zip(node.results, yielded_by(node, tensors, size_of), strict=False):
                tensors[value] = laid_out(tensor, value, size_of)
            continue
        source, kind = tensors[node.source], node.result.type
        sizes, strides = (tuple(map(size_of, each)) for each in (kind.sizes, kind.strides))
        tensors[node.result] = source.as_strided(sizes, strides, source.storage_offset() + size_of(node.offset))
