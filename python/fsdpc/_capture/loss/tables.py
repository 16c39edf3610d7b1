"""Finds the keys of a batch that are tables, such as class weights or prototypes, and have no samples."""

from __future__ import annotations

from collections.abc import Iterable

import sympy

from ..graph import Call, Graph, Read, Size, Value, View, live_nodes, to_size
from ..growth import Growth
from ..probe import Probe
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


def _size_in(call: Call, growth: Growth) -> Size | float | None:
    """The size that the call scales by, or makes a tensor of."""
    position = 1 if operators.is_scaling(call) else operators.fill_position(call)
    if position is not None and (degree := growth.of_argument(call, position)) in (1, -1):
        return call.arguments[position] ** int(degree)  # type: ignore[operator]
    degree, number = growth.of_constant(call.operands()[0]) if call.operator == "aten.clone" else (0, 0)
    return number ** int(degree) if degree in (1, -1) else None


def use_of_length(graph: Graph, growth: Growth, probe: Probe, key: str, results: Iterable[Value]) -> Call | None:
    """A call behind `results` that computes with the number of rows of `key`."""
    rows = graph.inputs[key].type.sizes[0]
    firsts = {to_size(size) for size in probe.first_sizes.values()} | {rows}

    def is_multiple(size: float, first: Size) -> bool:
        return round(size) % probe.symbols.evaluate(first, {}) == 0

    for call in live_nodes(graph.nodes, results):
        if not isinstance(call, Call) or (size := _size_in(call, growth)) is None:
            continue
        if isinstance(size, sympy.Expr):
            if not size.free_symbols.isdisjoint(sympy.S(rows).free_symbols):
                return call
        # `len` leaves a plain number, which belongs to the largest dimension 0 that divides it.
        elif is_multiple(size, rows) and not any(
            is_multiple(size, first) and probe.symbols.evaluate(first - rows, {}) > 0 for first in firsts
        ):
            return call
    return None
