"""The one entry to capture: a model, an optimizer and a loss in, MLIR text out."""

from __future__ import annotations

import copy
import dataclasses
import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import torch

from .._model.inventory import Inventory
from .._model.linear_layers import linear_weights
from .._support.garbage import collector_paused
from ..errors import CaptureError
from .batches import Flat, key_of
from .data.findings import Findings, NeedsFullTrace, Retrace
from .data.host import HostFunctions
from .data.host_trials import Unsuitable
from .dims import MaxShapes, Shapes, Symbols
from .foreign import refuse_python_operators
from .forms import Form
from .graph import Graph, Variant
from .loss import LossFn
from .optimizer import Optimizers, OptimizerView
from .python_state.flags import SetFlags
from .python_state.leftovers import Leftovers
from .python_state.tracing import PythonState
from .replay.blocks import repeated_blocks
from .replay.functions import pytorchs_parts
from .replay.log import Mismatch
from .replay.passes import Pass, Start
from .replay.stored import Store, StoredTrace, key_of_trace
from .settings import Guard
from .step import Step
from .summary import Summary
from .token_roles import token_roles
from .trace import Tracer
from .update.settings import Settings
from .update.tracer import UpdateTracer
from .writer import Functions, ProgramWriter, Training


@dataclasses.dataclass(frozen=True)
class Example:
    """A batch that has all the keys of a step. `values` is such a batch too, and the same on all ranks."""

    form: Form
    batch: Mapping[str, torch.Tensor]
    values: Mapping[str, torch.Tensor]
    # The shapes of further batches.
    seen: Sequence[Shapes] = ()

    @staticmethod
    def fixed(batch: object) -> Example:
        flat = Flat.of(batch, "the example batch")
        return Example(Form.fixed(flat), flat.keyed(), {})


