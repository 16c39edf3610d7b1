"""Writes traced graphs and their declarations as MLIR text."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from .._model.inventory import Entry, Inventory
from ..errors import CaptureError
from . import syntax
from .dims import Dim, Symbols
from .graph import Computed, Graph, Origin, Read, Variant, live_nodes
from .indices import IndexRange
from .settings import Guard
from .step_writer import StepWriter, function_lines
from .syntax import quoted, symbol
from .update.settings import Settings

FORMAT_VERSION = 4


@dataclass(frozen=True)
class Training:
    """What is trained, and how."""

    groups: Sequence[Settings]
    guard: Guard
    group_of: Mapping[str, int]
    frozen: frozenset[str]
    # These fix the layout, so they never change once a Trainer exists.
    starts_frozen: frozenset[str]
    exact: frozenset[str]
    aligned: Mapping[str, int]
    # The optimizers' state and rules.
    update: Sequence[str] = ()
    with_state: frozenset[str] = frozenset()
    # The weights that a quantised format applies to by default, if they start frozen.
    linear: frozenset[str] = frozenset()


class ModuleText:
    """What the functions of one module share. No constant gets a name in `taken`."""

    def __init__(self, taken: Collection[str]) -> None:
        self._taken = taken
        self._locations: dict[Origin, str] = {}
        # A constant's type and value -> its name.
        self._constants: dict[str, str] = {}

    def constants_of(self, graph: Graph) -> dict[str, str]:
        """The graph's name for each of its constants -> the module's."""
        return {key: self._constant(tensor) for key, tensor in graph.constants.items()}

    def _constant(self, tensor: torch.Tensor) -> str:
        text = f"{_static_type(tensor)} constant = {syntax.tensor_bytes(tensor)}"
        if text not in self._constants:
            names = (f"constant{len(self._constants)}" + "_" * count for count in itertools.count())
            self._constants[text] = next(name for name in names if name not in self._taken)
        return self._constants[text]

    def constant_lines(self) -> list[str]:
        return [f"fsdp.buffer {symbol(name)} : {text}" for text, name in self._constants.items()]

    def location(self, origin: Origin) -> str:
        return f"loc({self._locations.setdefault(origin, f'#loc{len(self._locations)}')})"

    def around(self, lines: Iterable[str]) -> str:
        body = [f"  {line}" for line in (f"fsdp.format version {FORMAT_VERSION}", *lines)]
        aliases = [f"{name} = {syntax.location(origin)}" for origin, name in self._locations.items()]
        return "\n".join(["module {", *body, "}", *aliases, ""])


def dim_lines(dims: Sequence[Dim], computed: Sequence[Computed]) -> Iterator[str]:
    def because(reason: str) -> str:
        return f" because {quoted(reason)}" if reason else ""

    for number, dim in enumerate(dims):
        low, high = 0 if dim.may_be_empty else dim.low * dim.unit, dim.high * dim.unit
        if low == high and dim.is_meant_to_vary:
            warnings.warn(f"{dim.label} must always be {high}: {dim.reason}", stacklevel=2)
        step = f" step {dim.unit}" if dim.unit > 1 else ""
        yield f"compute.dim s{number} from {low} to {high}{step}{because(dim.reason)}"
    for number, each in enumerate(computed, len(dims)):
        yield f"compute.dim s{number} from {each.low} to {each.high} computed{because(each.reason)}"


def _covering(first: Computed | None, second: Computed | None) -> Computed:
    """The variants number their computed dimensions each for itself, and share the declarations."""
    one, other = first or second, second or first
    assert one
    assert other
    return replace(one, low=min(one.low, other.low), high=max(one.high, other.high))


class Functions:
    """The functions of a program's variants, and the dimensions and inputs that they share."""

    def __init__(self, inventory: Inventory) -> None:
        self.module = ModuleText({entry.name for entry in inventory.parameters + inventory.buffers})
        self.lines: list[str] = []
        self.input_types: dict[str, str] = {}
        self.dims: list[Dim] = []
        self.computed: list[Computed] = []
        # Why the first variant's batch cannot be divided, if it cannot.
        self.indivisible = ""

    def add(self, variant: Variant, graph: Graph, symbols: Symbols) -> None:
        """The variants share their dimensions, which keep the sizes that suit all. After an error, nothing is added."""
        step = StepWriter(graph, symbols, self.module.constants_of(graph), self.module.location)
        lines = step.lines(variant)
        for dim in symbols.dims:
            if dim.may_be_empty and dim.low > 1:
                raise CaptureError(f"{dim.label} is empty or absent in some micro-batches only, but {dim.reason}")
            if dim.low > dim.example:
                raise CaptureError(f"{dim.label} cannot vary up to {dim.high * dim.unit}: {dim.reason}")
        indivisible = graph.indivisible or _why_counts_go_stale(graph)
        if not self.lines:
            self.indivisible = indivisible
        elif indivisible and not self.indivisible:
            raise CaptureError(indivisible)
        self.lines += lines
        self.input_types = self.input_types or {key: step.input_type(key) for key in graph.inputs}
        self.computed = list(itertools.starmap(_covering, itertools.zip_longest(self.computed, step.computed_dims())))
        pairs = zip(self.dims or symbols.dims, symbols.dims, strict=True)
        self.dims = [replace(max(pair, key=lambda dim: dim.low)) for pair in pairs]


