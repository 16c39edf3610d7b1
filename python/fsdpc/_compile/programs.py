"""Keeps the runtime on the programs that suit the model's present flags, the Python state and the batches' shapes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from .._capture.batches import Flat
from .._capture.dims import Shapes
from .._capture.graph import Variant
from .._capture.program import Capture
from .._capture.python_state.holders import differing
from .._capture.python_state.structure import check_structure
from .._native.runtime import ErrorCode, NativeTrainer, message_of
from .._support.garbage import collector_paused
from ..errors import CaptureError, CompileError, StepError
from .batch_forms import BatchForms, Outline, absence, inputs_of, other_form, shapes_with_absent, suits
from .cache import Traces
from .compiler import CachedText, compare_meshes, compile_library
from .options import CompileOptions
from .plan import Plan
from .planning import Planning, machine_flags
from .variations import Variation, Variations

_MAX_FORMS = 16


@dataclasses.dataclass(frozen=True)
class Options:
    """`plan_flags` describe the step to the planner."""

    compiling: CompileOptions
    plan_flags: Sequence[str]
    machine: str | CachedText | None
    planning: Planning
    # What the mesh "auto" has compared.
    alternatives: str = "[]"

    @property
    def precision(self) -> str:
        return self.compiling.precision

    def for_plan(self) -> list[str]:
        return [*self.compiling.flags(), *self.plan_flags, *self.planning.flags()]

    def for_program(self) -> list[str]:
        return (
            self.for_plan() + machine_flags(self.machine) if self.planning.changes_program else self.compiling.flags()
        )

    def with_mesh_for(self, program: str) -> Options:
        """All ranks come to the same choice, since they plan for the same machine and budget."""
        alternatives = compare_meshes(program, self.for_program())
        winner = json.loads(alternatives)[0]
        compiling = self.compiling.with_mesh(winner["mesh"], winner["shards"])
        return dataclasses.replace(self, compiling=compiling, alternatives=alternatives)


class Programs:
    def __init__(self, native: NativeTrainer, forms: BatchForms, capture: Capture, options: Options) -> None:
        self._native, self._forms = native, forms
        self._capture = capture
        # One for each form of batch that has come. Once there has been a second, each step asks all ranks for theirs.
        self._captures = [capture]
        self._forms_vary = bool(capture.empty_tensors())
        # By key, the largest bound of dimension 0 so far.
        self._bounds: dict[str, int] = {}
        self._options = options
        self._variations = Variations()
        # Of each library that trains, compressed.
        self._sources: dict[Path, bytes] = {}
        # By whether it evaluates.
        self._in_use: dict[bool, Path] = {}
        self._inputs: dict[str, tuple[str, float]] = {}
        # If a plan counts the state: the parameters that any program so far trains. They keep their optimizer state.
        self._with_state: frozenset[str] = frozenset()
        # The trace of the optimizers' step that the program that trains was made from.
        self._revision = -1

    @property
    def compiling(self) -> CompileOptions:
        """Its mesh is a definite one from the first program on."""
        return self._options.compiling

    def _key(self, capture: Capture, evaluation: bool) -> tuple[object, ...]:
        flags = *capture.flags(Variant(self._options.precision, evaluation)), capture.identity
        if not self._options.planning.counts_state:
            return flags
        return *flags, self._in_use[False] if evaluation else self._with_state - capture.trained()

    # A full collection goes over all that PyTorch has imported, and the guards of a deep model would cause one.
    @collector_paused()
    def _compile(self, capture: Capture, options: Options, evaluation: bool, varying: frozenset[str]) -> Variation:
        arena = self.plan().data["memory"]["arena_bytes"] if evaluation and options.planning.budget else None
        with_state = frozenset() if evaluation else self._with_state - capture.trained()
        variant = Variant(options.precision, evaluation)
        source, state = capture.program(variant, with_state, varying, self._native.size, Traces())
        # The first program decides, since all share the state.
        if options.compiling.mesh == "auto":
            options = self._options = options.with_mesh_for(source)
        library = compile_library(source, options.for_program() + [f"--arena-bytes={arena}"] * (arena is not None))
        if not evaluation:
            self._sources[library] = zlib.compress(source.encode(), level=1)
        return Variation(library, state.guards(), state.expressions)

    def find(self, evaluation: bool = False) -> Variation:
        """Finds or compiles the program for the model's flags and the Python state. No other rank is involved."""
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
        return found

    def follow_model(self, evaluation: bool = False) -> Variation:
        """The same, and has the runtime use it."""
        found = self.find(evaluation)
        self._inputs = found.inputs()
        if self._in_use.get(evaluation) != found.library:
            self._native.use(found.library)
            self._in_use[evaluation] = found.library
        self._revision = self._revision if evaluation else self._capture.update.revision
        return found

    def follow_batches(self, flats: Sequence[Flat], call: str, refusal: Exception | None) -> bool:
        """Selects the capture for the form of the step's batches, and says whether the ranks have agreed on it.

        It is collective once the forms have varied. Until then, `inputs_for` refuses a batch of another form.
        """
        if not self._forms_vary:
            return False
        if refusal is not None:
            self._native.refuse(call, message_of(refusal))
        self._native.agree(call, {}, StepError)
        outlines = self._forms.outlines(flats, {path for each in self._captures for path in each.form.read})
        every = [outline for of_rank in outlines for outline in of_rank]
        found = next((each for each in (self._capture, *self._captures) if not every or suits(each, every)), None)
        if found is None:
            self._bounds |= {key: max(n, self._bounds.get(key, 0)) for key, n in self._capture.first_bounds().items()}
            example = self._forms.example(flats, outlines)
            # Twice the room keeps new programs rare as the number of images grows.
            grown = {
                key: 2 * shapes[key][0]
                for shapes in shapes_with_absent(every)
                for key in self._capture.outgrown_keys(shapes)
            }
            capture = self._capture.for_example(example, self._bounds | grown)
            found = self._traced(capture, call == "evaluate", absence(outlines))
        self._capture = found
        return True

    def _traced(self, capture: Capture, evaluation: bool, oddity: str) -> Capture:
        """Collective. Adds a capture, if it compiles."""
        with self._native.together("compiling for another form of batch", StepError):
            try:
                variation = self._variations.make(
                    (), functools.partial(self._compile, capture, self._options, evaluation)
                )
            except (CaptureError, CompileError) as error:
                keys = ", ".join(f"'{key}'" for key in capture.first_bounds())
                raise StepError(f"{oddity or f'for a batch with {keys}'}: {error}") from error
        self._variations.add(self._key(capture, evaluation), variation)
        self._captures = [capture, *self._captures][:_MAX_FORMS]
        return capture

    def inputs_for(self, flats: Sequence[Flat], is_agreed: bool) -> list[dict[str, Tensor]]:
        """After `follow_model`, whose trace may have read more of a batch than was known."""
        capture, form = self._capture, self._capture.form
        for outline in (Outline.of(flat, form.read) for flat in flats):
            if not (outline.has_values_of(form) if is_agreed else suits(capture, [outline])):
                raise other_form()
        return [inputs_of(capture, flat) for flat in flats]

    def expect_other_forms(self) -> None:
        """After a refusal."""
        self._forms_vary = True

    def running(self) -> contextlib.AbstractContextManager[None]:
        assert self._capture.host is not None
        return self._capture.host.running()

    def refit(self) -> bool:
        """Collective, after a failure. Returns whether functions on the host have returned sizes that now have room."""
        host = self._capture.host
        if host is None or not host.functions:
            return False
        misfits = [each for of_rank in self._native.exchange_json(host.misfits) for each in of_rank]
        host.misfits = []
        if misfits:
            host.correct(misfits)
            self._variations.forget_programs()
        return bool(misfits)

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
        if self._options.planning.counts_state:
            self._with_state |= self._capture.trained()

    def plan(self) -> Plan:
        library = self._in_use.get(False) or self.find().library
        source = CachedText("model.mlir", zlib.decompress(self._sources[library]).decode())
        flags = [*self._options.for_plan(), f"--alternatives={self._options.alternatives}"]
        return Plan(source, flags, self._options.machine)

    def is_planned_for(self, micro_batches: int) -> bool:
        return not self._options.planning.counts_state or micro_batches <= self._options.planning.micro_batches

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
        self._captures = [capture if each is self._capture else each for each in self._captures]
        self._capture = capture
        self._variations.forget_programs()
        self._variations.add(self._key(capture, evaluation), variation)
        return True
