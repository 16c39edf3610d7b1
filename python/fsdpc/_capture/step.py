"""Runs a model's loss and gradients once, on fake tensors of given shapes."""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import fake_tensor
from torch.autograd.graph import get_gradient_edge
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, uninteresting_files
from torch.utils._pytree import tree_leaves

from .._model.inventory import Inventory
from .._model.tables import Table
from ..errors import CaptureError
from .backward import Gradients, gradient_dtype
from .blanks import Blanks
from .collectives import Collectives
from .data.env import Env
from .data.findings import Course, Findings, NeedsFullTrace
from .data.numbers import STAND_INS
from .data.plans import COND_REMEDY, Run
from .data.reads import Reads
from .forms import Form
from .graph import Graph, Origin, Value, Variant
from .input_casts import InputCasts
from .lookups import Lookups
from .loss import Loss, LossFn, default_loss
from .origins import OriginTracker
from .probe import NeedsComparison, Probe
from .python_state.digests import Digests, autograd_digest
from .python_state.inputs import with_tensors
from .python_state.late_branches import without_output
from .python_state.modes import WatchedRecorder, WatchedRewrites
from .python_state.numbers import fixed
from .python_state.rehearsal import Play
from .python_state.tracing import PythonState
from .recorder import TRACE_SEED, Recorder, storage_key
from .replay.blocks import Blocks
from .replay.copies import Tools
from .replay.follower import Follower
from .replay.log import LogReader, LogWriter, Mismatch
from .replay.passes import Effects, Pass, Start, whole_numbering
from .sandbox import Sandbox

Sizes = Mapping[str, Sequence[int | torch.SymInt]]

# So that a branch on a size is reported at the model's line, and not at ours.
uninteresting_files().update(str(file) for file in Path(__file__).parent.rglob("*.py"))


def _explain(error: Exception, last_resort: str) -> str:
    if isinstance(error, fake_tensor.DataDependentOutputException | GuardOnDataDependentSymNode):
        return (
            "Python needs a tensor's value as a plain number here, as for `range` or an index into a list, so the step "
            f"may differ from batch to batch; {COND_REMEDY}, or move the code into a function of its own that "
            "returns tensors"
        )
    if isinstance(error, fake_tensor.DynamicOutputShapeException):
        return (
            f"the shape of the result of {error.func} depends on the data in a way that PyTorch cannot describe; "
            "multiply by a mask instead"
        )
    if isinstance(error, fake_tensor.UnsupportedOperatorException):
        return f"PyTorch cannot infer the shapes of {error.func}; give it a torch.library.register_fake"
    if "data is not allocated yet" in str(error) and isinstance(error, RuntimeError):
        return "PyTorch reads the values of tensors here, as it does for a tuple of them as an index; stack them first"
    if "data pointer" in str(error) and isinstance(error, RuntimeError):
        return "a kernel reads a tensor's memory past PyTorch's dispatcher; put it behind torch.library.custom_op"
    return f"cannot be captured: {type(error).__name__}: {error}{last_resort}"


@contextlib.contextmanager
def _reported_at_source(origins: OriginTracker, last_resort: str) -> Iterator[None]:
    try:
        yield
    except CaptureError:
        raise
    except Exception as error:
        raise CaptureError(f"{origins.of_exception(error)}: {_explain(error, last_resort)}") from error


@contextlib.contextmanager
def _tracing_conditions(mode: fake_tensor.FakeTensorMode) -> Iterator[None]:
    def trust_the_hint(_mask: object, is_causal: bool | None = None, _size: object = None) -> bool:
        return is_causal is True

    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cuda", enabled=False),
        contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"),
        # Code that torch.compile has made reads Python state where no guard of ours sees it.
        torch.compiler.set_stance("force_eager"),
        # It logs a traceback for each error that it then raises.
        mock.patch.object(logging.getLogger(fake_tensor.__name__), "disabled", True),
        # PyTorch's Transformer reads the mask's values, only to take a faster path.
        mock.patch("torch.nn.modules.transformer._detect_is_causal_mask", trust_the_hint),
    ):
        torch.default_generator.manual_seed(TRACE_SEED)
        with enable_python_dispatcher(), mode:
            yield


