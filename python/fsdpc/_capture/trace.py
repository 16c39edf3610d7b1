"""Traces a model's loss and gradients on fake tensors."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import fake_tensor
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv

from ..errors import CaptureError
from .dims import BatchShapes, MaxShapes, Point, Symbols
from .graph import BackwardStart, Graph, Origin, Value
from .inventory import Inventory
from .loss import LossFn, default_loss, tallies_of
from .origins import OriginTracker
from .outline import computes_the_same
from .recorder import Recorder
from .rewrites import Rewrites

# A range that starts at or below this size lost nothing to an unlucky bound.
_SMALL = 2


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


def check_batch(batch: object) -> Mapping[str, Tensor]:
    if not isinstance(batch, Mapping):
        raise CaptureError(f"the example batch must be a mapping of tensors, not a {type(batch).__name__}")
    for key, value in batch.items():
        if not isinstance(key, str) or not isinstance(value, Tensor):
            raise CaptureError(f"the example batch's {key!r} is a {type(value).__name__}, not a tensor")
    return batch


class Tracer:
    """Traces one model and loss, any number of times. It keeps no values of the batch."""

    def __init__(
        self, inventory: Inventory, batch: Mapping[str, Tensor], loss_fn: LossFn | None, max_shapes: MaxShapes | None
    ) -> None:
        self._inventory = inventory
        self.batch = {key: value.to("meta") for key, value in check_batch(batch).items()}
        self._loss_fn = loss_fn or default_loss
        self._shapes = BatchShapes(self.batch, max_shapes or {})

    def trace(self) -> tuple[Graph, Symbols]:
        dims = self._shapes.dims
        graph, symbols = self._trace_over_ranges([dim.high for dim in dims])
        if any(dim.low > _SMALL for dim in symbols.dims):
            # A bound that happens to equal one of the model's sizes can send the trace down a
            # special path. Other sizes show whether that was all.
            with contextlib.suppress(CaptureError):
                retry = self._trace_over_ranges([max(2, dim.high - 1) for dim in dims])
                if all(dim.low <= min(_SMALL, dim.high) for dim in retry[1].dims):
                    graph, symbols = retry
        return graph, symbols

    def _trace_over_ranges(self, hints: list[int]) -> tuple[Graph, Symbols]:
        symbols = Symbols(self._shapes.dims, hints)
        # Otherwise PyTorch assumes, without a guard, that no symbolic size is 1.
        oblivious = shape_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
        with oblivious, enable_python_dispatcher():
            graph = self._run(symbols.sizes, symbols.env if hints else None, backward=True)
        verdicts: dict[tuple[int, ...], bool] = {}

        def is_same_at(point: Point) -> bool:
            sizes = tuple(point.get(number, hint) for number, hint in enumerate(hints))
            if sizes not in verdicts:
                verdicts[sizes] = False
                with contextlib.suppress(CaptureError), enable_python_dispatcher():
                    there = self._run(sizes, None, backward=False)
                    verdicts[sizes] = computes_the_same(graph, there, symbols, point)
            return verdicts[sizes]

        symbols.narrow(is_same_at)
        return graph, symbols

    def _run(self, sizes: Sequence[int | torch.SymInt], env: ShapeEnv | None, backward: bool) -> Graph:
        inventory, graph = self._inventory, Graph()
        origins, rewrites = OriginTracker(inventory.model), Rewrites()
        recorder = Recorder(graph, origins, {e.name for e in inventory.parameters + inventory.buffers})
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(devices=[]))
            torch.default_generator.manual_seed(0)
            stack.enter_context(torch.enable_grad())
            stack.enter_context(fake_tensor.FakeTensorMode(shape_env=env, allow_non_fake_inputs=True))
            fakes, gradients = self._fake_state(recorder)
            batch = {}
            for key, example in self.batch.items():
                batch[key] = torch.empty(self._shapes.shape_of(key, sizes), dtype=example.dtype)
                graph.inputs[key] = recorder.declare("batch", key, batch[key], None)
            before = {e.name: recorder.value_of(fakes[id(e.tensor)], Origin()) for e in inventory.buffers}

            stack.enter_context(inventory.substituted(fakes, recorder.has_read))
            stack.enter_context(origins.following_modules())
            with _reported_at_source(origins), recorder, rewrites:
                tallies = tallies_of(self._loss_fn(inventory.model, dict(batch)), batch, rewrites)
                for name, parts in tallies.items():
                    total, count = (recorder.value_of(part, Origin()) for part in parts)
                    graph.tallies[name] = total, count
                graph.nodes.append(BackwardStart())
                graph.python_calls = list(rewrites.calls)
                if backward:
                    _run_backward(tallies["loss"][0])
                    graph.gradients = {name: recorder.value_of(g, Origin()) for name, g in gradients.items()}
                    self._record_buffer_updates(graph, recorder, before)
        return graph

    def _fake_state(self, recorder: Recorder) -> tuple[dict[int, Tensor], dict[str, Tensor]]:
        """Fake parameters and buffers by the id of the real ones, and where gradients will land."""
        fakes: dict[int, Tensor] = {}
        gradients: dict[str, Tensor] = {}

        def collect(name: str, incoming: tuple[Tensor | None]) -> None:
            if incoming[0] is not None:
                gradients[name] = gradients[name] + incoming[0] if name in gradients else incoming[0]

        for entry in self._inventory.parameters:
            fake = torch.empty(entry.tensor.shape, dtype=entry.tensor.dtype)
            fake = torch.nn.Parameter(fake, requires_grad=fake.is_floating_point())
            if fake.requires_grad:
                for hook in entry.hooks:
                    fake.register_hook(hook)
                # The accumulator's own hooks run after all of the tensor's. It lives while it is held.
                accumulator = torch.autograd.graph.get_gradient_edge(fake).node
                accumulator.register_prehook(functools.partial(collect, entry.name))
                recorder.hold(accumulator)
            recorder.declare("parameter", entry.name, fake, f"the parameter '{entry.name}'")
            fakes[id(entry.tensor)] = fake
        for entry in self._inventory.buffers:
            fakes[id(entry.tensor)] = torch.empty(entry.tensor.shape, dtype=entry.tensor.dtype)
            recorder.declare("buffer", entry.name, fakes[id(entry.tensor)], None)
        return fakes, gradients

    def _record_buffer_updates(self, graph: Graph, recorder: Recorder, before: dict[str, Value]) -> None:
        for entry in self._inventory.buffers:
            now = self._inventory.current_buffer(entry)
            value = recorder.value_of(now, Origin())
            if value is before[entry.name]:
                continue
            if (value.type.dtype, value.type.sizes) != (entry.tensor.dtype, tuple(entry.tensor.shape)):
                raise CaptureError(f"the step changes the shape or dtype of the buffer '{entry.name}'")
            # A copy, because the new contents may be a view of a buffer that is written first.
            graph.buffer_updates[entry.name] = recorder.value_of(
                now.detach().clone(memory_format=torch.contiguous_format), Origin()
            )


def _run_backward(loss: Tensor) -> None:
    if not loss.requires_grad:
        raise CaptureError("the loss does not depend on any parameter")
    # `Tensor.backward` would switch `Rewrites` off, and recomputed activations need it.
    torch.autograd.backward([torch.autograd.graph.get_gradient_edge(loss)], [torch.ones_like(loss)])
