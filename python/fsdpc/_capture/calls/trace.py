"""Traces a module's call over ranges of sizes, and tells later whether the trace holds for another call."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import SymInt, Tensor, nn

from ..._model.inventory import Inventory
from ..._support.garbage import collector_paused
from ...errors import CaptureError
from ..data.env import Env
from ..data.findings import Course
from ..data.plans import Run
from ..dims import Symbols
from ..graph import Call, Graph, Size, Value, Variant, to_size
from ..outline import lacks_backward
from ..python_state.guards import Change
from ..python_state.leftovers import Leftovers
from ..python_state.numbers import evaluate
from ..python_state.tracing import PythonState
from ..ranges import Narrower, allowing_size_one, outline_again
from ..replay.blocks import repeated_blocks
from .bounds import Bounds, Shapes
from .packing import Arguments
from .selection import Selection, inner_outputs
from .step import CallGraph, CallStep, Sharded, held_inputs
from .tails import tails_of
from .writer import Declarations, Interface, write_call


@dataclass(frozen=True)
class Callee:
    """What is called, as it is at the moment. `declare` gets the traced graph."""

    inventory: Inventory
    function: Callable[[Sequence[Any], Mapping[str, Any]], object]
    sharded: Mapping[int, Sharded]
    declare: Callable[[Graph], Declarations]
    device_type: str
    casts_inputs: bool = False


class Invocation:
    """One call's arguments, and the modes that it runs in."""

    def __init__(self, arguments: Arguments, needs_gradients: bool, autocast: torch.dtype | None) -> None:
        self.arguments, self.needs_gradients, self.autocast = arguments, needs_gradients, autocast
        self.shapes = [list(tensor.shape) for tensor in arguments.tensors]
        kinds = [(t.dtype, t.dim(), t.requires_grad and needs_gradients) for t in arguments.tensors]
        # It stands for all but the shapes and the kept objects, and is the same on ranks that call alike.
        self.signature = hashlib.sha256(
            repr((arguments.template, kinds, needs_gradients, autocast)).encode()
        ).hexdigest()[:16]


@contextlib.contextmanager
def _without_saved_tensor_hooks() -> Iterator[None]:
    """The caller's hooks, such as those of activation checkpointing around the module, are for its real tensors."""
    autograd, popped = torch._C._autograd, []
    while (hooks := autograd._top_saved_tensors_default_hooks(True)) is not None:
        popped.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(popped):
            autograd._push_saved_tensors_default_hooks(*hooks)


@contextlib.contextmanager
def _autocast_on_cpu(device_type: str) -> Iterator[None]:
    """A trace runs on the CPU, so that is where the model's own autocasts for its device have to act."""

    def on_cpu(method: Callable[..., Any]) -> Callable[..., Any]:
        def moved(self: torch.autocast, *arguments: object) -> Any:
            with mock.patch.object(self, "device", "cpu" if self.device == device_type else self.device):
                return method(self, *arguments)

        return moved

    with contextlib.ExitStack() as stack:
        for kind in ("cpu", device_type):
            stack.enter_context(torch.autocast(kind, enabled=False))
        for name in ("__enter__", "__exit__") if device_type != "cpu" else ():
            stack.enter_context(mock.patch.object(torch.autocast, name, on_cpu(getattr(torch.autocast, name))))
        yield


@collector_paused()
def _capture(step: CallStep, bounds: Bounds) -> tuple[CallGraph, Symbols]:
    def forward(course: Course) -> Run:
        symbols = Symbols(bounds.dims(), bounds.hints)
        return step.explore(bounds.at(symbols.sizes), symbols.env, course)

    def whole() -> tuple[CallGraph, Symbols]:
        symbols = Symbols(bounds.dims(), bounds.hints)
        return step.capture(bounds.at(symbols.sizes), symbols.env, is_whole=True), symbols

    def outline_at(sizes: Sequence[int | SymInt], env: Env | None) -> list[object]:
        return step.capture(bounds.at(sizes), env, is_whole=False).graph.outline

    def narrowed() -> tuple[CallGraph, Symbols]:
        @functools.cache
        def outline() -> list[object]:
            return outline_again(symbols, outline_at) if lacks_backward(call.graph.outline) else call.graph.outline

        call, symbols = whole()
        Narrower(symbols, outline, outline_at).run()
        return call, symbols

    with allowing_size_one():
        call, symbols = step.findings.trace(narrowed, forward)
    call.graph.outline = []
    return call, symbols


