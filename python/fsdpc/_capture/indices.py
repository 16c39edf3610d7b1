"""Finds the batch keys that index a table, so that bad tokens are caught before a step."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

from .graph import Call, Graph, Value, View

_KEEPS_VALUES = ("aten.clone", "aten.constant_pad_nd")
_ACCEPTS_ANY_INDEX = ("aten.ne.Scalar", "aten.eq.Scalar", "aten.embedding_dense_backward", "aten.nll_loss_backward")


@dataclass(frozen=True)
class IndexRange:
    """Valid values are 0 to `limit` - 1, and `ignored`."""

    limit: int
    ignored: int | None
    is_label: bool


def _range_in(call: Call, operand: Value) -> IndexRange | None:
    if call.operator not in ("aten.embedding", "aten.nll_loss_forward"):
        return None
    table, indices = call.arguments[:2]
    if indices is not operand or not isinstance(table, Value):
        return None
    is_label = call.operator == "aten.nll_loss_forward"
    limit, ignored = table.type.sizes[-1 if is_label else 0], call.arguments[-1] if is_label else None
    if not isinstance(limit, int):
        return None
    return IndexRange(limit, ignored if isinstance(ignored, int) else None, is_label)


def index_ranges(graph: Graph) -> dict[str, IndexRange]:
    key_of = {value: key for key, value in graph.inputs.items()}
    uses: dict[str, list[IndexRange]] = defaultdict(list)
    wholly_indexed, used_otherwise = set(), set()
    for node in graph.nodes:
        if isinstance(node, View) and node.source in key_of:
            key_of[node.result] = key_of[node.source]
        if not isinstance(node, Call):
            continue
        for operand in (operand for operand in node.operands() if operand in key_of):
            key = key_of[operand]
            if node.operator in _KEEPS_VALUES:
                key_of[node.results[0]] = key
            elif found := _range_in(node, operand):
                uses[key].append(found)
                if math.prod(operand.type.sizes) == math.prod(graph.inputs[key].type.sizes):
                    wholly_indexed.add(key)
            elif node.operator not in _ACCEPTS_ANY_INDEX:
                used_otherwise.add(key)
    # A key of which one column is an index and another is not has no single range.
    return {
        key: IndexRange(
            max(use.limit for use in found),
            next((use.ignored for use in found if use.is_label), None)
            if key not in wholly_indexed or all(use.is_label for use in found)
            else None,
            all(use.is_label for use in found),
        )
        for key, found in uses.items()
        if key in wholly_indexed or key not in used_otherwise
    }
