"""Runs one call of a module and its backward, on fake tensors of given shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor

from ..._model.inventory import Entry, Inventory
from ...errors import CaptureError
from ..backward import Gradients, gradient_dtype
from ..blanks import Blanks
from ..data.env import Env
from ..data.findings import Course, NeedsFullTrace
from ..graph import BackwardStart, Graph, Origin, Size, TensorType, Value, computed_in, to_size
from ..python_state.holders import Place, Table
from ..python_state.numbers import Number, fixed
from ..python_state.tracing import PythonState
from ..recorder import Recorder, storage_key
from ..replay.recomputation import recomputes_otherwise
from ..stage import Sizes, Stage
from ..step import Step
from ..step_writer import is_row_major
from .packing import Packed, pack, unpack

_CPU = torch.device("cpu")
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool, Number)


class SideEffect(CaptureError):
    """The call changes a Python object. Later calls may not, if this one has only filled a cache."""


class FixedSize(CaptureError):
    """The call's code holds for one size only of a dimension that has to vary."""


def _refuse_fixed_sizes(env: Env, recorder: Recorder) -> None:
    for guard in env.guards:
        if any(env.replacements.get(symbol, symbol).is_number for symbol in guard.expr.free_symbols):
            line = str(guard.sloc).strip("()")
            place = f"{line} (in {module})" if (module := recorder.branch_modules.get(line)) else line
            if isinstance(guard.expr, sympy.Eq):
                raise FixedSize(f"{place}: the code needs a size as a number, and that size varies")


@dataclass(frozen=True)
class Sharded:
    """How a program reads a parameter. A scalar is declared with a copy for each shard, and so in another shape."""

    name: str
    stored: torch.dtype
    dtype: torch.dtype
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Alias:
    """A result that is a view of the input or the output of this number, or that input itself."""

    number: int
    is_input: bool
    # The view's type and offset.
    window: tuple[TensorType, Size] | None = None
    is_detached: bool = False


