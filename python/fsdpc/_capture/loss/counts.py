"""Builds the function that sums counts over the global batch before the first micro-batch runs."""

from __future__ import annotations

import math
from dataclasses import replace

from ..graph import Call, Graph, Read, Size, Value
from . import operators
from .builder import Builder, float64


class Counts:
    """`step` appends to the micro-batch, whose forward is complete."""

    def __init__(self, graph: Graph, step: Builder) -> None:
        self._graph, self._step = graph, step
        self._forward = list(graph.nodes)
        self._own = Builder([], step.origin)
        self._parts: list[Value] = []
        self._length = 0
        self._all = Value(float64([0]))
        self._totals: dict[tuple[object, Size], Value] = {}

    def total(self, quantity: Value | Size | float, weight: Size = 1) -> Value:
        """The sum of `quantity` times `weight` over all micro-batches of all ranks, in float64.

        A value must be one that the batch alone gives.
        """
        if (quantity, weight) not in self._totals:
            if not self._parts:
                self._step.nodes.append(Read("counts", "", self._all))
            own = self._own.times(quantity, weight)
            self._totals[quantity, weight] = self._step.view(self._all, self._length, own.type)
            elements = math.prod(own.type.sizes)
            self._parts.append(self._own.view(own, 0, float64([elements])))
            self._length += elements
        return self._totals[quantity, weight]

    def close(self) -> None:
        if not self._parts:
            return
        self._all.type = type = float64([self._length])
        counting, before = Builder(self._graph.counting, self._step.origin), Value(type)
        for node in self._forward:
            if isinstance(node, Call) and operators.ignores_values(node):
                # Its operand may need the weights, which this function does not gather.
                like = node.operands()[0].type.row_major()
                blank = counting.call("aten.empty.memory_format", list(like.sizes), like.dtype, type=like)
                node = replace(node, arguments=[blank, *node.arguments[1:]])
            if not isinstance(node, Call) or node.results:
                counting.nodes.append(node)
        counting.nodes.extend([*self._own.nodes, Read("counts", "", before)])
        own = counting.call("aten.cat", self._parts, type=type)
        self._graph.counts = counting.call("aten.add.Tensor", before, own, type=type)
