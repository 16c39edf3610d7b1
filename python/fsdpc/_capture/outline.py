"""Compares a trace over a range of sizes with one at a size where some branch goes the other way."""

from __future__ import annotations

import itertools
import math

import sympy

from .dims import Point, Symbols
from .graph import BackwardStart, Call, Graph, Value


def computes_the_same(general: Graph, special: Graph, symbols: Symbols, point: Point) -> bool:
    """Whether the forward passes agree at `point`, on either of two levels.

    If the model's code made the same calls, only PyTorch took a shortcut. If the same operators
    ran, leaving out copies and layouts, the model's branch was a shortcut too.
    """

    def plain(item: object) -> object:
        if isinstance(item, list):
            return [plain(each) for each in item]
        if isinstance(item, Value):
            return item.type.dtype, plain(list(item.type.sizes))
        if isinstance(item, sympy.Expr):
            return symbols.evaluate(item, point)
        return "nan" if isinstance(item, float) and math.isnan(item) else item

    def operators(graph: Graph) -> list[object]:
        forward = itertools.takewhile(lambda node: not isinstance(node, BackwardStart), graph.nodes)
        return [[n.operator, n.arguments] for n in forward if isinstance(n, Call) and n.operator != "aten.clone"]

    if plain(general.python_calls) == plain(special.python_calls):
        return True
    return plain(operators(general)) == plain(operators(special))
