"""Traces a model's loss and gradients on fake tensors."""

from __future__ import annotations

import contextlib
import copy
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import fake_tensor
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv, uninteresting_files

from ..errors import CaptureError
from .backward import Gradients
from .dims import BatchShapes, MaxShapes, Place, Point, Shapes, Symbols, possible_bounds, shapes_of
from .graph import BackwardStart, Graph, Origin, Value, Variant
from .inventory import Inventory
from .loss import LossFn, default_loss, tallies_of, weighted_by_labels
from .origins import OriginTracker
from .outline import evaluated
from .recorder import Recorder, storage_key
from .rewrites import Rewrites
from .sandbox import Sandbox, refuse_state

# So that a branch on a size is reported at the model's line, and not at ours.
uninteresting_files().update(str(file) for file in Path(__file__).parent.glob("*.py"))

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


def check_batch(batch: object) -> Mapping[str, Tensor]:
    if not isinstance(batch, Mapping):
        raise CaptureError(f"the example batch must be a mapping of tensors, not a {type(batch).__name__}")
    for key, value in batch.items():
        if not isinstance(key, str) or not isinstance(value, Tensor):
            raise CaptureError(f"the example batch's {key!r} is a {type(value).__name__}, not a tensor")
    return batch


def _narrowed(symbols: Symbols) -> int:
    return sum(dim.low > _SMALL for dim in symbols.dims)


def _other_hints(symbols: Symbols) -> Iterator[list[int]]:
    """Bounds that happen to equal each other, or one of the model's sizes, can send a trace down a special path."""
    highs = [dim.high for dim in symbols.dims]
    apart = [max(2, high - highs[:number].count(high)) for number, high in enumerate(highs)]
    if apart != highs:
        yield apart
    yield [max(2, hint - 1) for hint in apart]