def _alias(tensor: Tensor, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Alias | None:
    """The script may write either in place, and expect the other to follow."""
    for number in (number for number, each in enumerate(inputs) if each is tensor):
        return Alias(number, is_input=True)
    for is_input, others in ((True, inputs), (False, outputs)):
        for number, other in enumerate(others):
            is_like = storage_key(other) == storage_key(tensor) and other.dtype == tensor.dtype
            if is_like and _fills_storage(other) and other.requires_grad >= tensor.requires_grad:
                window = TensorType.of(tensor), to_size(tensor.storage_offset())
                return None if other is tensor else Alias(number, is_input, window, not tensor.requires_grad)
    return None


def _fills_storage(tensor: Tensor) -> bool:
    kind = TensorType.of(tensor)
    spare = to_size(tensor.untyped_storage().nbytes()) - math.prod(kind.sizes) * tensor.dtype.itemsize
    return is_row_major(kind) and sympy.expand(spare) == 0


@dataclass
class CallGraph:
    """Inputs are numbered: the arguments' tensors come first, and then the buffers and the unsharded parameters."""

    graph: Graph
    # Of the results. Its tensors are `outputs`.
    packed: Packed
    outputs: list[Value | Alias]
    # By the number of a buffer: its new contents, and whether they are assigned to it rather than written into it.
    updates: dict[int, tuple[Value, bool]] = field(default_factory=dict)
    # By number. No node defines the gradients of the outputs.
    output_gradients: dict[int, Value] = field(default_factory=dict)
    input_gradients: dict[int, Value] = field(default_factory=dict)
    # The Python state that only a hook or a custom backward reads.
    read_in_backward: list[Place] = field(default_factory=list)

    def own_outputs(self) -> dict[int, Value]:
        """The outputs that are not aliases, by number."""
        return {number: each for number, each in enumerate(self.outputs) if isinstance(each, Value)}


def _check_reads(call: CallGraph, stage: Stage) -> None:
    outputs = list(call.own_outputs().values())
    stage.reads.finish([*outputs, *(value for value, _ in call.updates.values())])
    windows = [each.window[0] for each in call.outputs if isinstance(each, Alias) and each.window]
    sizes = [size for kind in (*windows, *(value.type for value in outputs)) for size in kind.sizes + kind.strides]
    numbers = [each.node.expr for each in call.packed.kept if isinstance(each, torch.SymInt)]
    offsets = [each.window[1] for each in call.outputs if isinstance(each, Alias) and each.window]
    for symbol in computed_in(*sizes, *numbers, *offsets):
        raise CaptureError(f"{call.graph.computed[symbol].origin}: the call returns a size that depends on its data")
    for region in (region for region in stage.reads.forks.regions.all if region.path):
        raise CaptureError(f"{call.graph.computed[region.flag].origin}: the code branches on a tensor's value")


def held_inputs(inventory: Inventory, sharded: Mapping[int, Sharded]) -> list[Entry]:
    """The module's own tensors that a program takes as inputs."""
    return inventory.buffers + [entry for entry in inventory.parameters if id(entry.tensor) not in sharded]


@dataclass(frozen=True, kw_only=True)
class CallStep(Step):
    """`batch` has the arguments' tensors under their numbers, and `sharded` the parameters by their ids."""

    function: Callable[[Sequence[Any], Mapping[str, Any]], object]
    template: bytes
    kept: list[Any]
    sharded: Mapping[int, Sharded]
    needs_gradients: bool
    autocast: torch.dtype | None
    casts_inputs: bool

    def capture(self, shapes: Sizes, env: Env | None, is_whole: bool) -> CallGraph:
        """Unless `is_whole`, only the graph's outline is complete."""
        state = PythonState.current()
        with self._stage(env, Course(merges=is_whole)) as stage, self._copying(stage) as blocks:
            graph, recorder, outline = stage.graph, stage.recorder, stage.rewrites.outline
            batch = self._fake_batch(stage, shapes)
            before, follower = self._buffer_values(recorder), self._follow(stage, blocks, None)
            with state.step(graph, recorder) as stage.rewrites.inputs, self._recording(stage):
                packed = self._call(batch)
                follower.finish(results := self._leaves(packed), self._assigned_buffers(stage))
                if is_whole and env is not None:
                    _refuse_fixed_sizes(env, recorder)
                graph.outline = outline.of_forward(results, map(self.inventory.current_buffer, self.inventory.buffers))
                with torch._C.DisableTorchFunction():
                    aliases = [_alias(tensor, list(batch.values()), packed.tensors) for tensor in packed.tensors]
                outputs = [a or recorder.value_of(t, Origin()) for a, t in zip(aliases, packed.tensors, strict=True)]
                call = CallGraph(graph, Packed(packed.template, [], packed.kept), outputs)
                if is_whole:
                    self._record_updates(call, stage, before)
                    after = self._buffer_values(recorder)
                    read = state.watch.places_read()
                    self._run_backward(call, stage, packed.tensors)
                    if blocks is not None and blocks.has_copied and recomputes_otherwise(graph):
                        raise NeedsFullTrace
                    call.read_in_backward = [place for place in state.watch.places_read() if place not in read]
                    for name in (
                        name for name, value in self._buffer_values(recorder).items() if value is not after[name]
                    ):
                        raise CaptureError(
                            f"backward changes the buffer '{name}', as it does if it recomputes a BatchNorm"
                        )
                else:
                    graph.outline += outline.of_backward(results)
            if is_whole:
                _check_reads(call, stage)
            if write := state.first_write():
                raise SideEffect(f"{write}, and a program could not do so again")
            for name, (_, line) in self._set_flags(stage).items():
                raise CaptureError(f"{line}: the call sets requires_grad of '{name}'")
            stage.sandbox.check_parameters()
        if graph.communicates:
            raise CaptureError(f"{graph.communicates}: the module communicates with the other ranks itself")
        self._allow_rehearsal(state, shapes)
        return call

    def unguard_sharded(self) -> None:
        """A module holds a shard at some times and the whole parameter at others, and its caller follows that."""
        for table in PythonState.current().watch.holders:
            if isinstance(table, Table):
                table.read = {key: None for key in table.read if id(table.saved.get(key)) not in self.sharded}

    def _last_resort(self) -> str:
        return ""

    def _tables(self) -> None:
        return None

    def _may_communicate(self) -> bool:
        return False

    def _casts_inputs(self) -> bool:
        return self.casts_inputs

    def _call(self, batch: Mapping[str, Tensor]) -> Packed:
        known = PythonState.current().watch.holders_of
        args, kwargs = unpack(self.template, list(batch.values()), self.kept, _CPU)
        kept = set(map(id, self.kept))

        def state_of_arguments() -> object:
            packed = pack((args, kwargs), _CPU, lambda value: id(value) in kept)
            return packed.template, list(map(id, packed.tensors))

        before = state_of_arguments()
        # With its cache, the gradients of a weight's several uses would add up in the narrow dtype.
        autocast = torch.autocast("cpu", self.autocast, enabled=self.autocast is not None, cache_enabled=False)
        with autocast, torch.set_grad_enabled(self.needs_gradients):
            result = self.function(args, kwargs)
        if state_of_arguments() != before:
            raise CaptureError("the call changes a container among its arguments")
        packed = pack(result, _CPU, lambda value: type(value) in _SYMBOLIC or id(value) in known)
        if any(not isinstance(tensor, FakeTensor) for tensor in packed.tensors):
            raise CaptureError("the call returns a tensor that is older than it")
        plain = {torch.SymFloat: float, torch.SymBool: bool}
        return Packed(packed.template, packed.tensors, [plain.get(type(each), fixed)(each) for each in packed.kept])

    @staticmethod
    def _leaves(packed: Packed) -> list[object]:
        return [
            packed.template,
            *packed.tensors,
            *(each for each in packed.kept if isinstance(each, int | float | torch.SymInt)),
        ]

    def _forward(self, batch: Mapping[str, Tensor]) -> object:
        return self._leaves(self._call(batch))

    def _input(self, key: str, fake: Tensor, needs_gradient: bool, gradients: Gradients) -> Tensor:
        if needs_gradient and self.needs_gradients:
            gradients.watch(f"/{key}", fake.requires_grad_(), fake.dtype)
        return fake

    def _fake_batch(self, stage: Stage, shapes: Sizes) -> dict[str, Tensor]:
        batch = {}
        for key, example in self.batch.items():
            batch[key] = self._input(
                key, torch.empty(shapes[key], dtype=example.dtype), example.requires_grad, stage.gradients
            )
            stage.graph.inputs[key] = stage.recorder.declare("batch", key, batch[key], "an argument")
        for number, entry in enumerate(held_inputs(self.inventory, self.sharded), len(batch)):
            stage.graph.inputs[str(number)] = stage.recorder.value_of(stage.fakes[id(entry.tensor)], Origin())
        return batch

    def _fake_state(self, recorder: Recorder, gradients: Gradients, blanks: Blanks) -> dict[int, Tensor]:
        fakes: dict[int, Tensor] = {}
        for number, entry in enumerate(held_inputs(self.inventory, self.sharded), len(self.batch)):
            real, is_parameter = entry.tensor, isinstance(entry.tensor, nn.Parameter)
            if type(real) not in (Tensor, nn.Parameter) or real.layout != torch.strided:
                raise CaptureError(f"'{entry.name}' is a {type(real).__name__}, and not sharded with this module")
            fake = blanks.dense(real.shape, real.dtype)
            fake = nn.Parameter(fake, requires_grad=real.requires_grad) if is_parameter else fake
            recorder.declare("batch", str(number), fake, f"the parameter '{entry.name}'" if is_parameter else None)
            fakes[id(real)] = self._input(str(number), fake, real.requires_grad, gradients)
        for entry in self.inventory.parameters:
            if sharded := self.sharded.get(id(entry.tensor)):
                whole = blanks.dense(sharded.shape, sharded.dtype)
                recorder.declare("parameter", sharded.name, whole, f"the parameter '{sharded.name}'")
                fake = nn.Parameter(whole if entry.tensor.dim() == whole.dim() else whole[0], entry.is_trainable)
                if fake.requires_grad:
                    for hook in entry.hooks:
                        fake.register_hook(hook)
                    gradients.watch(sharded.name, fake, gradient_dtype(sharded.stored))
                fakes[id(entry.tensor)] = fake
            # Scripts and libraries mark parameters with attributes of their own.
            marks = vars(fakes[id(entry.tensor)])
            marks.update({**vars(entry.tensor), **marks})
        return fakes

    def _record_updates(self, call: CallGraph, stage: Stage, before: Mapping[str, Value]) -> None:
        for number, entry in enumerate(self.inventory.buffers, len(self.batch)):
            now = self.inventory.current_buffer(entry)
            value = stage.recorder.value_of(now, Origin())
            if value is before[entry.name]:
                continue
            if now.requires_grad or (value.type.dtype, value.type.sizes) != (entry.tensor.dtype, entry.tensor.shape):
                raise CaptureError(f"the call gives the buffer '{entry.name}' another shape or dtype, or a gradient")
            call.updates[number] = value, now is not stage.fakes[id(entry.tensor)]

    def _run_backward(self, call: CallGraph, stage: Stage, outputs: Sequence[Tensor]) -> None:
        graph, recorder = call.graph, stage.recorder
        graph.nodes.append(BackwardStart())
        roots = {n: t for n, t in enumerate(outputs) if t.requires_grad and isinstance(call.outputs[n], Value)}
        if not roots or not self.needs_gradients:
            return
        with recorder.discarding():
            seeds = [torch.empty(root.shape, dtype=root.dtype) for root in roots.values()]
        call.output_gradients = {n: recorder.value_of(seed, Origin()) for n, seed in zip(roots, seeds, strict=True)}
        shapes = {each.name: each.shape for each in self.sharded.values()}
        for name, gradient in stage.gradients.of(list(roots.values()), seeds).items():
            if name in shapes:
                graph.gradients[name] = recorder.value_of(gradient.expand(shapes[name]), Origin())
            else:
                call.input_gradients[int(name.removeprefix("/"))] = recorder.value_of(gradient, Origin())
