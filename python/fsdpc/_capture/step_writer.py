"""Writes one traced graph as the functions `count`, `micro_batch` and `update`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping

import sympy
import torch

from . import syntax
from .collectives.exchange import with_constant_sizes
from .dims import Symbols
from .graph import (
    EXCHANGE,
    BackwardStart,
    Call,
    Computed,
    Graph,
    Node,
    Origin,
    Read,
    Size,
    TensorType,
    Value,
    Variant,
    View,
    live_nodes,
)
from .ordering import in_order_of_use
from .sizes import SizeWriter
from .syntax import quoted, symbol

_MEMORY_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)
_READS = {
    "parameter": "fsdp.read_parameter",
    "buffer": "fsdp.read_buffer",
    "batch": "fsdp.read_batch",
    "counts": "fsdp.read_counts",
    "totals": "fsdp.totals",
}
_ARITHMETIC_IN_PLACE = ("add_", "sub_", "mul_", "div_")


def function_lines(header: str, body: Iterable[str]) -> list[str]:
    return [f"fsdp.func {header} {{", *(f"  {line}" for line in body), "}"]


class StepWriter:
    """Writing sizes can narrow a dimension's range in `symbols`.

    `constants` renames the graph's constants, and `location` spells an origin.
    """

    def __init__(
        self, graph: Graph, symbols: Symbols, constants: Mapping[str, str], location: Callable[[Origin], str]
    ) -> None:
        self._graph = graph
        self._constants = constants
        self._location = location
        self._size = SizeWriter(symbols, graph.computed)
        self._names: dict[Value, str] = {}
        self._types: dict[TensorType, str] = {}

    def lines(self, variant: Variant) -> list[str]:
        marks = "" if variant.precision == "fp32" else " " + variant.precision.replace("-", "_")
        marks += " evaluation" * variant.evaluation
        bodies = {"count": self._count_lines()} if self._graph.counts else {}
        bodies |= {"micro_batch": self._micro_batch_lines(variant), "update": self._update_lines(variant)}
        lines = []
        for name, body in bodies.items():
            self._names.clear()
            lines += function_lines(quoted(name) + marks, body)
        return lines

    def computed_dims(self) -> list[Computed]:
        """Those that the lines so far have named."""
        return self._size.computed

    def input_type(self, key: str) -> str:
        kind = self._graph.inputs[key].type
        return f"{syntax.element_type(kind.dtype)}[{', '.join(map(self._size.of_input, kind.sizes))}]"

    def _count_lines(self) -> Iterator[str]:
        counts = self._graph.counts
        assert counts is not None
        yield from map(self._node, in_order_of_use(live_nodes(self._graph.counting, [counts]), [counts]))
        yield f"fsdp.write_counts {self._names[counts]} : {self._type(counts.type)}"

    def _micro_batch_lines(self, variant: Variant) -> Iterator[str]:
        graph = self._graph
        tallied = [value for _, *parts in graph.tallies for value in parts]
        results = [*graph.gradients.values(), *graph.buffer_updates.values(), *tallied]
        used_if = {name: size for name, size in graph.used_if.items() if name in graph.gradients}
        nodes = list(with_constant_sizes(live_nodes(graph.nodes, results, used_if.values()), self._size.highest))
        for node in in_order_of_use(nodes, results):
            if not isinstance(node, BackwardStart):
                yield self._node(node)
                continue
            for name, total, count in graph.tallies:
                yield f"fsdp.tally {quoted(name)} sum {self._names[total]} count {self._names[count]}"
            if not variant.evaluation:
                yield "fsdp.backward"
        for name, value in graph.gradients.items():
            condition = f" if {self._size(used_if[name])}" if name in used_if else ""
            yield f"fsdp.gradient {self._names[value]} of {symbol(name)}{condition} : {self._type(value.type)}"
        for name, value in graph.buffer_updates.items():
            yield f"fsdp.write_buffer {self._names[value]} to {symbol(name)} : {self._type(value.type)}"

    def _update_lines(self, variant: Variant) -> Iterator[str]:
        graph = self._graph
        assert graph.divisor is not None
        yield from map(self._node, live_nodes(graph.ending, [*graph.reports.values(), graph.divisor]))
        for name, value in graph.reports.items():
            yield f"fsdp.report {self._names[value]} as {quoted(name)}"
        if variant.evaluation:
            return
        yield f"%squares = fsdp.optimizer_step count {self._names[graph.divisor]}"
        yield '%norm = compute.call "aten.sqrt"(%squares) : (f64[]) -> f64[]'
        yield 'fsdp.report %norm as "grad_norm"'

    def _node(self, node: Node) -> str:
        if isinstance(node, View):
            return self._view(node)
        if isinstance(node, Call):
            return self._exchange(node) if node.operator == EXCHANGE else self._call(node)
        assert isinstance(node, Read)
        words = [_READS[node.kind]]
        if node.kind == "batch":
            words.append(quoted(node.name))
        elif node.kind in ("parameter", "buffer"):
            words.append(symbol(self._constants.get(node.name, node.name)))
        kind = self._type(node.result.type)
        if node.kind != "batch" or (declared := self.input_type(node.name)) == kind:
            return f"{self._define(node.result)} = {' '.join(words)} : {kind}"
        whole = self._define(Value(node.result.type))
        view = f"{self._define(node.result)} = compute.view {whole} : {declared} -> {kind}"
        return f"{whole} = {' '.join(words)} : {declared}\n    {view}"

    def _view(self, view: View) -> str:
        offset = f" offset {self._size(view.offset)}" if view.offset != 0 else ""
        types = f"{self._type(view.source.type)} -> {self._type(view.result.type)}"
        source = self._names[view.source]
        return f"{self._define(view.result)} = compute.view {source}{offset} : {types} {self._location(view.origin)}"

    def _exchange(self, call: Call) -> str:
        (operand,), (result,), (kind, root) = call.operands(), call.results, call.arguments[1:]
        pending, staging = (self._define(Value(operand.type)) for _ in range(2))
        types, location = f"<{self._type(result.type)}, {self._type(operand.type)}>", self._location(call.origin)
        start = f"fsdp.exchange {kind} {self._names[operand]}" + (f" from {root}" if kind == "broadcast" else "")
        return (
            f"{pending} = {start} : {self._type(operand.type)} -> {types} {location}\n"
            f"    {self._define(result)}, {staging} = fsdp.wait {pending} : {types} {location}"
        )

    def _call(self, call: Call) -> str:
        arguments = ", ".join(self._argument(argument) for argument in call.arguments)
        line = f"compute.call {quoted(_functional_name(call))}({arguments})"
        if call.random_key is not None:
            line += f" random {call.random_key}"
        if call.binds:
            line += f" binds [{', '.join(map(self._size, call.binds))}]"
        if call.condition is not None:
            line += f" if {self._size(call.condition)}"
        if self._graph.seed in call.results:
            line += " {fsdp.seed}"
        line += f" : ({', '.join(self._type(value.type) for value in call.operands())})"
        if call.results:
            line = f"{', '.join(self._define(value) for value in call.results)} = {line}"
            line += f" -> {', '.join(self._type(value.type) for value in call.results)}"
        return f"{line} {self._location(call.origin)}"

    def _argument(self, argument: object) -> str:
        match argument:
            case Value():
                return self._names[argument]
            case list():
                return f"[{', '.join(self._argument(item) for item in argument)}]"
            case None:
                return "none"
            case bool() | int() | float() | str():
                return syntax.literal(argument)
            case torch.dtype():
                return syntax.element_type(argument)
            case sympy.Expr():
                return f"size({self._size(argument)})"
            case _:
                return str(_MEMORY_FORMATS.index(argument))

    def _define(self, value: Value) -> str:
        self._names[value] = f"%{len(self._names)}"
        return self._names[value]

    def _type(self, type: TensorType) -> str:
        if type not in self._types:
            text = f"{syntax.element_type(type.dtype)}[{', '.join(map(self._size, type.sizes))}]"
            if not is_row_major(type):
                text += f" strides [{', '.join(map(self._size, type.strides))}]"
            self._types[type] = text
        return self._types[type]


def _functional_name(call: Call) -> str:
    """A call in place yields a new value anyway. Under its plain name it can be fused, as `nn.RMSNorm` needs."""
    space, name, *overload = call.operator.split(".")
    if name not in _ARITHMETIC_IN_PLACE or space != "aten" or call.condition is not None:
        return call.operator
    result = call.results[0].type
    keeps_dtype = result.dtype.is_floating_point and all(each.type.dtype == result.dtype for each in call.operands())
    return ".".join([space, name[:-1], *overload]) if keeps_dtype and is_row_major(result) else call.operator


def is_row_major(type: TensorType) -> bool:
    expected: Size = 1
    for size, stride in zip(reversed(type.sizes), reversed(type.strides), strict=True):
        if size != 1 and stride != expected and sympy.expand(stride - expected) != 0:
            return 0 in type.sizes
        expected = expected * size
    return True
