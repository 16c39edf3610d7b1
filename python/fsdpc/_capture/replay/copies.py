"""Puts a traced block's nodes into the graph again, for another block that has made the same calls."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ..backward import Gradients
from ..blanks import Blanks, Layout, is_ordinary
from ..data.findings import NeedsFullTrace
from ..graph import Call, Node, Origin, Read, Size, Value, View
from ..loss.builder import mapped
from ..python_state.watch import paused
from ..recorder import Recorder
from .log import Line


class Held(NamedTuple):
    """A tensor at one moment: its storage's contents, the offset at which those start, and its own layout."""

    contents: Value
    start: Size
    layout: Layout

    @staticmethod
    def of(tensor: Tensor, recorder: Recorder) -> Held:
        if not is_ordinary(tensor):
            raise NeedsFullTrace
        return Held(*recorder.held_by(tensor), Layout.of(tensor))


def edge_of(tensor: Tensor) -> GradientEdge | None:
    """None for a leaf."""
    return None if tensor.grad_fn is None else GradientEdge(tensor.grad_fn, tensor.output_nr)


class Input(NamedTuple):
    """A tensor from outside the block, as the block has first used it."""

    tensor: Tensor
    contents: Value
    requires_grad: bool
    edge: GradientEdge | None


class Result(NamedTuple):
    """A tensor that a call of the block has returned, as it is at the block's end."""

    tensor: Tensor
    held: Held
    edge: GradientEdge | None
    is_constant: bool


@dataclass(frozen=True)
class _Backward:
    seeds: list[Value]
    nodes: list[Node]
    # By the number of an input, in the order in which they arrive.
    gradients: dict[int, Held]


@dataclass
class Template:
    """A block that has been traced. `results` are by the numbers of its log."""

    path: str
    lines: list[Line]
    inputs: list[Input]
    results: dict[int, Result]
    nodes: list[Node]
    random_keys: list[int]
    # How many blocks have been traced with these calls.
    count: int = 0
    # By the results that get gradients, and the layouts of those.
    backwards: dict[object, _Backward] = field(default_factory=dict)

    def mark_repeated(self) -> None:
        for call in (node for node in self.nodes if isinstance(node, Call) and not node.autograd.is_repeated):
            call.autograd = dataclasses.replace(call.autograd, is_repeated=True)

    def has_dependent_inputs(self) -> bool:
        """Whether one is computed from another, so that a backward pass to both would leave the block."""
        nodes = {each.edge.node for each in self.inputs if each.edge is not None}
        leaves = {id(each.tensor) for each in self.inputs if each.edge is None}
        pending, seen = list(nodes), set[object]()
        while pending:
            for node in {node for node, _ in pending.pop().next_functions if node is not None} - seen:
                if node in nodes or id(getattr(node, "variable", None)) in leaves:
                    return True
                seen.add(node)
                pending.append(node)
        return False


class _Attach(torch.autograd.Function):
    """Makes a copy's outputs depend on its inputs."""

    @staticmethod
    def forward(ctx: Any, backward: Callable[..., Any], outputs: list[Tensor], *_inputs: Tensor) -> Any:
        ctx.run = backward
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        return None, None, *ctx.run(gradients)


@dataclass(frozen=True)
class Tools:
    """The parts of one run that copies are made with."""

    recorder: Recorder
    gradients: Gradients
    blanks: Blanks


