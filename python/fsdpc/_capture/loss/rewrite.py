"""Has forward and backward compute with other values in place of some."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from ..graph import BackwardStart, Call, Node, Value, View
from . import operators
from .builder import Builder, mapped

Change = Callable[[Value], Value]


class Rewrite:
    """Forward's own nodes stay as they are, since metrics and buffers still read them."""

    def __init__(self, step: Builder) -> None:
        self._step = step
        self._new: dict[Value, Value] = {}
        self._ones: set[Value] = set()

    def __call__(self, value: Value) -> Value:
        return self._new.get(value, value)

    def one_like(self, value: Value) -> Value:
        """A replacement for a divisor, by which no division is left."""
        one = self._step.narrow(self._step.wide(1), value.type)
        self._ones.add(one)
        return one

    def _drops(self, node: Call) -> bool:
        if not operators.is_division(node) or not isinstance(node.arguments[1], Value):
            return False
        dividend, divisor = node.operands()
        if self(divisor) not in self._ones or dividend.type != node.results[0].type:
            return False
        self._new[node.results[0]] = self(dividend)
        return True

    def forward(
        self, nodes: Sequence[Node], results: Mapping[Value, Change], operands: Mapping[tuple[Call, Value], Change]
    ) -> None:
        """Appends copies of the nodes that a change reaches. `operands` are changed for one call alone."""
        for node in nodes:
            if isinstance(node, BackwardStart):
                break
            values = node.results if isinstance(node, Call) else [node.result]
            if isinstance(node, View) and node.source in self._new:
                self._new[node.result] = self._step.copy(node, self)[0]
            elif isinstance(node, Call) and values and not self._drops(node):
                new = {v: operands[node, v](self(v)) if (node, v) in operands else self(v) for v in node.operands()}
                if any(old is not value for old, value in new.items()):
                    self._new.update(zip(node.results, self._step.copy(node, new.__getitem__), strict=True))
            for value in values:
                if value in results:
                    self._new[value] = results[value](self(value))

    def backward(self, nodes: Sequence[Node]) -> None:
        """Makes the nodes read the new values."""
        for node in nodes if self._new else ():
            if isinstance(node, View):
                node.source = self(node.source)
            elif isinstance(node, Call) and not self._drops(node):
                node.arguments = mapped(node.arguments, self)