class ProgramWriter:
    """`buffer_values` has those of the buffers that no weights file holds; any other is written as zeros."""

    def __init__(self, inventory: Inventory, functions: Functions, buffer_values: Mapping[str, torch.Tensor]) -> None:
        self._inventory, self._functions, self._buffer_values = inventory, functions, buffer_values

    def text(self, training: Training, ranges: Mapping[str, IndexRange], roles: Mapping[str, str]) -> str:
        lines = [
            *([f"fsdp.indivisible {quoted(self._functions.indivisible)}"] if self._functions.indivisible else []),
            *dim_lines(self._functions.dims, self._functions.computed),
            *(self._input(key, ranges.get(key), roles.get(key)) for key in self._functions.input_types),
            *self.parameter_lines(training),
            *self._buffers(),
            *self._sources(),
            *_optimizer_lines(training),
            *training.update,
            *(f"fsdp.attachment {quoted(name)} = {quoted(text)}" for name, text in self._inventory.attachments.items()),
            *self._functions.lines,
            *function_lines('"gather_weights"', self._gather_weights_lines()),
        ]
        return self._functions.module.around(lines)

    def parameter_lines(self, training: Training) -> list[str]:
        return [self._parameter(entry, training) for entry in self._inventory.parameters]

    def _input(self, key: str, indices: IndexRange | None, role: str | None) -> str:
        line = f"fsdp.input {quoted(key)} : {self._functions.input_types[key]}"
        if indices:
            line += f" indexes {indices.limit}"
            line += f" ignoring {indices.ignored}" if indices.ignored is not None else ""
        return line + (f" from {role}" if role else "")

    def _parameter(self, entry: Entry, training: Training) -> str:
        line = _declaration("fsdp.parameter", entry)
        if block := self._inventory.block_of(entry):
            line += f" in {quoted(block)}"
        if entry.name in training.exact and entry.tensor.dim() > 1 and entry.tensor.dtype == torch.float32:
            line += " exact"
        if entry.name in training.group_of:
            line += f" group {training.group_of[entry.name]}"
        line += " frozen" if entry.name in training.frozen else ""
        line += " starts_frozen" if entry.name in training.starts_frozen else ""
        line += f" aligned {training.aligned[entry.name]}" if entry.name in training.aligned else ""
        marks = {"fsdp.has_state": training.with_state, "fsdp.linear": training.linear}
        own = ", ".join(mark for mark, names in marks.items() if entry.name in names)
        return f"{line} {{{own}}}" if own else line

    def _buffers(self) -> Iterator[str]:
        stored = {entry.name for entry in self._inventory.stored()}
        for entry in self._inventory.buffers:
            line = _declaration("fsdp.buffer", entry)
            if entry.name not in stored:
                value = self._buffer_values.get(entry.name, torch.zeros_like(entry.tensor, device="cpu"))
                line += f" = {syntax.tensor_bytes(value)}"
            yield line
        yield from self._functions.module.constant_lines()

    def _sources(self) -> Iterator[str]:
        for name, parts in self._inventory.sources.items():
            keys, starts = ", ".join(quoted(key) for key, _ in parts), ", ".join(str(start) for _, start in parts)
            yield f"fsdp.source {symbol(name)} from [{keys}] at [{starts}]"

    def _gather_weights_lines(self) -> Iterator[str]:
        for number, entry in enumerate(e for e in self._inventory.parameters if not e.frozen_model):
            type_text = _static_type(entry.tensor)
            yield f"%{number} = fsdp.read_parameter {symbol(entry.name)} : {type_text}"
            yield f"fsdp.emit %{number} as {symbol(entry.name)} : {type_text}"


def _why_counts_go_stale(graph: Graph) -> str:
    for node in live_nodes(graph.counting, [graph.counts] if graph.counts else []):
        if isinstance(node, Read) and node.kind == "buffer" and node.name in graph.buffer_updates:
            return (
                f"the loss is divided by a count that depends on the buffer '{node.name}', which each micro-batch "
                "changes; return the loss as (sum, count)"
            )
    return ""


def _declaration(op: str, entry: Entry) -> str:
    line = f"{op} {symbol(entry.name)} : {_static_type(entry.tensor)}"
    line += f" also [{', '.join(map(quoted, entry.names[1:]))}]" if entry.names[1:] else ""
    return line + (f" of {quoted(entry.frozen_model)}" if entry.frozen_model else "")


def _key(name: str) -> str:
    return name if name.isascii() and name.isidentifier() else quoted(name)


def _optimizer_lines(training: Training) -> Iterator[str]:
    for algorithm, run in itertools.groupby(training.groups, key=lambda group: group["algorithm"]):
        groups = (
            ", ".join(f"{_key(k)} = {syntax.literal(v)}" for k, v in group.items() if k != "algorithm") for group in run
        )
        yield f"fsdp.optimizer {quoted(algorithm)} [{', '.join('{' + group + '}' for group in groups)}]"
    if training.guard != Guard():
        norm = training.guard.max_grad_norm
        yield (
            "fsdp.guard"
            + (f" max_grad_norm {syntax.real(norm)}" if norm else "")
            + " skip_nonfinite" * training.guard.skip_nonfinite
        )


def _static_type(tensor: torch.Tensor) -> str:
    return f"{syntax.element_type(tensor.dtype)}[{', '.join(map(str, tensor.shape))}]"
