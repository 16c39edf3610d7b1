"""Tells a model from its loss, wherever either is written: the model ends with its last layer."""

from __future__ import annotations

from ..graph import Call, Graph, Read, Value, View
from ..growth import Growth
from . import operators


class Layers:
    """A layer applies parameters to the batch. Scaling or shifting a loss by a parameter is no layer."""

    def __init__(self, graph: Graph, growth: Growth) -> None:
        self._growth = growth
        self._layers: set[Call] = set()
        self._feeding: set[Value] = set()
        self._find_layers(graph)
        for node in reversed(graph.nodes):
            if isinstance(node, View):
                self._follow([node.source], [node.result], is_layer=False)
            elif isinstance(node, Call) and not operators.ignores_values(node):
                self._follow(node.operands(), node.results, node in self._layers)
        # For each value, the layers from which it comes with no other layer in between.
        self._last_layers: dict[Value, frozenset[Call]] = {}
        self._routers = {layer for layer in self._layers if any(map(self.is_fed_by, layer.results))}
        self._find_routers(graph)

    def __contains__(self, call: Call) -> bool:
        return call in self._layers

    def is_fed_by(self, value: Value) -> bool:
        """Whether `value` reaches a layer, without being reduced over the batch on its way."""
        return value in self._feeding

    def may_route(self, scores: Value) -> bool:
        """A router's scores reach a later layer or weigh another layer's outputs. A classifier's do neither."""
        layers = self._last_layers.get(scores)
        return not layers or not layers.isdisjoint(self._routers)

    def _find_routers(self, graph: Graph) -> None:
        for node in graph.nodes:
            if isinstance(node, View):
                self._last_layers[node.result] = self._last_layers.get(node.source, frozenset())
            elif isinstance(node, Call) and not operators.ignores_values(node):
                each = [layers for value in node.operands() if (layers := self._last_layers.get(value))]
                if operators.is_product(node) and len(each) == 2:
                    self._routers.update(each[0] ^ each[1])
                layers = frozenset([node]) if node in self._layers else frozenset[Call]().union(*each)
                self._last_layers.update(dict.fromkeys(node.results, layers))

    def _has_samples(self, value: Value) -> bool:
        degree = self._growth.of_value(value)
        return bool(value.type.sizes if degree is None else degree)

    def _find_layers(self, graph: Graph) -> None:
        of_weights: set[Value] = set()
        of_batch: set[Value] = set()
        for node in graph.nodes:
            if isinstance(node, Read):
                {"parameter": of_weights, "batch": of_batch}.get(node.kind, set()).add(node.result)
            elif isinstance(node, View):
                for values in (of_weights, of_batch):
                    values.update([node.result] if node.source in values else ())
            elif isinstance(node, Call) and node.results and not operators.ignores_values(node):
                operands = node.operands()
                data = [value for value in operands if value in of_batch]
                if data and any(value in of_weights and value not in of_batch for value in operands):
                    is_affine = operators.is_scaling(node) or operators.is_additive(node)
                    is_on_inputs = node.autograd.in_model and of_weights.isdisjoint(data)
                    is_vector = node.autograd.in_model and operators.elements_of(node.results[0]) != 1
                    has_samples = self._has_samples(node.results[0])
                    if (
                        (is_on_inputs and has_samples and self._is_per_feature(operands, data))
                        if is_affine
                        else (has_samples or is_vector)
                    ):
                        self._layers.add(node)
                for values in (of_weights, of_batch):
                    values.update(() if values.isdisjoint(operands) else node.results)

    @staticmethod
    def _is_per_feature(operands: list[Value], data: list[Value]) -> bool:
        return any(operators.elements_of(value) != 1 for value in operands if value not in data)

    def _follow(self, operands: list[Value], results: list[Value], is_layer: bool) -> None:
        fed = [result for result in results if is_layer or result in self._feeding]
        if fed:
            keeps_samples = any(map(self._has_samples, fed))
            self._feeding.update(value for value in operands if keeps_samples or not self._has_samples(value))