class Capture:
    """Captures a model as it now is, as often as its flags change, for batches of one form."""

    def __init__(
        self,
        inventory: Inventory,
        optimizer: Optimizers,
        example: Example,
        loss_fn: LossFn | None,
        max_shapes: MaxShapes | None,
        is_export: bool = False,
    ) -> None:
        self.inventory = inventory
        self.optimizer = OptimizerView(optimizer, inventory)
        self.form, self._values, self._max_shapes = example.form, example.values, max_shapes or {}
        self._tracer = Tracer(example.batch, self._max_shapes, example.seen, {})
        # It stands for the form and the bounds in the keys of programs.
        self.identity = object()
        with torch._C.DisableTorchFunction():
            self.host = None if is_export else HostFunctions(sum(e.tensor.numel() for e in inventory.parameters))
        self._loss_fn, self._leftovers, self._set_flags = loss_fn, Leftovers(), SetFlags()
        self._starts_frozen = self._frozen(self.optimizer.group_of())
        # An export may get its frozen parameters from the compiler.
        self._linear = frozenset(n for n in linear_weights(inventory) if is_export or n in self._starts_frozen)
        self._exact: frozenset[str] | None = None
        # By the key of a question, how often it has been asked.
        self._asked: Counter[str] = Counter()
        self.update = UpdateTracer(self.optimizer, inventory, is_export)
        self._aligned = self.update.current().aligned

    def flags(self, variant: Variant) -> tuple[object, ...]:
        """Everything that can change between steps and needs another program."""
        modes = () if variant.evaluation else tuple(module.training for _, module in self.inventory.modules())
        gradients = tuple(entry.tensor.requires_grad for entry in self.inventory.parameters)
        if not variant.evaluation:
            self.update.current()
        update = None if variant.evaluation else self.update.revision
        return variant, modes, gradients, tuple(self.optimizer.group_of().items()), update

    def is_split_by(self, shapes: Shapes) -> bool:
        """Whether a batch shows that dimensions which have so far varied together do not."""
        return self._tracer.shapes.is_split_by(shapes)

    def having_seen(self, more: Sequence[Shapes]) -> Capture:
        other = copy.copy(self)
        other._tracer = self._tracer.having_seen(more)
        return other

    def for_example(self, example: Example, floors: Mapping[str, int]) -> Capture:
        """The same for batches of another form. `floors` has the least bound for dimension 0 of some keys."""
        other = copy.copy(self)
        other.form, other._values, other.identity = example.form, example.values, object()
        example.form.read |= self.form.read & example.form.values.keys()
        bounds = {key: bounds for key, bounds in self._max_shapes.items() if key in example.batch}
        other._tracer = Tracer(example.batch, bounds, example.seen, floors)
        return other

    def first_bounds(self) -> dict[str, int]:
        return {key: shape[0] for key, shape in self._tracer.shapes.highest().items() if shape}

    def filled_keys(self) -> set[str]:
        """The tensors that are not empty in all micro-batches."""
        numbers = set(map(key_of, self.form.number_paths()))
        return {key for key, shape in self._tracer.shapes.highest().items() if 0 not in shape} - numbers

    def outgrown_keys(self, shapes: Shapes) -> list[str]:
        return [key for key in self._tracer.shapes.outgrown_keys(shapes) if key not in self._max_shapes]

    def has_room_for(self, shapes: Shapes) -> bool:
        """False if another program may take the batch. Whether this one does, the runtime says."""
        return self._tracer.shapes.takes_empty(shapes) and not self.outgrown_keys(shapes)

    def empty_tensors(self) -> dict[str, torch.Tensor]:
        """What stands for each key that a micro-batch may lack."""
        batch, shapes = self._tracer.batch, self._tracer.shapes
        keys = shapes.emptiable_keys() | {key for key, tensor in batch.items() if tensor.shape[:1] == (0,)}
        return {key: torch.empty(0, *shapes.highest()[key][1:], dtype=batch[key].dtype, device="cpu") for key in keys}

    def trained(self) -> frozenset[str]:
        group_of = self.optimizer.group_of()
        return frozenset(group_of) - self._frozen(group_of)

    def program(
        self,
        variant: Variant,
        with_state: frozenset[str],
        varying: Collection[str],
        ranks: int = 1,
        store: Store | None = None,
    ) -> tuple[str, PythonState]:
        """For a Trainer, which supplies settings and buffers itself. Without them, the cache serves any.

        `with_state` names the frozen parameters that have optimizer state all the same, and `varying` the
        Python numbers that are to be inputs. `store` keeps traces for later processes.
        """
        has_hooks = any(entry.hooks for entry in self.inventory.parameters)
        if store is None or varying or has_hooks or (parts := pytorchs_parts()) is None:
            functions = Functions(self.inventory)
            _, summary, state = self._add(functions, variant, (), varying, ranks)
        else:
            functions, summary, state = self._through(store, variant, ranks, parts)
        if functions.indivisible and ranks > 1:
            raise CaptureError(f"the batch cannot be divided among {ranks} ranks: {functions.indivisible}")
        training = self._training(self.update.current().settings(is_blank=True), Guard())
        update = () if variant.evaluation else self.update.lines(self.trained().intersection(summary.gradients))
        training = dataclasses.replace(training, update=update, with_state=with_state)
        return ProgramWriter(self.inventory, functions, {}).text(training, summary.ranges, {}), state

    def parameter_lines(self) -> list[str]:
        """The declarations with which another program lays out the parameters as these programs do."""
        writer = ProgramWriter(self.inventory, Functions(self.inventory), {})
        return writer.parameter_lines(self._training((), Guard()))

    def export(
        self, variants: Sequence[Variant], guard: Guard, labels: str | None, buffer_values: Mapping[str, torch.Tensor]
    ) -> str:
        """For executables. The optimizer's frozen parameters get gradients too, since a schedule may unfreeze them.

        Any variant but the first is left out, with a warning, if it cannot be captured.
        """
        functions = Functions(self.inventory)
        # A frozen parameter that shares memory is left out of its group, so that no schedule can unfreeze it.
        tied = self.inventory.sharing_memory()
        group_of = {name: group for name, group in self.optimizer.group_of().items() if name not in tied}
        graph, summary, _ = self._add(functions, variants[0], group_of)
        roles = token_roles(self._tracer.batch, summary.ranges, labels, graph, buffer_values)
        for variant in variants[1:]:
            try:
                self._add(functions, variant, () if variant.evaluation else group_of)
            except CaptureError as error:
                purpose = f"{'evaluation' if variant.evaluation else 'training'} in {variant.precision}"
                warnings.warn(f"the export has no graph for {purpose}: {error}", stacklevel=3)
        update, left_out = self.update.lines_for_export(self.trained().intersection(graph.gradients), tied)
        training = self._training(self.update.current().settings(), guard)
        group_of = {name: group for name, group in group_of.items() if name not in left_out}
        frozen = training.frozen | left_out
        training = dataclasses.replace(training, group_of=group_of, frozen=frozen, update=update)
        return ProgramWriter(self.inventory, functions, buffer_values).text(training, summary.ranges, roles)

    def _through(
        self, store: Store, variant: Variant, ranks: int, parts: object
    ) -> tuple[Functions, Summary, PythonState]:
        """Takes the stored trace if the model's code still makes its calls, and else stores a new one."""
        loss = getattr(self._loss_fn, "__qualname__", type(self._loss_fn).__name__)
        asked = key_of_trace(self.inventory, (variant, ranks, parts, loss, self._tracer.question()))
        # A question comes again after the Python state has changed, and then has another answer.
        self._asked[asked] += 1
        key = f"{self._asked[asked]}-{asked}"
        stored = StoredTrace.read(store, key)
        if stored is not None and (state := self._replay(stored.passes, variant, ranks)):
            self._tracer.settle(stored.settled)
            self._accept(variant, stored.summary)
            return stored.functions, stored.summary, state
        functions, passes = Functions(self.inventory), dict[Start, Pass | None]()
        _, summary, state = self._add(functions, variant, (), (), ranks, passes)
        if all(passes.values()):
            StoredTrace(list(filter(None, passes.values())), functions, summary, self._tracer.settled()).write(
                store, key
            )
        return functions, summary, state

    def _replay(self, passes: Sequence[Pass], variant: Variant, ranks: int) -> PythonState | None:
        step = self._step(variant, (), Findings(self.host), ranks)
        while step.findings.is_plain():
            state = self._new_state(())
            try:
                with state.tracing():
                    for each in passes:
                        step.replay(each)
                return state
            except Retrace:
                continue
            except (Mismatch, CaptureError):
                break
        return None

    # A full collection goes over all that PyTorch has imported, and a trace would cause several.
    @collector_paused()
    def _add(
        self,
        functions: Functions,
        variant: Variant,
        may_unfreeze: Collection[str],
        varying: Collection[str] = (),
        ranks: int | None = None,
        passes: dict[Start, Pass | None] | None = None,
    ) -> tuple[Graph, Summary, PythonState]:
        """`passes` gets the logs of the trace's forward passes."""
        step = self._step(variant, may_unfreeze, Findings(self.host), ranks)
        step = dataclasses.replace(step, blocks=repeated_blocks(self.inventory), passes=passes)
        graph, symbols, state = self._trace(step, varying)
        if self.host is None:
            refuse_python_operators(graph)
        summary = Summary.of(graph, variant)
        self._accept(variant, summary)
        functions.add(variant, graph, symbols)
        return graph, summary, state

    def _refuse_integers(self) -> None:
        frozen = self._frozen(self.optimizer.group_of())
        for entry in self.inventory.parameters:
            if entry.name not in frozen and not entry.tensor.is_floating_point():
                raise CaptureError(f"'{entry.name}' is {entry.tensor.dtype}; only real numbers can be trained")

    def _accept(self, variant: Variant, summary: Summary) -> None:
        """Refuses a step that does not go together with the optimizer or with the earlier steps."""
        for update in self.update.current().traces:
            update.refuse_reading(self._leftovers)
        if not variant.evaluation:
            self._set_flags.check(self.inventory, summary, self.optimizer.group_of())
        self.inventory.note_changes(self.trained(), summary.written_buffers)
        self._exact = summary.exact if self._exact is None else self._exact

    def _step(self, variant: Variant, may_unfreeze: Collection[str], findings: Findings, ranks: int | None) -> Step:
        self._refuse_integers()
        return Step(
            self.inventory, self._tracer.batch, self._loss_fn, variant, may_unfreeze, self.form, findings, ranks
        )

    def _new_state(self, varying: Collection[str]) -> PythonState:
        return PythonState(self.inventory, self._loss_fn, self._leftovers, varying, self.optimizer.groups())

    def _trace(self, step: Step, varying: Collection[str]) -> tuple[Graph, Symbols, PythonState]:
        """After an error, it tries again with a function on the host, or with all of the batch's values as they are."""
        read = set(self.form.read)
        if self.host is not None:
            self.host.example = self._values
        while True:
            state = self._new_state(varying)
            try:
                with state.tracing():
                    graph, symbols = self._tracer.trace(step)
                return graph, symbols, state
            except Retrace:
                read = set(self.form.read)
            except NeedsFullTrace as need:
                step.findings.trace_in_full(need.block)
            except Unsuitable:
                assert self.host is not None
                step = dataclasses.replace(step, findings=Findings(self.host))
            except CaptureError as error:
                if self.host is not None and self.host.adopt(error):
                    step = dataclasses.replace(step, findings=Findings(self.host))
                elif self.form.values.keys() - self.form.read:
                    self.form.read |= self.form.values.keys()
                else:
                    self.form.read &= read
                    raise

    def _training(self, groups: Sequence[Settings], guard: Guard) -> Training:
        group_of = self.optimizer.group_of()
        frozen, exact = self._frozen(group_of), self._exact or frozenset()
        return Training(groups, guard, group_of, frozen, self._starts_frozen, exact, self._aligned, linear=self._linear)

    def _frozen(self, group_of: Mapping[str, int]) -> frozenset[str]:
        parameters = self.inventory.parameters
        return frozenset(e.name for e in parameters if not e.tensor.requires_grad or e.name not in group_of)