class Trace:
    """The Python numbers with a label in `varying` become inputs. Equal programs have an equal `digest`."""

    def __init__(self, callee: Callee, invocation: Invocation, bounds: Bounds, varying: Collection[str]) -> None:
        inventory, arguments = callee.inventory, invocation.arguments
        self._bounds, self._kept = bounds, list(arguments.kept)
        examples = (
            torch.empty((), dtype=t.dtype, device="meta", requires_grad=t.requires_grad) for t in arguments.tensors
        )
        step = CallStep(
            inventory,
            {str(number): example for number, example in enumerate(examples)},
            None,
            Variant(),
            (),
            blocks=repeated_blocks(inventory),
            function=callee.function,
            template=arguments.template,
            kept=self._kept,
            sharded=callee.sharded,
            needs_gradients=invocation.needs_gradients,
            autocast=invocation.autocast,
            casts_inputs=callee.casts_inputs,
        )
        state = PythonState(inventory, self._kept, Leftovers(), varying, ())
        with _without_saved_tensor_hooks(), _autocast_on_cpu(callee.device_type), state.tracing():
            self.call, self._symbols = _capture(step, bounds)
            step.unguard_sharded()
        if not any(isinstance(output, Value) for output in self.call.outputs):
            raise CaptureError("the call computes no tensor")
        self._guards, self._expressions = state.guards(), state.expressions
        self._modules = [module for _, module in inventory.modules()]
        self._parameters = [inventory.places_of(entry)[0] for entry in inventory.parameters]
        # For each input that the module holds itself, the places that it has it in.
        self.held = [inventory.places_of(entry) for entry in held_inputs(inventory, callee.sharded)]
        self.parameter_names = frozenset(each.name for each in callee.sharded.values())
        self._flags = self._present_flags()

        self.tails = tails_of(self.call)
        self.inner_outputs = inner_outputs(self.call)
        self.is_random = any(isinstance(node, Call) and _draws(node) for node in self.call.graph.nodes)
        self._declarations = callee.declare(self.call.graph)
        text, _ = self.write(Selection(tuple(self.call.output_gradients)))
        self.digest = hashlib.sha256(text.encode()).hexdigest()[:16]
        self.size_at = functools.lru_cache(maxsize=4096)(functools.partial(_size_at, self._symbols))

    def write(self, selection: Selection) -> tuple[str, Interface]:
        return write_call(self.call, self._symbols, self.tails, selection, self._declarations)

    def dims_of(self, shapes: Shapes) -> tuple[int, ...] | None:
        """The size of each dimension, or None if the trace does not hold for these shapes."""
        sizes = self._bounds.sizes_in(shapes)
        fits = sizes is not None and all(d.low <= s <= d.high for d, s in zip(self._symbols.dims, sizes, strict=True))
        return sizes if fits else None

    def narrowing(self) -> str:
        """Why a dimension takes fewer sizes than were asked for."""
        return next((dim.reason for dim in self._symbols.dims if dim.reason), "a tensor is empty on some ranks")

    def held_tensors(self) -> list[Tensor]:
        return [_held(*places[0]) for places in self.held]

    def _present_flags(self) -> list[object]:
        with torch._C.DisableTorchFunction():
            parameters = [
                getattr(module._parameters.get(key), "requires_grad", None) for module, key in self._parameters
            ]
            held = [t if t is None else (type(t), t.shape, t.dtype, t.requires_grad) for t in self.held_tensors()]
        return [[module.training for module in self._modules], parameters, held]

    def changes(self, arguments: Arguments) -> list[Change]:
        """What keeps the trace from holding for a call with the same signature, apart from the shapes."""
        if self._present_flags() != self._flags:
            return [Change("a module's mode, a buffer's shape or a requires_grad")]
        self._kept[:] = arguments.kept
        return self._guards.changes()

    def numbers(self) -> dict[str, float]:
        """The hidden inputs by their keys, for the call that `changes` has last seen."""
        values = self._guards.values()
        return {
            key: float(evaluate(self._expressions[key], values))
            for key in self._expressions
            if key in self.call.graph.inputs
        }

    def kept_results(self, dims: tuple[int, ...]) -> list[object]:
        return [self.size_at(dims, to_size(v)) if type(v) is SymInt else v for v in self.call.packed.kept]


def _draws(call: Call) -> bool:
    """Attention has a random key even without dropout, which is its fifth argument."""
    return call.random_key is not None and not (call.operator == "fsdpc.attention" and call.arguments[4] == 0)


def _held(module: nn.Module, key: str) -> Any:
    return module._buffers[key] if key in module._buffers else module._parameters.get(key)


def _size_at(symbols: Symbols, dims: tuple[int, ...], size: Size) -> int:
    return symbols.evaluate(size, dict(enumerate(dims)))
