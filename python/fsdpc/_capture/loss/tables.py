"""Finds the keys of a batch that are tables, such as class weights or prototypes, and have no samples."""

from __future__ import annotations

from ..graph import Call, Graph, Read, Size, Value, View
from ..growth import Growth
from . import operators


def tables_of(graph: Graph, growth: Growth) -> set[str]:
    """A table has a dimension 0 of its own, on which no layer runs. The samples index it, or meet all its rows."""
    firsts = {key: value.type.sizes[0] for key, value in graph.inputs.items() if growth.of_value(value)}
    if len(set(firsts.values())) < 2:
        return set()
    # The first dimensions that a value has rows for.
    rows: dict[Value, set[Size]] = {graph.inputs[key]: {first} for key, first in firsts.items()}
    weighted: set[Value] = set()
    computed: set[Size] = set()
    consulted: set[Size] = set()
    for node in graph.nodes:
        if isinstance(node, Read) and node.kind == "parameter":
            weighted.add(node.result)
        if not isinstance(node, View | Call):
            continue
        operands, results = (
            ([node.source], [node.result]) if isinstance(node, View) else (node.operands(), node.results)
        )
        each = [rows.get(operand, set()) for operand in operands]
        if not weighted.isdisjoint(operands):
            weighted.update(results)
        if isinstance(node, Call) and operators.is_lookup(node):
            indices = set[Size]().union(*each[1:])
            consulted.update(each[0] - indices if indices else ())
            each = each[1:] if indices else each
        own = set[Size]().union(*each)
        for result in results:
            degree = growth.of_value(result)
            if degree is not None and degree > 1 and len(own) > 1:
                consulted.update(own)
            elif degree != 0:
                rows[result] = own
                computed.update(own if result in weighted else ())
    return {key for key, first in firsts.items() if computed and first in consulted - computed}
