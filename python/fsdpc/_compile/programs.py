"""Keeps the runtime on the programs that suit the model's present flags, the Python state and the batches' shapes."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from .._capture.dims import Shapes
from .._capture.graph import Variant
from .._capture.program import Capture
from .._capture.python_state.holders import differing
from .._capture.python_state.structure import check_structure
from .._native.runtime import ErrorCode, NativeTrainer
from ..errors import CaptureError, CompileError, StepError
from .compiler import CachedText, compile_library
from .plan import Plan
from .planning import Planning, machine_flags
from .variations import Variation, Variations


@dataclasses.dataclass(frozen=True)
class Options:
    """`plan_flags` describe the step to the planner."""

    flags: Sequence[str]
    plan_flags: Sequence[str]
    machine: str | CachedText | None
    planning: Planning
    precision: str

    def for_plan(self) -> list[str]:
        return [*self.flags, *self.plan_flags, *self.planning.flags()]

    def for_program(self) -> list[str]:
        return self.for_plan() + machine_flags(self.machine) if self.planning.changes_program else list(self.flags)


class Programs:
    def __init__(self, native: NativeTrainer, capture: Capture, options: Options) -> None:
        self._native = native
        self._capture = capture
        self._options = options
        self._variations = Variations()
        # Of each library that trains, compressed.
        self._sources: dict[Path, bytes] = {}
        # By whether it evaluates.
        self._in_use: dict[bool, Path] = {}
        self._inputs: dict[str, tuple[str, float]] = {}
        # Under a budget: the parameters that any program so far trains. They keep their optimizer state.
        self._with_state: frozenset[str] = frozenset()
        # The trace of the optimizers' step that the program that trains was made from.
        self._revision = -1

    def _key(self, capture: Capture, evaluation: bool) -> tuple[object, ...]:
        flags = capture.flags(Variant(self._options.precision, evaluation))
        if self._options.planning.budget is None:
            return flags
        return *flags, self._in_use[False] if evaluation else self._with_state - capture.trained()

    def _compile(self, capture: Capture, options: Options, evaluation: bool, varying: frozenset[str]) -> Variation:
        flags = options.for_program()
        if evaluation and options.planning.budget is not None:
            flags.append(f"--arena-bytes={self.plan().data['memory']['arena_bytes']}")
        with_state = frozenset() if evaluation else self._with_state - capture.trained()
        source, state = capture.program(Variant(options.precision, evaluation), with_state, varying, self._native.size)
        library = compile_library(source, flags)
        if not evaluation:
            self._sources[library] = zlib.compress(source.encode(), level=1)
        return Variation(library, state.guards(), state.expressions)

    def follow_model(self, evaluation: bool = False) -> Variation:
        """Selects or compiles the program for the model's flags and the Python state. No other rank is involved."""
        inventory, in_use = self._capture.inventory, self._in_use.get(evaluation)
        try:
            inventory.refresh_buffers()
            key = self._key(self._capture, evaluation)
        except Exception:
            check_structure(inventory)
            raise
        # The cache may have been cleared since a program was last in use.
        found = self._variations.find(key, lambda each: each.library == in_use or each.library.exists())
        if not isinstance(found, Variation):
            check_structure(inventory)
            compile = functools.partial(self._compile, self._capture, self._options, evaluation)
            found = self._variations.make(found, compile)
            self._variations.add(key, found)
        self._inputs = found.inputs()
        if in_use != found.library:
            self._native.use(found.library)
            self._in_use[evaluation] = found.library
        self._revision = self._revision if evaluation else self._capture.update.revision
        return found

    def follow_update(self) -> None:
        """The same, but only if the optimizers may need other state than the program in use declares."""
        self._capture.update.current()
        if self._revision != self._capture.update.revision:
            self.follow_model()

    @torch.inference_mode(False)
    def watch_model(self) -> Callable[[], list[str]]:
        """The result names what has changed since this call, among all that the model and the loss function read."""
        found, inventory = self.follow_model(), self._capture.inventory

        def facts() -> dict[str, object]:
            return {
                **{f"the mode of '{name}'": module.training for name, module in inventory.modules()},
                **{f"requires_grad of '{each.name}'": each.tensor.requires_grad for each in inventory.parameters},
                **dict(found.inputs().values()),
            }

        before = facts()
        return lambda: [change.label for change in found.guards.changes()] or differing(before, facts())

    def agreed_inputs(self, call: str) -> dict[str, Tensor]:
        """The hidden keys for the batches of the program that was last selected.

        If there are any, it is collective. A rank without any is in `call` meanwhile, and all get a StepError.
        """
        if self._inputs and self._native.size > 1:
            keys = hashlib.sha256(repr(sorted(self._inputs)).encode()).hexdigest()[:8]
            values = {f"the Python number {name}": value for name, value in self._inputs.values()}
            codes = dict.fromkeys(values, ErrorCode.OTHER_NUMBER)
            self._native.agree(call, {"which Python numbers vary": f"digest {keys}", **values}, StepError, codes)
        return {key: torch.tensor(value, dtype=torch.float64, device="cpu") for key, (_, value) in self._inputs.items()}

    def reconcile(self, error: StepError) -> bool:
        """Collective, after a refusal. Returns whether the ranks may now agree on a program.

        Ranks that have come to the same state by different ways may have made different numbers inputs.
        """
        if error.code != ErrorCode.DISAGREEMENT:
            return False
        has_inputs = self._native.exchange_json(bool(self._inputs))
        if any(has_inputs):
            self._variations.forget_inputs()
        return any(has_inputs)

    def note_step(self) -> None:
        if self._options.planning.budget is not None:
            self._with_state |= self._capture.trained()

    def plan(self) -> Plan:
        source = CachedText("model.mlir", zlib.decompress(self._sources[self._in_use[False]]).decode())
        return Plan(source, self._options.for_plan(), self._options.machine)

    def is_planned_for(self, micro_batches: int) -> bool:
        return self._options.planning.budget is None or micro_batches <= self._options.planning.micro_batches

    def plan_for(self, micro_batches: int) -> None:
        """Collective, after a refusal. Plans for the most micro-batches that any rank has."""
        most = max(self._native.exchange_json(micro_batches))
        options = dataclasses.replace(
            self._options, planning=dataclasses.replace(self._options.planning, micro_batches=most)
        )
        with self._native.together("planning for more micro-batches", StepError):
            try:
                variation = self._variations.make((), functools.partial(self._compile, self._capture, options, False))
            except (CaptureError, CompileError) as error:
                raise StepError(f"with {most} micro-batches in a step: {error}") from error
        self._options = options
        self._variations.forget_programs()
        self._variations.add(self._key(self._capture, False), variation)

    def widen(self, batches: Sequence[Shapes], evaluation: bool) -> bool:
        """Collective, after a refusal. Returns whether there is now a program that may take the batches.

        The examples may have had equal sizes by chance, as a source and its translation can.
        """
        own = [shapes for shapes in batches if self._capture.is_split_by(shapes)]
        new = [shapes for of_rank in self._native.exchange_json(own) for shapes in of_rank]
        if not new:
            return False
        capture = self._capture.having_seen(new)
        try:
            with self._native.together("compiling for new shapes", CaptureError):
                variation = self._variations.make(
                    (), functools.partial(self._compile, capture, self._options, evaluation)
                )
        except (CaptureError, CompileError):
            return False
        self._capture = capture
        self._variations.forget_programs()
        self._variations.add(self._key(capture, evaluation), variation)
        return True
