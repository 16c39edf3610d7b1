"""Cuts a call's graph down to the outputs that a script reads, and to the gradients that it sends back."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from ..graph import BackwardStart, Call, Node, Value, View, live_nodes
from ..loss.builder import mapped
from .step import CallGraph

_SUMS = ("aten.add.Tensor", "aten.add_.Tensor")


@dataclass(frozen=True)
class Selection:
    """Outputs go by their numbers."""

    # The outputs that get a gradient.
    differentiated: tuple[int, ...]
    # Those of which the program returns only what they are computed from.
    deferred: tuple[int, ...] = ()
    # It is false for `torch.autograd.grad`, which asks for the gradients of inputs alone.
    trains: bool = True


@dataclass(frozen=True)
class Backward:
    nodes: list[Node]
    gradients: dict[str, Value]
    input_gradients: dict[int, Value]


def forward_nodes(call: CallGraph) -> list[Node]:
    nodes = call.graph.nodes
    return nodes[: next(n for n, node in enumerate(nodes) if isinstance(node, BackwardStart))]


def inner_outputs(call: CallGraph) -> list[int]:
    """The differentiable outputs from which another output is computed."""
    nodes = forward_nodes(call)
    storages = {node.result: node.source for node in nodes if isinstance(node, View)}
    outputs = {n: each for n, each in enumerate(call.outputs) if isinstance(each, Value) and n in call.output_gradients}
    calls = (node for node in live_nodes(nodes, outputs.values()) if isinstance(node, Call))
    used = {storages.get(operand, operand) for each in calls for operand in each.operands()}
    return [number for number, each in outputs.items() if storages.get(each, each) in used]


class _Pruner:
    """Does to the traced backward what autograd does with undefined gradients. Zeros would not do: 0 * inf is NaN."""

    def __init__(self, absent: set[Value], present: set[Value]) -> None:
        # The values that depend on missing gradients alone, and those that depend on given ones.
        self.absent, self._present = absent, present
        self._renamed: dict[Value, Value] = {}
        self.nodes: list[Node] = []

    def renamed(self, value: Value) -> Value:
        return self._renamed.get(value, value)

    def add(self, node: Node) -> None:
        if not isinstance(node, Call | View):
            self.nodes.append(node)
            return
        operands, results = (
            (node.operands(), node.results) if isinstance(node, Call) else ([node.source], [node.result])
        )
        others = [operand for operand in operands if operand not in self.absent]
        if not self._present.isdisjoint(others):
            self._present.update(results)
        if isinstance(node, Call) and len(others) == 1 and _is_accumulation(node):
            self._pass_on(node, self.renamed(others[0]))
        elif len(others) < len(operands) and self._present.isdisjoint(others):
            self.absent.update(results)
        elif isinstance(node, View):
            self.nodes.append(dataclasses.replace(node, source=self.renamed(node.source)))
        else:
            arguments = mapped(node.arguments, lambda value: self._or_zeros(value, node))
            self.nodes.append(dataclasses.replace(node, arguments=arguments))

    def _pass_on(self, total: Call, addend: Value) -> None:
        if addend.type == total.results[0].type:
            self._renamed[total.results[0]] = addend
        else:
            self.nodes.append(Call("aten.clone", [addend], total.results, total.origin))

    def _or_zeros(self, value: Value, user: Call) -> Value:
        if value not in self.absent:
            return self.renamed(value)
        zeros = Value(value.type.row_major())
        self.nodes.append(Call("aten.zeros", [list(value.type.sizes), value.type.dtype], [zeros], user.origin))
        return zeros


def _is_accumulation(call: Call) -> bool:
    """Whether autograd itself adds two gradients of one tensor."""
    operands: Sequence[Value] = call.operands()
    is_plain = call.operator in _SUMS and len(call.arguments) == len(operands) == 2
    return is_plain and call.autograd.user_line is None and operands[0].type.sizes == operands[1].type.sizes


def backward_of(call: CallGraph, selection: Selection) -> Backward:
    given = {call.output_gradients[number] for number in selection.differentiated}
    pruner = _Pruner(set(call.output_gradients.values()) - given, given)
    for node in call.graph.nodes[len(forward_nodes(call)) + 1 :]:
        pruner.add(node)
    gradients = call.graph.gradients if selection.trains else {}
    return Backward(
        pruner.nodes,
        {name: pruner.renamed(value) for name, value in gradients.items() if value not in pruner.absent},
        {n: pruner.renamed(value) for n, value in sorted(call.input_gradients.items()) if value not in pruner.absent},
    )
