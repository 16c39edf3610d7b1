"""Runs a model's loss and gradients once, on fake tensors of given shapes."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv, uninteresting_files

from ..errors import CaptureError
from .backward import Gradients
from .graph import Graph, Origin, Value, Variant
from .inventory import Inventory
from .loss import Loss, LossFn, default_loss
from .origins import OriginTracker
from .probe import Probe
from .recorder import Recorder, storage_key
from .rewrites import Rewrites
from .sandbox import Sandbox, refuse_state

# So that a branch on a size is reported at the model's line, and not at ours.
uninteresting_files().update(str(file) for file in Path(__file__).parent.rglob("*.py"))


def _explain(error: Exception) -> str:
    if isinstance(error, fake_tensor.DataDependentOutputException | GuardOnDataDependentSymNode):
        return (
            "the code reads a tensor's value (in an `if`, `.item()` or the like), so it may differ "
            "from batch to batch; a data-dependent branch cannot be compiled, but torch.where can"
        )
    if isinstance(error, fake_tensor.DynamicOutputShapeException):
        return (
            f"the shape of the result of {error.func} depends on the data, so memory cannot be "
            "planned for it; multiply by a mask instead"
        )
    if isinstance(error, fake_tensor.UnsupportedOperatorException):
        return f"the operator {error.func} cannot be captured: PyTorch cannot infer its shapes"
    return f"cannot be captured: {type(error).__name__}: {error}"


@contextlib.contextmanager
def _reported_at_source(origins: OriginTracker) -> Iterator[None]:
    try:
        yield
    except CaptureError:
        raise
    except Exception as error:
        raise CaptureError(f"{origins.of_exception(error)}: {_explain(error)}") from error


@contextlib.contextmanager
def _tracing_conditions(env: ShapeEnv | None) -> Iterator[None]:
    def trust_the_hint(_mask: object, is_causal: bool | None = None, _size: object = None) -> bool:
        return is_causal is True

    with (
        torch.random.fork_rng(devices=[]),
        torch.enable_grad(),
        torch.autocast("cuda", enabled=False),
        contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"),
        # It logs a traceback for each error that it then raises.
        mock.patch.object(logging.getLogger(fake_tensor.__name__), "disabled", True),
        # PyTorch's Transformer reads the mask's values, only to take a faster path.
        mock.patch("torch.nn.modules.transformer._detect_is_causal_mask", trust_the_hint),
    ):
        torch.default_generator.manual_seed(0)
        with enable_python_dispatcher(), fake_tensor.FakeTensorMode(shape_env=env, allow_non_fake_inputs=True):
            yield


@dataclass(frozen=True)
class Step:
    """`batch` gives the keys and dtypes. The parameters in `may_unfreeze` get a gradient even if they require none."""

    inventory: Inventory
    batch: Mapping[str, Tensor]
    loss_fn: LossFn | None
    variant: Variant
    may_unfreeze: Collection[str]

    def run(
        self, shapes: Mapping[str, Sequence[int | torch.SymInt]], env: ShapeEnv | None, probe: Probe | None
    ) -> Graph:
        """Without a `probe`, which tells how the graph changes with the number of samples, it stops after forward."""
        inventory, graph, gradients = self.inventory, Graph(), Gradients()
        origins = OriginTracker(inventory.modules())
        recorder = Recorder(graph, origins, inventory)
        with _tracing_conditions(env):
            fakes = self._fake_state(recorder, gradients)
            storages = {entry.name: storage_key(fakes[id(entry.tensor)]) for entry in inventory.parameters}
            before = {e.name: recorder.value_of(fakes[id(e.tensor)], Origin()) for e in inventory.buffers}
            batch = {}
            for key, example in self.batch.items():
                batch[key] = torch.empty(shapes[key], dtype=example.dtype)
                graph.inputs[key] = recorder.declare("batch", key, batch[key], None)
            rewrites = Rewrites(
                fakes, {id(fakes[id(e.tensor)]) for e in inventory.parameters if not e.tensor.requires_grad}
            )

            def forward() -> object:
                # With its cache, the gradients of a weight's several uses would add up in bfloat16.
                with torch.autocast("cpu", torch.bfloat16, enabled=self.variant.bf16, cache_enabled=False):
                    if self.loss_fn is not None:
                        return self.loss_fn(inventory.model, dict(batch))
                    return default_loss(inventory.model, batch)

            with Sandbox(inventory.modules(), fakes) as sandbox, origins.following_modules():
                with _reported_at_source(origins), recorder, rewrites:
                    for model in inventory.models.values() if self.variant.evaluation else ():
                        model.eval()
                    loss = Loss(forward(), graph, recorder)
                    graph.outline = list(rewrites.outline.calls)
                    if probe is None:
                        return graph
                    has_hooks = rewrites.saw_gradient_hook or any(entry.hooks for entry in inventory.parameters)
                    loss.finish(probe, None if self.variant.evaluation else gradients, has_hooks)
                    self._record_buffer_updates(graph, recorder, before)
                    _check_leftovers(sandbox, graph, recorder, forward)
                sandbox.check_replacements(recorder.has_read)
            for entry in inventory.parameters:
                if storage_key(fakes[id(entry.tensor)]) != storages[entry.name]:
                    raise CaptureError(f"the step assigns '{entry.name}.data'; only the optimizer may change it")
        return graph

    def _fake_state(self, recorder: Recorder, gradients: Gradients) -> dict[int, Tensor]:
        """Fake parameters and buffers, by the id of the real ones."""
        fakes: dict[int, Tensor] = {}
        for entry in self.inventory.parameters:
            fake = torch.empty(entry.tensor.shape, dtype=entry.tensor.dtype)
            may_unfreeze = entry.name in self.may_unfreeze and fake.is_floating_point()
            needs_gradient = (entry.tensor.requires_grad or may_unfreeze) and not entry.frozen_model
            fake = torch.nn.Parameter(fake, requires_grad=needs_gradient)
            if fake.requires_grad:
                for hook in entry.hooks:
                    fake.register_hook(hook)
                gradients.watch(entry.name, fake)
            recorder.declare("parameter", entry.name, fake, f"the parameter '{entry.name}'")
            fakes[id(entry.tensor)] = fake
        for entry in self.inventory.buffers:
            fakes[id(entry.tensor)] = torch.empty(entry.tensor.shape, dtype=entry.tensor.dtype)
            recorder.declare("buffer", entry.name, fakes[id(entry.tensor)], None)
        return fakes

    def _record_buffer_updates(self, graph: Graph, recorder: Recorder, before: dict[str, Value]) -> None:
        for entry in self.inventory.buffers:
            now = self.inventory.current_buffer(entry)
            value = recorder.value_of(now, Origin())
            if value is before[entry.name]:
                continue
            if (value.type.dtype, value.type.sizes) != (entry.tensor.dtype, tuple(entry.tensor.shape)):
                raise CaptureError(f"the step changes the shape or dtype of the buffer '{entry.name}'")
            # A copy, because the new contents may be a view of a buffer that is written first.
            graph.buffer_updates[entry.name] = recorder.value_of(
                now.detach().clone(memory_format=torch.contiguous_format), Origin()
            )


def _check_leftovers(sandbox: Sandbox, graph: Graph, recorder: Recorder, forward: Callable[[], object]) -> None:
    """Runs forward again, to see whether a tensor that the step left in the model reaches the next step.

    One that is only kept for looking at does not, and a cached constant does no harm.
    """
    leftovers = sandbox.leftovers()
    if not leftovers:
        return
    length = len(graph.nodes)
    values = [recorder.value_of(tensor, Origin()) for _, tensor in leftovers]
    varying = graph.varying_values()
    recorder.reads.clear()
    forward()
    reads, still_there = set(recorder.reads), {id(tensor) for _, tensor in sandbox.leftovers()}
    for (name, tensor), value in zip(leftovers, values, strict=True):
        is_cache = value not in varying and id(tensor) in still_there and recorder.value_of(tensor, Origin()) is value
        if storage_key(tensor) in reads and not is_cache:
            raise refuse_state(name)
    del graph.nodes[length:]
