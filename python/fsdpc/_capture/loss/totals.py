"""Builds the end of a step, which turns the sums over all micro-batches into the numbers that it reports."""

from __future__ import annotations

from ..graph import Call, Graph, Read, Size, Value, View
from . import operators
from .builder import Builder, float64
from .term import Kind
from .terms import Terms


class Totals:
    """`step` appends to the micro-batch, and `ending` to what follows the last one."""

    def __init__(self, graph: Graph, terms: Terms, step: Builder, samples: Size) -> None:
        self._graph, self._terms, self._step, self._samples = graph, terms, step, samples
        self._all = Value(float64([0]))
        self.ending = Builder(graph.ending, step.origin)
        self.ending.nodes.append(Read("totals", "", self._all))
        self._deferred: dict[Value, Value] = {}

    def tally(self, name: str, total: Value | Size | float, count: Value | Size | float) -> tuple[Value, Value]:
        """Returns both, summed over the global batch."""
        offset = 2 * len(self._graph.tallies)
        self._graph.tallies.append((name, self._step.wide(total), self._step.wide(count)))
        self._all.type = float64([offset + 2])
        return self.ending.view(self._all, offset, float64()), self.ending.view(self._all, offset + 1, float64())

    def _is_tallied(self, value: Value) -> bool:
        return value in self._terms.sums or self._terms[value].kind in (Kind.UNIFORM, Kind.LOCAL)

    def can_defer(self, value: Value) -> bool:
        """Whether `value` is a function, linear or not, of scalar sums over the batch."""
        terms, node = self._terms, self._terms.producers[value]
        if self._is_tallied(value):
            site = terms.sums.get(value)
            is_plain = site is None or (terms[value].sites == {site} and terms[value].obstacle in (None, site.call))
            return is_plain and operators.elements_of(value) == 1
        if terms[value].kind is Kind.SAMPLES or isinstance(node, Read):
            return False
        if isinstance(node, View):
            return self.can_defer(node.source)
        has_size = any(terms.growth.of_argument(node, index) != 0 for index in range(len(node.arguments)))
        return (value in terms.scalings or not has_size) and all(map(self.can_defer, node.operands()))

    def defer(self, name: str, value: Value) -> Value:
        """Computes `value` for the global batch, once all micro-batches have run."""
        if value not in self._deferred:
            self._deferred[value] = self._compute(name, value)
        return self._deferred[value]

    def _compute(self, name: str, value: Value) -> Value:
        ending, node = self.ending, self._terms.producers[value]
        if self._is_tallied(value):
            count = self._terms.sums[value].count if value in self._terms.sums else self._samples
            if count is None:
                return ending.narrow(self.tally(name, value, 1)[0], value.type)
            total = self._step.unless_zero(self._step.wide(count), self._step.times(value, count), 0)
            return ending.narrow(ending.over(*self.tally(name, total, count)), value.type)
        assert isinstance(node, View | Call)
        if scaling := self._terms.scalings.get(value):
            assert isinstance(node, Call)
            scale = ending.times if scaling.degree == 1 else ending.over
            operand, size = self.defer(name, node.operands()[0]), self.tally(name, scaling.size, 1)[0]
            return ending.narrow(scale(operand, size), value.type)
        results = ending.copy(node, lambda operand: self.defer(name, operand))
        return results[node.results.index(value) if isinstance(node, Call) else 0]
