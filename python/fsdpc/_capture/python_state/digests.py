"""Names each value of a graph by how it is computed, so that steps traced one after the other can be compared."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping

import sympy
import torch
from torch.autograd.graph import Node
from torch.utils._python_dispatch import _disable_current_modes

from ..._support.device import raw_bytes
from ..backward import is_custom_function
from ..graph import Call, Graph, Read, Value, View, computed_in

# Among the things that a value depends on: the batch, a trained parameter or a random number. The others are names.
_STEP = "/"


def _digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(errors="replace"), digest_size=16).hexdigest()


def autograd_digest(root: Node, names: Mapping[int, str]) -> str | None:
    """Which derivatives backward would take, down to the parameters, whose `names` are by their ids.

    It is None if backward would run a function of the user's.
    """
    digests: dict[Node | None, str] = {None: ""}
    pending = [root]
    while pending:
        node = pending[-1]
        if is_custom_function(node):
            return None
        if missing := [edge for edge, _ in node.next_functions if edge is not None and edge not in digests]:
            pending += missing
            continue
        edges = [(digests[edge], number) for edge, number in node.next_functions]
        digests[pending.pop()] = _digest(node.name(), names.get(id(getattr(node, "variable", None))), edges)
    return digests[root]


class Digests:
    """With `keeps_constants`, a buffer that a step has filled with constants is known to hold those in the next.

    What a step has computed from the `frozen` parameters alone still holds in the next.
    """

    def __init__(self, graph: Graph, keeps_constants: bool, frozen: Collection[str]) -> None:
        self._graph, self._keeps_constants, self._frozen = graph, keeps_constants, frozen
        self._digests: dict[Value, str] = {}
        self._views: dict[Value, View] = {}
        self._sources: dict[Value, frozenset[str]] = {}
        self._parameters: set[Value] = set()
        self._done = 0
        # Each step has symbols of its own for its computed sizes.
        self._symbols: dict[sympy.Symbol, sympy.Symbol] = {}

    def begin_step(self, buffers: Mapping[str, Value]) -> None:
        """What has been computed so far is of an earlier step from now on. `buffers` has their present contents."""
        self._catch_up()
        written = {name for name, value in buffers.items() if self.of(value) != _digest("buffer", name)}
        changing = written | {_STEP}
        for value in self._digests.keys() - self._parameters:
            if not changing.isdisjoint(self._sources[value]):
                self._digests[value] = _digest("earlier", self._digests[value])
        for name in written:
            if not self._keeps_constants or not changing.isdisjoint(self._sources[buffers[name]]):
                self._digests[buffers[name]], self._sources[buffers[name]] = _digest("buffer", name), frozenset([name])

    def of(self, value: Value) -> str:
        if value not in self._sources:
            self._catch_up()
        if value in self._digests:
            return self._digests[value]
        view = self._views[value]
        return _digest(
            self.of(view.source), self._spelled([view.offset, *value.type.sizes, *value.type.strides]), value.type.dtype
        )

    def _catch_up(self) -> None:
        nodes, self._done = self._graph.nodes[self._done :], len(self._graph.nodes)
        for node in nodes:
            if isinstance(node, Read):
                self._add_read(node)
            elif isinstance(node, View):
                self._views[node.result], self._sources[node.result] = node, self._sources[node.source]
            elif isinstance(node, Call):
                sources = frozenset([_STEP] if node.random_key is not None else [])
                sources = sources.union(*(self._sources[operand] for operand in node.operands()))
                call = _digest(node.operator, self._spelled(node.arguments))
                self._symbols |= {each: sympy.Symbol(f"{call}{number}") for number, each in enumerate(node.binds)}
                for number, result in enumerate(node.results):
                    self._digests[result], self._sources[result] = f"{call}{number}", sources

    def _add_read(self, read: Read) -> None:
        constant = self._graph.constants.get(read.name) if read.kind == "buffer" else None
        if constant is not None:
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                self._digests[read.result] = _digest(read.result.type, hashlib.blake2b(raw_bytes(constant)).digest())
            self._sources[read.result] = frozenset()
            return
        self._digests[read.result] = _digest(read.kind, read.name)
        is_kept = read.kind == "buffer" or (read.kind == "parameter" and read.name in self._frozen)
        self._sources[read.result] = frozenset([read.name if is_kept else _STEP])
        if read.kind == "parameter":
            self._parameters.add(read.result)

    def _spelled(self, argument: object) -> object:
        if isinstance(argument, list):
            return [self._spelled(item) for item in argument]
        if isinstance(argument, sympy.Expr):
            aliases = {each: self._graph.computed[each].alias for each in computed_in(argument)}
            return argument.xreplace({s: sympy.S(a) for s, a in aliases.items() if a is not None}).xreplace(
                self._symbols
            )
        return self.of(argument) if isinstance(argument, Value) else argument