class Tracer:
    """Traces one model and loss, any number of times. It keeps no values of the batch."""

    def __init__(
        self,
        inventory: Inventory,
        batch: Mapping[str, Tensor],
        loss_fn: LossFn | None,
        max_shapes: MaxShapes | None,
        seen: Sequence[Shapes],
    ) -> None:
        self._inventory = inventory
        self.batch = {key: value.to("meta") for key, value in check_batch(batch).items()}
        self._loss_fn = loss_fn
        examples = [shapes_of(self.batch), *seen]
        # The first trace settles on one.
        self._readings = [
            BatchShapes(self.batch, each, examples) for each in possible_bounds(examples, max_shapes or {})
        ]
        self.shapes = self._readings[0]
        # Of the last trace, and those that the next must not go above.
        self._lows: dict[Place, int] = {}
        self._highest_lows: dict[Place, int] = {}
        self._variant = Variant()
        self._may_unfreeze: Collection[str] = ()

    def having_seen(self, more: Sequence[Shapes]) -> Tracer:
        """One in which these batches' dimensions vary apart. Its next trace fails if it would take fewer sizes."""
        other = copy.copy(self)
        other._readings, other._highest_lows = [self.shapes.having_seen(more)], self._lows
        return other

    def trace(self, variant: Variant, may_unfreeze: Collection[str]) -> tuple[Graph, Symbols]:
        """The parameters named in `may_unfreeze` get a gradient even if they now require none."""
        self._variant, self._may_unfreeze = variant, may_unfreeze
        errors = []
        for reading in self._readings:
            self.shapes = reading
            try:
                graph, symbols = self._trace_widest()
                break
            except CaptureError as error:
                errors.append(error)
        else:
            raise errors[0]
        lows = self.shapes.lows(symbols.dims)
        if any(lows[place] > max(low, _SMALL) for place, low in self._highest_lows.items()):
            raise CaptureError("the model needs these dimensions to vary together")
        self._readings, self._lows, self._highest_lows = [self.shapes], lows, {}
        return graph, symbols

    def _trace_widest(self) -> tuple[Graph, Symbols]:
        best = self._trace_over_ranges([dim.high for dim in self.shapes.dims])
        for hints in _other_hints(best[1]):
            if not _narrowed(best[1]):
                break
            with contextlib.suppress(CaptureError):
                other = self._trace_over_ranges(hints)
                if _narrowed(other[1]) < _narrowed(best[1]) and all(
                    d.low <= min(d.example, d.high) for d in other[1].dims
                ):
                    best = other
        return best

    def _trace_over_ranges(self, hints: list[int]) -> tuple[Graph, Symbols]:
        symbols = Symbols(self.shapes.dims, hints)
        # Otherwise PyTorch assumes, without a guard, that no symbolic size is 1.
        oblivious = shape_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
        with oblivious:
            graph = self._run(symbols.sizes, symbols.env if hints else None, outline_only=False)
        verdicts: dict[tuple[int, ...], bool] = {}

        def is_same_at(point: Point) -> bool:
            sizes = tuple(point.get(number, hint) for number, hint in enumerate(hints))
            if sizes not in verdicts:
                verdicts[sizes] = False
                with contextlib.suppress(CaptureError):
                    there = self._run(sizes, None, outline_only=True)
                    verdicts[sizes] = there.outline == evaluated(graph.outline, symbols, point)
            return verdicts[sizes]

        symbols.narrow(is_same_at)
        return graph, symbols

    def _run(self, sizes: Sequence[int | torch.SymInt], env: ShapeEnv | None, outline_only: bool) -> Graph:
        inventory, graph, gradients = self._inventory, Graph(), Gradients()
        origins = OriginTracker(inventory.modules())
        recorder = Recorder(graph, origins, inventory)
        with _tracing_conditions(env):
            fakes = self._fake_state(recorder, gradients)
            storages = {entry.name: storage_key(fakes[id(entry.tensor)]) for entry in inventory.parameters}
            before = {e.name: recorder.value_of(fakes[id(e.tensor)], Origin()) for e in inventory.buffers}
            batch = {}
            for key, example in self.batch.items():
                batch[key] = torch.empty(self.shapes.shape_of(key, sizes), dtype=example.dtype)
                graph.inputs[key] = recorder.declare("batch", key, batch[key], None)
            sample_key = self.shapes.sample_key()
            samples = 1 if sample_key is None else batch[sample_key].shape[0]
            rewrites = Rewrites(
                fakes, {id(fakes[id(e.tensor)]) for e in inventory.parameters if not e.tensor.requires_grad}
            )
            # A sum's gradients could overflow float16.
            from_mean = any(entry.hooks or entry.tensor.dtype == torch.float16 for entry in inventory.parameters)

            def forward() -> object:
                # With its cache, the gradients of a weight's several uses would add up in bfloat16.
                with torch.autocast("cpu", torch.bfloat16, enabled=self._variant.bf16, cache_enabled=False):
                    if self._loss_fn is not None:
                        return self._loss_fn(inventory.model, dict(batch))
                    return weighted_by_labels(default_loss(inventory.model, batch), rewrites)

            with Sandbox(inventory.modules(), fakes) as sandbox, origins.following_modules():
                with _reported_at_source(origins), recorder, rewrites:
                    for model in inventory.models.values() if self._variant.evaluation else ():
                        model.eval()
                    tallies = tallies_of(forward(), samples, rewrites)
                    for name, parts in tallies.items():
                        total, count = (recorder.value_of(part, Origin()) for part in parts)
                        graph.tallies[name] = total, count
                    graph.nodes.append(BackwardStart())
                    graph.outline = list(rewrites.outline.calls)
                    if outline_only:
                        return graph
                    if not self._variant.evaluation:
                        found = gradients.of_sum(*tallies["loss"], from_mean or rewrites.saw_gradient_hook)
                        graph.gradients = {name: recorder.value_of(g, Origin()) for name, g in found.items()}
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
        for entry in self._inventory.parameters:
            fake = torch.empty(entry.tensor.shape, dtype=entry.tensor.dtype)
            may_unfreeze = entry.name in self._may_unfreeze and fake.is_floating_point()
            needs_gradient = (entry.tensor.requires_grad or may_unfreeze) and not entry.frozen_model
            fake = torch.nn.Parameter(fake, requires_grad=needs_gradient)
            if fake.requires_grad:
                for hook in entry.hooks:
                    fake.register_hook(hook)
                gradients.watch(entry.name, fake)
            recorder.declare("parameter", entry.name, fake, f"the parameter '{entry.name}'")
            fakes[id(entry.tensor)] = fake
        for entry in self._inventory.buffers:
            fakes[id(entry.tensor)] = torch.empty(entry.tensor.shape, dtype=entry.tensor.dtype)
            recorder.declare("buffer", entry.name, fakes[id(entry.tensor)], None)
        return fakes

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
