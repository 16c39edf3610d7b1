"""Runs a model's loss and gradients once, on fake tensors of given shapes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils._pytree import tree_leaves

from ..errors import CaptureError
from .data.env import Env
from .data.findings import Course, NeedsFullTrace
from .data.plans import Run
from .graph import Graph, Origin, Value
from .loss import Loss
from .probe import NeedsComparison, Probe
from .python_state.digests import Digests, autograd_digest
from .python_state.inputs import with_tensors
from .python_state.late_branches import without_output
from .python_state.numbers import fixed
from .python_state.rehearsal import Play
from .python_state.tracing import PythonState
from .recorder import Recorder, storage_key
from .replay.blocks import Blocks
from .replay.copies import Tools
from .replay.follower import Follower
from .replay.log import LogReader, LogWriter, Mismatch
from .replay.passes import Effects, Pass, Start, whole_numbering
from .replay.recomputation import recomputes_otherwise
from .stage import Sizes, Stage, Staged


@dataclass(frozen=True)
class Step(Staged):
    # By their paths, the kinds of the blocks that may be copied.
    blocks: Mapping[str, object] = field(default_factory=dict)
    # If the passes are to be logged: by their starts, their logs, or None for one that has none.
    passes: dict[Start, Pass | None] | None = None

    def run(self, shapes: Sizes, env: Env | None, probe: Probe | None) -> Graph:
        """Without a `probe`, which tells how the graph changes with the number of samples, it stops after forward."""
        with self._stage(env, Course(merges=probe is not None)) as stage, self._copying(stage) as blocks:
            self._run(stage, shapes, probe, blocks)
        if probe is not None:
            self._allow_rehearsal(PythonState.current(), shapes)
        return stage.graph

    def _run(self, stage: Stage, shapes: Sizes, probe: Probe | None, blocks: Blocks | None) -> None:
        inventory = self.inventory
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
        has_copied = blocks is not None and blocks.has_copied
        if (has_copied or self.passes) and recomputes_otherwise(graph):
            if has_copied:
                raise NeedsFullTrace
            self._note_pass(Start.of(shapes, recorder.sizes.env), None)
        stage.reads.finish([*graph.buffer_updates.values(), *graph.gradients.values(), *loss.values()])
        graph.set_flags = self._set_flags(stage)
        # Autograd gives no gradient to a parameter that is frozen by the time of backward.
        for name in (name for name, (flag, _) in graph.set_flags.items() if not flag):
            graph.gradients.pop(name, None)
        stage.sandbox.check_parameters()
        for entry in inventory.parameters:
            if storage_key(stage.fakes[id(entry.tensor)]) != storages[entry.name]:
                raise CaptureError(f"the step assigns '{entry.name}.data'; only the optimizer may change it")

    @contextlib.contextmanager
    def _copying(self, stage: Stage) -> Iterator[Blocks | None]:
        def is_plain() -> bool:
            return not stage.reads.forks.regions.all and not stage.collectives.has_gathered()

        if not self.blocks or not self.findings.copies_blocks or not self.findings.is_plain():
            yield None
            return
        tools = Tools(stage.recorder, stage.gradients, stage.blanks)
        blocks = Blocks(self.blocks, stage.graph, tools, stage.rewrites.outline, self.findings, is_plain)
        try:
            yield blocks
        except CaptureError as error:
            # A trace of every block either has no such error, or says where it is.
            if blocks.has_copied and not isinstance(error, NeedsComparison):
                raise NeedsFullTrace from None
            raise

    @staticmethod
    def _follow(stage: Stage, blocks: Blocks | None, log: LogWriter | LogReader | None) -> Follower:
        follower = Follower(stage.graph, stage.recorder, stage.origins, blocks, log)
        if blocks is not None or log is not None:
            stage.rewrites.follow = follower.call
        return follower

    def _note_pass(self, start: Start, log: Pass | None) -> None:
        if self.passes is not None:
            self.passes[start] = log

    @contextlib.contextmanager
    def _logged_forward(self, stage: Stage, shapes: Sizes, blocks: Blocks | None) -> Iterator[object]:
        recorder, start, log = stage.recorder, Start.of(shapes, stage.recorder.sizes.env), None
        if self.passes is not None and self.findings.is_plain():
            log = LogWriter(whole_numbering(recorder, PythonState.current().watch.note_used), recorder, lambda _: None)

        def note(has_failed: bool) -> None:
            if log is not None and log.lines is not None:
                self._note_pass(start, Pass(start, log.lines, Effects.of(recorder, has_failed)))

        self._note_pass(start, None)
        with self._followed_forward(stage, shapes, blocks, log, note) as result:
            yield result

    @contextlib.contextmanager
    def _followed_forward(
        self,
        stage: Stage,
        shapes: Sizes,
        blocks: Blocks | None,
        log: LogWriter | LogReader | None,
        on_end: Callable[[bool], None],
    ) -> Iterator[object]:
        """Yields what the loss function has returned, while the recording goes on. `on_end` hears if it has failed."""
        batch = self._fake_batch(stage, shapes)
        follower = self._follow(stage, blocks, log)
        self._set_modes(stage)
        with PythonState.current().step(stage.graph, stage.recorder) as stage.rewrites.inputs, self._recording(stage):
            try:
                result = with_tensors(self._forward(batch))
            except Exception:
                follower.catch_up()
                on_end(True)
                raise
            follower.finish(dict(result) if isinstance(result, Mapping) else result, self._assigned_buffers(stage))
            on_end(False)
            yield result

    def _assigned_buffers(self, stage: Stage) -> dict[str, Tensor]:
        buffers = ((entry, self.inventory.current_buffer(entry)) for entry in self.inventory.buffers)
        return {entry.name: now for entry, now in buffers if now is not stage.fakes[id(entry.tensor)]}

    def replay(self, logged: Pass) -> None:
        """Runs the model's code against the log of a pass. It raises `Mismatch` unless that does as it did."""
        state = PythonState.current()
        with self._stage(logged.start.new_env(), Course()) as stage:
            shapes = {key: list(map(stage.recorder.sizes.env.symint, shape)) for key, shape in logged.start.shapes}
            numbering = whole_numbering(stage.recorder, state.watch.note_used)
            log = LogReader([logged.lines], numbering, stage.recorder, stage.blanks)

            def compare(has_failed: bool) -> None:
                log.finished()
                if Effects.of(stage.recorder, has_failed) != logged.effects:
                    raise Mismatch

            try:
                with self._followed_forward(stage, shapes, None, log, compare):
                    stage.sandbox.check_parameters()
            except CaptureError:
                if not logged.effects.has_failed:
                    raise
        if state.rehearse is None and not logged.effects.has_failed:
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
