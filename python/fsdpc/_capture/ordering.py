"""Orders the nodes that need no parameter by their uses, so that all ranks write one program.

Models compute their tables and masks in loops over sets of strings, whose order differs from process to process.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from .graph import EXCHANGE, Call, Node, Read, Value, View


def _operands_of(node: Node) -> list[Value]:
    return node.operands() if isinstance(node, Call) else [node.source] if isinstance(node, View) else []


def _results_of(node: Node) -> list[Value]:
    return node.results if isinstance(node, Call) else [node.result] if isinstance(node, Read | View) else []


def in_order_of_use(nodes: Sequence[Node], results: Iterable[Value]) -> list[Node]:
    """A node moves only among its neighbours that need no parameter either."""
    producers: dict[Value, Node] = {}
    for node in nodes:
        is_free = node.kind != "parameter" if isinstance(node, Read) else isinstance(node, Call | View)
        is_free &= not isinstance(node, Call) or not (node.binds or node.operator == EXCHANGE)
        if is_free and all(operand in producers for operand in _operands_of(node)):
            producers.update(dict.fromkeys(_results_of(node), node))
    movable = set(producers.values())

    ranks: dict[Node, int] = {}
    uses = [*(operand for node in nodes if node not in movable for operand in _operands_of(node)), *results]
    pending = [producers[value] for value in reversed(uses) if value in producers]
    while pending:
        if missing := [producers[value] for value in _operands_of(pending[-1]) if producers[value] not in ranks]:
            pending += reversed(missing)
        else:
            ranks.setdefault(pending.pop(), len(ranks))
    runs = itertools.groupby(nodes, movable.__contains__)
    return [node for _, run in runs for node in sorted(run, key=lambda node: ranks.get(node, 0))]
