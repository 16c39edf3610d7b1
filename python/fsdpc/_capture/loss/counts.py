"""Builds the function that sums counts over the global batch before the first micro-batch runs."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from ..graph import EXCHANGE, Call, Graph, Read, Size, Value
from . import operators
from .builder import Builder, float64


class Counts:
    """`step` appends to the micro-batch, whose forward is complete."""

    def __init__(self, graph: Graph, step: Builder) -> None:
        self._graph, self._step = graph, step
        self._forward = list(graph.nodes)
        self._own = replace(step, nodes=[])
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

    def summary(self, call: Call) -> Value:
        """What `any`, `all`, `var` or `std` gives on the global batch, in float64."""
        step, name, result = self._step, operators.name_of(call), call.results[0]
        if name == "any":
            return self.total(result)
        if name == "all":
            fraction = step.over(self.total(result), self.total(1))
            return step.call("aten.floor", fraction, type=fraction.type)
        operand, axes = call.operands()[0], operators.axes_of(call)
        sizes = operand.type.sizes
        wide = self._own.call("aten._to_copy", operand, torch.float64, type=float64(sizes))
        keeps_axes = len(result.type.sizes) == len(sizes)
        total, squares = (
            self.total(self._own.call("aten.sum.dim_IntList", each, axes, keeps_axes, type=float64(result.type.sizes)))
            for each in (wide, self._own.call("aten.mul.Tensor", wide, wide, type=wide.type))
        )
        count, correction = self.total(math.prod(sizes[a] for a in axes)), operators.argument_of(call, "correction")
        deviations = step.minus(squares, step.over(step.times(total, total), count))
        # Rounding may leave the deviations of equal numbers below 0.
        deviations = step.call("aten.clamp_min", deviations, 0, type=deviations.type)
        variance = step.over(deviations, step.minus(count, 1 if correction is None else correction))
        return variance if name == "var" else step.call("aten.sqrt", variance, type=variance.type)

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
            if not isinstance(node, Call) or ((node.results or node.binds) and node.operator != EXCHANGE):
                counting.nodes.append(node)
        counting.nodes.extend([*self._own.nodes, Read("counts", "", before)])
        own = counting.call("aten.cat", self._parts, type=type)
        self._graph.counts = counting.call("aten.add.Tensor", before, own, type=type)
