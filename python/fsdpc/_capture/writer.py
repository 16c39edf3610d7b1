"""Writes a traced graph and its declarations as MLIR text."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import sympy
import torch

from ..errors import CaptureError
from . import syntax
from .dims import Symbols
from .graph import Call, Graph, Node, Origin, Read, Size, TensorType, Value, View
from .indices import IndexRange
from .inventory import Entry, Inventory
from .sizes import SizeWriter
from .syntax import quoted, symbol

FORMAT_VERSION = 1

_MEMORY_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)
_READS = {"parameter": "fsdp.read_parameter", "buffer": "fsdp.read_buffer", "batch": "fsdp.read_batch"}


@dataclass(frozen=True)
class Training:
    """What is trained, and how."""

    groups: Sequence[Mapping[str, float]]
    group_of: Mapping[str, int]
    frozen: frozenset[str]
    # These fix the layout, so they never change once a Trainer exists.
    starts_frozen: frozenset[str]


def _live_nodes(graph: Graph) -> list[Node]:
    live = {*graph.gradients.values(), *graph.buffer_updates.values()}
    live.update(value for parts in graph.tallies.values() for value in parts)
    kept: list[Node] = []
    for node in reversed(graph.nodes):
        if isinstance(node, Call):
            if node.results and live.isdisjoint(node.results):
                continue
            live.update(node.operands())
        elif isinstance(node, View | Read) and node.result not in live:
            continue
        if isinstance(node, View):
            live.add(node.source)
        kept.append(node)
    return kept[::-1]


class ProgramWriter:
    def __init__(self, graph: Graph, symbols: Symbols, inventory: Inventory, standalone: bool) -> None:
        self._standalone = standalone
        self._graph = graph
        self._symbols = symbols
        self._inventory = inventory
        self._size = SizeWriter(symbols)
        self._names: dict[Value, str] = {}
        self._types: dict[TensorType, str] = {}
        self._locations: dict[Origin, str] = {}
        # Writing sizes can narrow a dimension's range, so the body comes before the declarations.
        self._micro_batch = list(self._micro_batch_lines())

    def text(self, training: Training, ranges: Mapping[str, IndexRange], roles: Mapping[str, str]) -> str:
        lines = [
            f"fsdp.format version {FORMAT_VERSION}",
            *self._dims(),
            *(self._input(key, ranges.get(key), roles.get(key)) for key in self._graph.inputs),
            *(self._parameter(entry, training) for entry in self._inventory.parameters),
            *self._buffers(),
            self._optimizer(training),
            *(f"fsdp.attachment {quoted(name)} = {quoted(text)}" for name, text in self._inventory.attachments.items()),
            *_function("micro_batch", self._micro_batch),
            *_function("update", self._update_lines()),
            *_function("gather_weights", self._gather_weights_lines()),
        ]
        aliases = [f"{name} = {syntax.location(origin)}" for origin, name in self._locations.items()]
        return "\n".join(["module {", *(f"  {line}" for line in lines), "}", *aliases, ""])

    def _dims(self) -> Iterator[str]:
        for number, dim in enumerate(self._symbols.dims):
            if dim.low > dim.example:
                raise CaptureError(f"{dim.label} cannot vary up to {dim.high}: {dim.reason}")
            if dim.low == dim.high:
                warnings.warn(f"{dim.label} must always be {dim.high}: {dim.reason}", stacklevel=2)
            reason = f" because {quoted(dim.reason)}" if dim.reason else ""
            yield f"compute.dim s{number} from {dim.low} to {dim.high}{reason}"

    def _input(self, key: str, indices: IndexRange | None, role: str | None) -> str:
        line = f"fsdp.input {quoted(key)} : {self._type(self._graph.inputs[key].type)}"
        if indices:
            line += f" indexes {indices.limit}"
            line += f" ignoring {indices.ignored}" if indices.ignored is not None else ""
        return line + (f" from {role}" if role else "")

    def _declaration(self, op: str, entry: Entry) -> str:
        line = f"{op} {symbol(entry.name)} : {_static_type(entry.tensor)}"
        return line + (f" also [{', '.join(map(quoted, entry.names[1:]))}]" if entry.names[1:] else "")

    def _parameter(self, entry: Entry, training: Training) -> str:
        line = self._declaration("fsdp.parameter", entry)
        if block := self._inventory.block_of(entry):
            line += f" in {quoted(block)}"
        if entry.name in training.group_of:
            line += f" group {training.group_of[entry.name]}"
        line += " frozen" if entry.name in training.frozen else ""
        return line + (" starts_frozen" if entry.name in training.starts_frozen else "")

    def _buffers(self) -> Iterator[str]:
        saved = {entry.name for entry in self._inventory.saved()}
        for entry in self._inventory.buffers:
            line = self._declaration("fsdp.buffer", entry)
            if entry.name not in saved:
                # No weights file holds it, so the program does. A Trainer supplies each rank's own.
                value = entry.tensor if self._standalone else torch.zeros_like(entry.tensor)
                line += f" = {syntax.tensor_bytes(value)}"
            yield line
        for name, tensor in self._graph.constants.items():
            yield f"fsdp.buffer {symbol(name)} : {_static_type(tensor)} constant = {syntax.tensor_bytes(tensor)}"

    def _optimizer(self, training: Training) -> str:
        groups = (", ".join(f"{k} = {syntax.real(v)}" for k, v in group.items()) for group in training.groups)
        return f"fsdp.optimizer adamw [{', '.join('{' + group + '}' for group in groups)}]"

    def _micro_batch_lines(self) -> Iterator[str]:
        graph = self._graph
        for node in _live_nodes(graph):
            if isinstance(node, Read):
                name = quoted(node.name) if node.kind == "batch" else symbol(node.name)
                type_text = self._type(node.result.type)
                yield f"{self._define(node.result)} = {_READS[node.kind]} {name} : {type_text}"
            elif isinstance(node, View):
                yield self._view(node)
            elif isinstance(node, Call):
                yield self._call(node)
            else:
                for name, (total, count) in graph.tallies.items():
                    yield f"fsdp.tally {quoted(name)} sum {self._names[total]} count {self._names[count]}"
                yield "fsdp.backward"
        for name, value in graph.gradients.items():
            yield f"fsdp.gradient {self._names[value]} of {symbol(name)} : {self._type(value.type)}"
        for name, value in graph.buffer_updates.items():
            yield f"fsdp.write_buffer {self._names[value]} to {symbol(name)} : {self._type(value.type)}"

    def _update_lines(self) -> Iterator[str]:
        totals = f"f64[{2 * len(self._graph.tallies)}]"
        yield f"%totals = fsdp.totals : {totals}"
        for number, name in enumerate(self._graph.tallies):
            yield f"%sum{number} = compute.view %totals offset {2 * number} : {totals} -> f64[]"
            yield f"%count{number} = compute.view %totals offset {2 * number + 1} : {totals} -> f64[]"
            operands = f"(%sum{number}, %count{number}) : (f64[], f64[])"
            yield f'%mean{number} = compute.call "aten.div.Tensor"{operands} -> f64[]'
            yield f"fsdp.report %mean{number} as {quoted(name if name == 'loss' else 'metrics/' + name)}"
        yield 'fsdp.report %count0 as "count"'
        yield "%squares = fsdp.optimizer_step count %count0"
        yield '%norm = compute.call "aten.sqrt"(%squares) : (f64[]) -> f64[]'
        yield 'fsdp.report %norm as "grad_norm"'

    def _gather_weights_lines(self) -> Iterator[str]:
        for number, entry in enumerate(self._inventory.parameters):
            type_text = _static_type(entry.tensor)
            yield f"%{number} = fsdp.read_parameter {symbol(entry.name)} : {type_text}"
            yield f"fsdp.emit %{number} as {symbol(entry.name)} : {type_text}"

    def _view(self, view: View) -> str:
        offset = f" offset {self._size(view.offset)}" if view.offset != 0 else ""
        types = f"{self._type(view.source.type)} -> {self._type(view.result.type)}"
        source = self._names[view.source]
        return f"{self._define(view.result)} = compute.view {source}{offset} : {types} {self._location(view.origin)}"

    def _call(self, call: Call) -> str:
        arguments = ", ".join(self._argument(argument) for argument in call.arguments)
        line = f"compute.call {quoted(call.operator)}({arguments})"
        if call.random_key is not None:
            line += f" random {call.random_key}"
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
            case bool() | int():
                return str(argument).lower()
            case float():
                return syntax.real(argument)
            case str():
                return quoted(argument)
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
            if not _is_row_major(type):
                text += f" strides [{', '.join(map(self._size, type.strides))}]"
            self._types[type] = text
        return self._types[type]

    def _location(self, origin: Origin) -> str:
        return f"loc({self._locations.setdefault(origin, f'#loc{len(self._locations)}')})"


def _function(name: str, body: Iterator[str] | list[str]) -> list[str]:
    return [f"fsdp.func {quoted(name)} {{", *(f"  {line}" for line in body), "}"]


def _static_type(tensor: torch.Tensor) -> str:
    return f"{syntax.element_type(tensor.dtype)}[{', '.join(map(str, tensor.shape))}]"


def _is_row_major(type: TensorType) -> bool:
    expected: Size = 1
    for size, stride in zip(reversed(type.sizes), reversed(type.strides), strict=True):
        if size != 1 and stride != expected and sympy.expand(stride - expected) != 0:
            return 0 in type.sizes
        expected = expected * size
    return True
