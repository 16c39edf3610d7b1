"""Recognises, in one trace, the calls of a Python loop and the sum that it accumulates."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..graph import Call, Graph, Read, Value, View

_ADDITIONS = ("add", "sub", "rsub")
_ZEROS = ("zeros", "zeros_like", "new_zeros")


def name_of(call: Call) -> str:
    """The same for an operator, its in-place form and its reflection: `t -= x` begins with `0 - x`."""
    name = call.operator.split(".")[1].removesuffix("_")
    return "add" if name in _ADDITIONS else name


@dataclass
class Accumulation:
    additions: list[Call] = field(default_factory=list)
    # Those that are not 0.
    addends: list[object] = field(default_factory=list)


class Trace:
    def __init__(self, graph: Graph) -> None:
        self._constants = graph.constants
        self._producers: dict[Value, Read | View | Call] = {}
        self.by_line: dict[Hashable, list[Call]] = defaultdict(list)
        for node in graph.nodes:
            if isinstance(node, Call):
                self._producers.update(dict.fromkeys(node.results, node))
                self.by_line[name_of(node), node.origin].append(node)
            elif isinstance(node, Read | View):
                self._producers[node.result] = node

    def __contains__(self, value: Value) -> bool:
        return value in self._producers

    def source_of(self, value: Value) -> tuple[Read | Call, Value]:
        """The node that computed `value`, and the result of which that is a view."""
        while isinstance(node := self._producers[value], View):
            value = node.source
        return node, value

    def _maker_of(self, value: Value) -> Read | Call:
        """Looks past writes into views, so that all iterations of a loop find the same tensor."""
        while isinstance(node := self.source_of(value)[0], Call) and name_of(node) == "as_strided_scatter":
            value = node.operands()[0]
        return node

    def by_sources(self, calls: Iterable[Call]) -> dict[Hashable, list[Call]]:
        """Tells apart the calls of one line, by the lines that their operands come from."""
        groups: dict[Hashable, list[Call]] = defaultdict(list)
        for call in calls:
            sources = [self._maker_of(operand) for operand in call.operands()]
            lines = (
                (name_of(each), each.origin)
                if isinstance(each, Call)
                else each.name not in self._constants and each.name
                for each in sources
            )
            groups[tuple(dict.fromkeys(lines))].append(call)
        return groups

    def constant_of(self, value: Value) -> torch.Tensor | None:
        node = self._producers[value]
        return self._constants.get(node.name) if isinstance(node, Read) and node.kind == "buffer" else None

    def _is_zero(self, addend: object) -> bool:
        if not isinstance(addend, Value):
            return addend == 0
        node, value = self.source_of(addend)
        if isinstance(node, Call):
            return name_of(node) in _ZEROS or (
                name_of(node) in ("clone", "_to_copy") and self._is_zero(node.arguments[0])
            )
        constant = self.constant_of(value)
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            return constant is not None and not constant.any()

    def accumulation(self, total: Value, lines: Container[Hashable]) -> Accumulation:
        """Takes `total` apart at the additions on `lines`."""
        found, pending = Accumulation(), list[object]([total])
        while pending:
            addend = pending.pop()
            node = self._producers[addend] if isinstance(addend, Value) else None
            if isinstance(node, Call) and name_of(node) == "add" and ("add", node.origin) in lines:
                found.additions.append(node)
                pending += node.arguments[:2]
            elif not self._is_zero(addend):
                found.addends.append(addend)
        return found