class Copy:
    """Its forward joins the graph at once, and its backward when autograd gets there."""

    def __init__(
        self, template: Template, path: str, inputs: Sequence[Input], random_keys: Sequence[int], tools: Tools
    ) -> None:
        self._template, self._path, self._inputs, self._tools = template, path, inputs, tools
        self._values = {own.contents: other.contents for own, other in zip(template.inputs, inputs, strict=True)}
        self._keys: dict[int | None, int | None] = {None: None}
        self._keys.update(zip(template.random_keys, random_keys, strict=True))
        self._origins: dict[Origin, Origin] = {}
        # The numbers of the results that autograd follows, and those of the inputs that it follows them to.
        self._outputs: list[int] = []
        self._passed: list[int] = []
        self._append(template.nodes)

    def replace(self, placeholders: Mapping[int, Tensor]) -> None:
        """Turns the placeholders that have outlived the block into tensors with contents and a history."""
        results, recorder = self._template.results, self._tools.recorder
        # Each gets a storage of its own, of whose values fake tensors know nothing.
        contents = {results[number].held.contents for number in placeholders}
        own = contents.difference(each.contents for each in self._template.inputs)
        if len(own) < len(placeholders) or any(results[number].is_constant for number in placeholders):
            raise NeedsFullTrace(self._path)
        made = {number: self._tensor_like(results[number].held) for number in placeholders}
        # A write would have to reach what the block has saved for backward.
        for tensor in (*made.values(), *(each.tensor for each in self._inputs)):
            recorder.forbid_writing(tensor, "a tensor of a repeated block")
        self._outputs = [number for number in made if results[number].edge is not None]
        if self._outputs:
            trained = [number for number, each in enumerate(self._inputs) if each.requires_grad]
            # Parameters get their gradients past autograd, which needs one input all the same.
            self._passed = [number for number in trained if not self._is_parameter(number)] or trained[:1]
            with torch.enable_grad():
                outputs = _Attach.apply(
                    self._backward, [made[n] for n in self._outputs], *(self._inputs[n].tensor for n in self._passed)
                )
            made.update(zip(self._outputs, outputs, strict=True))
        for number, placeholder in placeholders.items():
            torch._C._swap_tensor_impl(placeholder, made[number])

    def _is_parameter(self, number: int) -> bool:
        return id(self._inputs[number].tensor) in self._tools.gradients.names

    def _backward(self, incoming: Sequence[Tensor | None]) -> list[Tensor | None]:
        with paused(), torch._C.DisableTorchFunction():
            seeds = {number: each for number, each in zip(self._outputs, incoming, strict=True) if each is not None}
            if torch.is_grad_enabled() or not seeds:
                raise NeedsFullTrace
            held = [Held.of(each, self._tools.recorder) for each in seeds.values()]
        contents = [each.contents for each in held]
        key = tuple(seeds), tuple((contents.index(h.contents), h.contents.type, h.start, h.layout) for h in held)
        if key not in self._template.backwards:
            nodes, gradients = self._differentiate_template(seeds)
            self._template.backwards[key] = _Backward(contents, nodes, gradients)
        backward = self._template.backwards[key]
        with paused(), torch._C.DisableTorchFunction():
            self._values.update(zip(backward.seeds, contents, strict=True))
            self._append(backward.nodes)
            made = {number: self._tensor_like(each) for number, each in backward.gradients.items()}
        for number in list(filter(self._is_parameter, made)):
            self._tools.gradients.add(self._inputs[number].tensor, made.pop(number))
        # Autograd goes on to an input without a gradient, where a custom function would take that for zeros.
        if not all(number in made or self._is_parameter(number) for number in self._passed):
            raise NeedsFullTrace
        return [made.get(number) for number in self._passed]

    def _differentiate_template(self, seeds: Mapping[int, Tensor]) -> tuple[list[Node], dict[int, Held]]:
        """The template's own turn in backward comes later, so it has still all that it has saved."""
        template, recorder, gradients = self._template, self._tools.recorder, self._tools.gradients
        trained = {number: each for number, each in enumerate(template.inputs) if each.requires_grad}
        found: dict[int, Tensor] = {}

        def collect(number: int, gradient: Tensor | None) -> None:
            if gradient is not None:
                found[number] = gradients.cast(trained[number].tensor, gradient)
                # As for any other parameter, the view is made now and not at the end of backward.
                with torch._C.DisableTorchFunction():
                    recorder.value_of(found[number], Origin())

        with torch._C.DisableTorchFunction():
            edges = [each.edge or get_gradient_edge(each.tensor) for each in trained.values()]
            parameters = filter(self._is_parameter, trained)
            hooks = [trained[number].tensor.register_hook(functools.partial(collect, number)) for number in parameters]
        roots: list[Any] = [template.results[number].edge for number in seeds]
        with recorder.discarding() as nodes:
            returned = torch.autograd.grad(roots, edges, list(seeds.values()), retain_graph=True, allow_unused=True)
        with torch._C.DisableTorchFunction():
            for hook in hooks:
                hook.remove()
            found |= {n: each for n, each in zip(trained, returned, strict=True) if each is not None and n not in found}
            return nodes, {number: Held.of(each, recorder) for number, each in found.items()}

    def _tensor_like(self, held: Held) -> Tensor:
        tensor = self._tools.blanks.new(held.layout)
        self._tools.recorder.hold(tensor, self._value(held.contents, Origin()), held.start)
        return tensor

    def _append(self, nodes: Sequence[Node]) -> None:
        recorder, values = self._tools.recorder, self._values
        for node in nodes:
            if type(node) is View:
                origin = self._origin(node.origin)
                values[node.result] = recorder.view_of(
                    self._value(node.source, origin), node.result.type, node.offset, origin
                )
            elif type(node) is Call and node.random_key in self._keys:
                origin, key = self._origin(node.origin), self._keys[node.random_key]
                arguments = mapped(node.arguments, functools.partial(self._value, origin=origin))
                results = [Value(each.type) for each in node.results]
                values.update(zip(node.results, results, strict=True))
                recorder.add(
                    Call(node.operator, arguments, results, origin, key, node.autograd, (), node.condition), results
                )
            elif type(node) is Read:
                values[node.result] = Value(node.result.type)
                recorder.add(Read(node.kind, node.name, values[node.result]), [values[node.result]])
            else:
                raise NeedsFullTrace

    def _value(self, value: Value, origin: Origin) -> Value:
        if (known := self._values.get(value)) is not None:
            return known
        # The template has found this view ready, where other code had needed it first.
        if type(view := self._tools.recorder.producers.get(value)) is not View:
            raise NeedsFullTrace
        return self._tools.recorder.view_of(self._value(view.source, origin), value.type, view.offset, origin)

    def _origin(self, origin: Origin) -> Origin:
        if (known := self._origins.get(origin)) is None:
            rest = origin.below(self._template.path)
            module = origin.module if rest is None else self._path + rest
            known = self._origins[origin] = Origin(module, origin.file, origin.line)
        return known
