"""Finds the parameters that autocast does not round, so that bf16 gathers do not either."""

from __future__ import annotations

import torch

from .graph import Call, Graph, Read, Value, View


def _ignores_values(call: Call) -> bool:
    return call.operator.endswith("_like") or call.operator.startswith("aten.new_")


def used_unrounded(graph: Graph) -> frozenset[str]:
    """Such as embedding tables, and a router that the model keeps in float32."""
    name_of: dict[Value, str] = {}
    names: set[str] = set()
    for node in graph.nodes:
        if isinstance(node, Read) and node.kind == "parameter":
            name_of[node.result] = node.name
        elif isinstance(node, View) and node.source in name_of:
            name_of[node.result] = name_of[node.source]
        elif isinstance(node, Call) and not _ignores_values(node):
            is_rounding = node.operator == "aten._to_copy" and node.results[0].type.dtype == torch.bfloat16
            names.update(name_of[operand] for operand in node.operands() if operand in name_of and not is_rounding)
    return frozenset(names)
