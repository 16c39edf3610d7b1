"""Writes a selection of a call's graph as MLIR text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..dims import Symbols
from ..graph import BackwardStart, Value, live_nodes
from ..ordering import in_order_of_use
from ..step_writer import StepWriter, function_lines
from ..syntax import quoted, symbol
from ..writer import ModuleText, dim_lines
from .selection import Backward, Selection, backward_of, forward_nodes
from .step import CallGraph
from .tails import Tail


@dataclass(frozen=True)
class Declarations:
    """Of all the parameters, by name, since each program has to lay out the whole state alike."""

    parameters: Mapping[str, str]
    # A `Variant`'s.
    precision: str


@dataclass(frozen=True)
class Interface:
    """What a program returns, in its order."""

    # Forward's results. The key is ("output", n), ("update", n), or ("source", n, m) for a deferred output.
    results: dict[tuple[str | int, ...], Value]
    # The parameters and the inputs that backward has gradients for. Without any, there is no backward.
    trained: list[str]
    input_gradients: dict[int, Value]


class _CallWriter(StepWriter):
    def body(self, call: CallGraph, interface: Interface, given: Sequence[Value], backward: Backward) -> Iterator[str]:
        has_backward = bool(backward.gradients or backward.input_gradients)
        results = [*interface.results.values(), *backward.gradients.values(), *backward.input_gradients.values()]
        nodes = [*forward_nodes(call), BackwardStart(), *(backward.nodes if has_backward else ())]
        for node in in_order_of_use(live_nodes(nodes, results), results):
            if not isinstance(node, BackwardStart):
                yield self._node(node)
                continue
            yield from (self._output(" ".join(map(str, key)), value) for key, value in interface.results.items())
            if has_backward:
                types = ", ".join(self._type(value.type) for value in given)
                yield f"{', '.join(map(self._define, given))} = fsdp.backward : {types}"
        for name, value in backward.gradients.items():
            yield f"fsdp.gradient {self._names[value]} of {symbol(name)} : {self._type(value.type)}"
        yield from (self._output(f"gradient {n}", value) for n, value in backward.input_gradients.items())

    def _output(self, name: str, value: Value) -> str:
        return f"fsdp.output {quoted(name)} {self._names[value]} : {self._type(value.type)}"


def _function(declarations: Declarations, body: Iterator[str] | Sequence[str]) -> list[str]:
    mark = "" if declarations.precision == "fp32" else " " + declarations.precision.replace("-", "_")
    return function_lines(f'"micro_batch"{mark}', body)


def write_call(
    call: CallGraph, symbols: Symbols, tails: Mapping[int, Tail], selection: Selection, declarations: Declarations
) -> tuple[str, Interface]:
    """Writing sizes can narrow a dimension's range in `symbols`."""
    results: dict[tuple[str | int, ...], Value] = {}
    for number, output in enumerate(call.outputs):
        if number in selection.deferred:
            results.update({("source", number, n): source for n, source in enumerate(tails[number].sources)})
        elif isinstance(output, Value):
            results["output", number] = output
    results.update({("update", number): value for number, (value, _) in call.updates.items()})
    backward = backward_of(call, selection) if selection.differentiated else Backward([], {}, {})
    interface = Interface(results, list(backward.gradients), backward.input_gradients)

    module = ModuleText(declarations.parameters)
    writer = _CallWriter(call.graph, symbols, module.constants_of(call.graph), module.location)
    given = [call.output_gradients[number] for number in selection.differentiated]
    function = _function(declarations, writer.body(call, interface, given, backward))
    inputs = [f"fsdp.input {quoted(key)} : {writer.input_type(key)}" for key in call.graph.inputs]
    lines = [
        *dim_lines(symbols.dims, writer.computed_dims()),
        *inputs,
        *declarations.parameters.values(),
        *module.constant_lines(),
        *function,
    ]
    return module.around(lines), interface


def write_layout(declarations: Declarations) -> str:
    """A call that only returns its argument, for laying out the state before any module has been traced."""
    body = ['%x = fsdp.read_batch "0" : f32[]', 'fsdp.output "output 0" %x : f32[]']
    lines = ['fsdp.input "0" : f32[]', *declarations.parameters.values(), *_function(declarations, body)]
    return ModuleText(()).around(lines)
