"""Sets a model up for one run on fake tensors, with all that records it."""

from __future__ import annotations

import contextlib
import gc
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, uninteresting_files

from .._model.inventory import Inventory
from .._model.tables import Table
from ..errors import CaptureError
from .backward import Gradients, gradient_dtype
from .blanks import Blanks
from .collectives import Collectives
from .data.env import Env
from .data.findings import Course, Findings
from .data.numbers import STAND_INS
from .data.plans import COND_REMEDY
from .data.reads import Reads
from .forms import Form
from .graph import Graph, Origin, Value, Variant
from .input_casts import InputCasts
from .lookups import Lookups
from .loss import LossFn, default_loss
from .origins import OriginTracker
from .python_state.modes import WatchedRecorder, WatchedRewrites
from .python_state.tracing import PythonState
from .recorder import TRACE_SEED, Recorder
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
class Staged:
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

    @contextlib.contextmanager
    def _stage(self, env: Env | None, course: Course) -> Iterator[Stage]:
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
            fakes = self._fake_state(recorder, gradients, blanks)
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

    def _fake_batch(self, stage: Stage, shapes: Sizes) -> dict[str, Tensor]:
        batch = {key: torch.empty(shapes[key], dtype=example.dtype) for key, example in self.batch.items()}
        stage.graph.inputs.update({key: stage.recorder.declare("batch", key, batch[key], None) for key in batch})
        return batch

    def _buffer_values(self, recorder: Recorder) -> dict[str, Value]:
        return {e.name: recorder.value_of(self.inventory.current_buffer(e), Origin()) for e in self.inventory.buffers}

    def _fake_state(self, recorder: Recorder, gradients: Gradients, blanks: Blanks) -> dict[int, Tensor]:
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
            if fake.requires_grad:
                for hook in entry.hooks:
                    fake.register_hook(hook)
                gradients.watch(entry.name, fake, gradient_dtype(entry.tensor.dtype))
            recorder.declare("parameter", entry.name, fake, f"the parameter '{entry.name}'")
            fakes[id(entry.tensor)] = fake
        for entry in self.inventory.buffers:
            fakes[id(entry.tensor)] = blanks.dense(entry.tensor.shape, entry.tensor.dtype)
            recorder.declare("buffer", entry.name, fakes[id(entry.tensor)], None)
        return fakes
