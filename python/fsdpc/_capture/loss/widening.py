"""Keeps a micro-batch's share of a loss from overflowing float16 where the global loss does not."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from ..graph import Call, Node, TensorType, Value, View
from . import operators
from .builder import Builder, mapped


def _wide(type: TensorType) -> TensorType:
    return replace(type, dtype=torch.float32) if type.dtype == torch.float16 else type


def without_float16(step: Builder, nodes: Sequence[Node], total: Value) -> Value:
    """Computes `total` again, in float32 from where `nodes` round a scaled sum to float16."""
    new: dict[Value, Value] = {}

    def cast(value: Value, type: TensorType) -> Value:
        value = new.get(value, value)
        if value.type.dtype == type.dtype:
            return value
        return step.call("aten._to_copy", value, type.dtype, type=type)

    for node in nodes:
        if isinstance(node, View) and node.source in new:
            source = new[node.source]
            new[node.result] = step.view(source, node.offset, replace(node.result.type, dtype=source.type.dtype))
        elif isinstance(node, Call) and node.results:
            operands, type = node.operands(), node.results[0].type
            is_cast = node.operator == "aten._to_copy"
            is_rounding = is_cast and (operands[0].type.dtype, type.dtype) == (torch.float64, torch.float16)
            if not is_rounding and new.keys().isdisjoint(operands):
                continue
            if is_cast:
                source = new.get(operands[0], operands[0])
                new[node.results[0]] = step.call("aten._to_copy", source, _wide(type).dtype, type=_wide(type))
            elif operators.is_additive(node) or operators.is_product(node):
                arguments = mapped(node.arguments, lambda value: cast(value, _wide(value.type)))
                arguments = [torch.float32 if each is torch.float16 else each for each in arguments]
                new[node.results[0]] = step.call(node.operator, *arguments, type=_wide(type))
            else:
                new.update(zip(node.results, step.copy(node, lambda value: cast(value, value.type)), strict=True))
    return new.get(total, total)