@dataclass(frozen=True)
class Stage:
    """The model with fake tensors in it, and what records their operators."""

    graph: Graph
    gradients: Gradients
    origins: OriginTracker
    recorder: Recorder
    rewrites: WatchedRewrites
    fakes: dict[int, Tensor]
    sandbox: Sandbox
    casts: InputCasts | None
    reads: Reads
    lookups: Lookups
    collectives: Collectives
    blanks: Blanks


@dataclass(frozen=True)
class Step:
    """`batch` gives the keys and dtypes. The parameters in `may_unfreeze` get a gradient even if they require none.

    `form` puts the keys together as the model takes them. `ranks` is None where the number of ranks is not known.
    """

    inventory: Inventory
    batch: Mapping[str, Tensor]
    loss_fn: LossFn | None
    variant: Variant
    may_unfreeze: Collection[str]
    form: Form | None = None
    findings: Findings = field(default_factory=Findings)
    ranks: int | None = None
    # By their paths, the kinds of the blocks that may be copied.
    blocks: Mapping[str, object] = field(default_factory=dict)
    # If the passes are to be logged: by their starts, their logs, or None for one that has none.
    passes: dict[Start, Pass | None] | None = None

    def run(self, shapes: Sizes, env: Env | None, probe: Probe | None) -> Graph:
        """Without a `probe`, which tells how the graph changes with the number of samples, it stops after forward."""
        with self._stage(env, Course(merges=probe is not None)) as stage:
            blocks = self._blocks_of(stage)
            try:
                self._run(stage, shapes, probe, blocks)
            except CaptureError as error:
                # A trace of every block either has no such error, or says where it is.
                if blocks is not None and blocks.has_copied and not isinstance(error, NeedsComparison):
                    raise NeedsFullTrace from None
                raise
        if probe is not None:
            self._allow_rehearsal(PythonState.current(), shapes)
        return stage.graph

    def _run(self, stage: Stage, shapes: Sizes, probe: Probe | None, blocks: Blocks | None) -> None:
        inventory, state = self.inventory, PythonState.current()
        graph, recorder, rewrites, gradients = stage.graph, stage.recorder, stage.rewrites, stage.gradients
        storages = {entry.name: storage_key(stage.fakes[id(entry.tensor)]) for entry in inventory.parameters}
        before = self._buffer_values(recorder)
        with self._logged_forward(stage, shapes, blocks) as result:
            graph.outline = rewrites.outline.of_forward(result, map(inventory.current_buffer, inventory.buffers))
            loss = Loss(result, graph, recorder, stage.reads.forks.regions)
            if probe is None:
                if not self.variant.evaluation:
                    graph.outline += rewrites.outline.of_backward(result)
                return
            has_hooks = rewrites.saw_gradient_hook or any(entry.hooks for entry in inventory.parameters)
            loss.finish(probe, None if self.variant.evaluation else gradients, has_hooks, stage.lookups.frequencies)
            stage.lookups.mark_rows()
            self._record_buffer_updates(graph, recorder, before)
        stage.reads.finish([*graph.buffer_updates.values(), *graph.gradients.values(), *loss.values()])
        graph.set_flags = self._set_flags(stage)
        # Autograd gives no gradient to a parameter that is frozen by the time of backward.
        for name in (name for name, (flag, _) in graph.set_flags.items() if not flag):
            graph.gradients.pop(name, None)
        stage.sandbox.check_parameters()
        for entry in inventory.parameters:
            if storage_key(stage.fakes[id(entry.tensor)]) != storages[entry.name]:
                raise CaptureError(f"the step assigns '{entry.name}.data'; only the optimizer may change it")

    def _blocks_of(self, stage: Stage) -> Blocks | None:
        findings, regions = self.findings, stage.reads.forks.regions
        if not self.blocks or not findings.copies_blocks or not findings.is_plain():
            return None
        tools = Tools(stage.recorder, stage.gradients, stage.blanks)
        return Blocks(
            self.blocks,
            stage.graph,
            tools,
            stage.rewrites.outline,
            findings,
            lambda: not regions.all and not stage.collectives.has_gathered(),
        )

    @contextlib.contextmanager
    def _logged_forward(self, stage: Stage, shapes: Sizes, blocks: Blocks | None) -> Iterator[object]:
        recorder, start, log = stage.recorder, Start.of(shapes, stage.recorder.sizes.env), None
        if self.passes is not None and self.findings.is_plain():
            log = LogWriter(whole_numbering(recorder, PythonState.current().watch.note_used), recorder, lambda _: None)
        passes = {} if self.passes is None else self.passes
        passes[start] = None
        with self._followed_forward(stage, shapes, blocks, log) as result:
            if log is not None and log.lines is not None:
                passes[start] = Pass(start, log.lines, Effects.of(recorder))
            yield result

    @contextlib.contextmanager
    def _followed_forward(
        self, stage: Stage, shapes: Sizes, blocks: Blocks | None, log: LogWriter | LogReader | None
    ) -> Iterator[object]:
        """Yields what the loss function has returned, while the recording goes on."""
        inventory, batch = self.inventory, self._fake_batch(stage, shapes)
        follower = Follower(stage.graph, stage.recorder, stage.origins, blocks, log)
        if blocks is not None or log is not None:
            stage.rewrites.follow = follower.call
        self._set_modes(stage)
        with PythonState.current().step(stage.graph, stage.recorder) as stage.rewrites.inputs, self._recording(stage):
            result = with_tensors(self._forward(batch))
            returned = dict(result) if isinstance(result, Mapping) else result
            follower.finish([returned, *map(inventory.current_buffer, inventory.buffers)])
            yield result

    def replay(self, passes: Sequence[Pass]) -> None:
        """Runs the model's code against the logs of a trace's passes. It raises `Mismatch` unless it does as it did."""
        state = PythonState.current()
        for each in passes:
            with self._stage(each.start.new_env(), Course(), has_backward=False) as stage:
                shapes = {key: list(map(stage.blanks.size, shape)) for key, shape in each.start.shapes}
                numbering = whole_numbering(stage.recorder, state.watch.note_used)
                log = LogReader([each.lines], numbering, stage.recorder, stage.blanks)
                with self._followed_forward(stage, shapes, None, log):
                    if Effects.of(stage.recorder) != each.effects:
                        raise Mismatch
                stage.sandbox.check_parameters()
            if each is passes[0]:
                self._allow_rehearsal(state, shapes)

    def explore(self, shapes: Sizes, env: Env, course: Course) -> Run:
        """Traces forward alone, with some branches going the other way."""
        state, written = PythonState.current(), PythonState.current().count_writes()
        with self._stage(env, course) as stage:
            batch, tape = self._fake_batch(stage, shapes), stage.reads.tape
            try:
                self._set_modes(stage)
                with (
                    without_output(state.watch),
                    state.step(stage.graph, stage.recorder) as stage.rewrites.inputs,
                    self._recording(stage),
                ):
                    result = with_tensors(self._forward(batch))
                    buffers = list(map(self.inventory.current_buffer, self.inventory.buffers))
                    leaves = tree_leaves(dict(result) if isinstance(result, Mapping) else result)
            except CaptureError as error:
                return Run(tape.events, error, ())
            tape.add("the end", [*map(fixed, leaves), *buffers, *state.writes_since(written)], None, None)
        return Run(tape.events, None, env.guards)

    @contextlib.contextmanager
    def _stage(self, env: Env | None, course: Course, has_backward: bool = True) -> Iterator[Stage]:
        # The collector is paused, and the last trace has left cycles.
        gc.collect(0)
        inventory, env, gradients = self.inventory, env or Env(), Gradients()
        graph, origins = Graph(emptiable=env.emptiable), OriginTracker(inventory.modules())
        mode = fake_tensor.FakeTensorMode(shape_env=env, allow_non_fake_inputs=True)
        blanks = Blanks(mode, env)
        recorder = WatchedRecorder(graph, origins, inventory, env, blanks)
        reads = Reads(graph, recorder, self.findings, course)
        collectives = Collectives(graph, recorder, reads.forks.regions, self.ranks, self._may_communicate())
        lookups = Lookups(graph, recorder, self._tables())
        PythonState.current().watch.builtins = dict.fromkeys(self.findings.namespaces, STAND_INS)
        if course.merges:
            env.guards += self.findings.guards
        with _tracing_conditions(mode):
            fakes = self._fake_state(recorder, gradients if has_backward else None, blanks)
            frozen = {id(fakes[id(e.tensor)]) for e in inventory.parameters if not e.tensor.requires_grad}
            rewrites = WatchedRewrites(fakes, frozen, reads, collectives, lookups)
            casts = InputCasts(inventory) if self._casts_inputs() else None
            with Sandbox(inventory.modules(), fakes) as sandbox, PythonState.current().watch.restoring():
                yield Stage(
                    graph,
                    gradients,
                    origins,
                    recorder,
                    rewrites,
                    fakes,
                    sandbox,
                    casts,
                    reads,
                    lookups,
                    collectives,
                    blanks,
                )

    def _last_resort(self) -> str:
        return "; if PyTorch can run this step, fsdpc.fully_shard can too"

    def _tables(self) -> Mapping[str, Table] | None:
        return self.inventory.tables

    def _may_communicate(self) -> bool:
        return True

    def _casts_inputs(self) -> bool:
        return self.variant.precision == "bf16-params"

    @contextlib.contextmanager
    def _recording(self, stage: Stage) -> Iterator[None]:
        with (
            stage.origins.following_modules(),
            _reported_at_source(stage.origins, self._last_resort()),
            stage.casts.applied() if stage.casts else contextlib.nullcontext(),
            stage.recorder,
            stage.rewrites,
            PythonState.current().watch.watching(),
        ):
            yield
        PythonState.current().check_optimizer()

    def _set_modes(self, stage: Stage) -> None:
        if self.variant.evaluation:
            with self._recording(stage):
                for model in self.inventory.models.values():
                    model.eval()

    def _forward(self, batch: Mapping[str, Tensor]) -> object:
        # With its cache, the gradients of a weight's several uses would add up in bfloat16.
        with torch.autocast("cpu", torch.bfloat16, enabled=self.variant.precision == "bf16", cache_enabled=False):
            assert self.form is not None
            return (self.loss_fn or default_loss)(self.inventory.model, self.form.build(batch))

    def _allow_rehearsal(self, state: PythonState, shapes: Sizes) -> None:
        """A rehearsal has fixed sizes: those of the example."""
        sizes: Any = {key: [s if isinstance(s, int) else s.node.hint for s in shape] for key, shape in shapes.items()}
        state.rehearse = functools.partial(self._rehearsing, sizes)

    @contextlib.contextmanager
    def _rehearsing(self, shapes: Sizes) -> Iterator[Play]:
        """Yields a function that traces one more step, from the Python state that the last has left."""
        with self._stage(None, Course(is_rehearsal=True)) as stage:
            parameters = self.inventory.parameters
            frozen = {entry.name for entry in parameters if not stage.fakes[id(entry.tensor)].requires_grad}
            digests = [Digests(stage.graph, keeps_constants, frozen) for keeps_constants in (False, True)]

            def play(mode: contextlib.AbstractContextManager[object]) -> list[str]:
                for each in digests:
                    each.begin_step(self._buffer_values(stage.recorder))
                batch = self._fake_batch(stage, shapes)
                self._set_modes(stage)
                with self._recording(stage), mode:
                    outcome = self._outcome(stage, self._forward(batch))
                return [repr([each.of(x) if isinstance(x, Value) else x for x in outcome]) for each in digests]

            yield play

    def _outcome(self, stage: Stage, result: object) -> list[object]:
        """What the loss function returned, the gradients, and the new contents of the buffers."""
        loss = tree_leaves(result.get("loss") if isinstance(result, Mapping) else result)
        roots = [leaf.sum() for leaf in loss if isinstance(leaf, Tensor) and leaf.requires_grad]
        edges = [] if self.variant.evaluation else [get_gradient_edge(root) for root in roots]
        names = {id(stage.fakes[id(entry.tensor)]): entry.name for entry in self.inventory.parameters}
        found: list[object] = [autograd_digest(edge.node, names) for edge in edges]
        # Backward takes most of the time, and matters only if the user's code is part of it.
        has_hooks = PythonState.current().watch.may_register_hooks() or any(e.hooks for e in self.inventory.parameters)
        if edges and (None in found or has_hooks):
            with contextlib.ExitStack() as hooks:
                for fake in (fake for fake in stage.fakes.values() if id(fake) in names):
                    fake.grad = None
                    if fake.requires_grad:
                        hooks.enter_context(get_gradient_edge(fake).node.register_prehook(found.extend))
                torch.autograd.backward(edges, [torch.ones_like(root) for root in roots])
        found += map(fixed, tree_leaves(dict(result) if isinstance(result, Mapping) else result))
        found = [stage.recorder.value_of(each, Origin()) if isinstance(each, Tensor) else each for each in found]
        flags = self._set_flags(stage)
        found += [e.name for e in self.inventory.parameters if e.name in flags and flags[e.name][0] != e.is_trainable]
        return [*found, *self._buffer_values(stage.recorder).values()]

    def _set_flags(self, stage: Stage) -> dict[str, tuple[bool, str]]:
        fakes = {entry.name: id(stage.fakes[id(entry.tensor)]) for entry in self.inventory.parameters}
        return {
            name: stage.rewrites.set_flags[fake] for name, fake in fakes.items() if fake in stage.rewrites.set_flags
        }

    def _fake_batch(self, stage: Stage, shapes: Sizes) -> dict[str, Tensor]:
        batch = {key: torch.empty(shapes[key], dtype=example.dtype) for key, example in self.batch.items()}
        stage.graph.inputs.update({key: stage.recorder.declare("batch", key, batch[key], None) for key in batch})
        return batch

    def _buffer_values(self, recorder: Recorder) -> dict[str, Value]:
        return {e.name: recorder.value_of(self.inventory.current_buffer(e), Origin()) for e in self.inventory.buffers}

    def _fake_state(self, recorder: Recorder, gradients: Gradients | None, blanks: Blanks) -> dict[int, Tensor]:
        """Fake parameters and buffers, by the id of the real ones."""
        fakes: dict[int, Tensor] = {}
        for entry in self.inventory.parameters:
            is_cast = self.variant.precision == "bf16-params" and entry.tensor.is_floating_point()
            fake = blanks.dense(entry.tensor.shape, torch.bfloat16 if is_cast else entry.tensor.dtype)
            may_unfreeze = entry.name in self.may_unfreeze and fake.is_floating_point()
            needs_gradient = (entry.tensor.requires_grad or may_unfreeze) and not entry.frozen_model
            fake.requires_grad_(needs_gradient)
            # Scripts and libraries mark parameters with attributes of their own.
            vars(fake).update({**vars(entry.tensor), **vars(fake), "_is_param": True})
            if fake.requires_grad and gradients is not None:
                for hook in entry.hooks:
                    fake.register_hook(hook)
                gradients.watch(entry.name, fake, gradient_dtype(entry.tensor.dtype))
            recorder.declare("parameter", entry.name, fake, f"the parameter '{entry.name}'")
            fakes[id(entry.tensor)] = fake
        for entry in self.inventory.buffers:
            fakes[id(entry.tensor)] = blanks.dense(entry.tensor.shape, entry.tensor.dtype)
            recorder.declare("buffer", entry.name, fakes[id(entry.tensor)], None)
        return fakes

    def _record_buffer_updates(self, graph: Graph, recorder: Recorder, before: dict[str, Value]) -> None:
        for entry in self.inventory.buffers:
            now = self.inventory.current_buffer(entry)
            value = recorder.value_of(now, Origin())
            if value is before[entry.name]:
                continue
            if (value.type.dtype, value.type.sizes) != (entry.tensor.dtype, tuple(entry.tensor.shape)):
                raise CaptureError(
                    f"{getattr(recorder.producers[value], 'origin', Origin())}: the step changes the shape or dtype of "
                    f"the buffer '{entry.name}'; if it grows as needed, run the model once on the largest batch first"
                )
            # A copy, because the new contents may be a view of a buffer that is written first.
            graph.buffer_updates[entry.name] = recorder.value_of(
                now.detach().clone(memory_format=torch.contiguous_format), Origin()
            )
