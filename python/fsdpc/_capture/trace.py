"""Traces a step over the widest ranges of batch dimensions that it allows."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence

from torch import SymInt, Tensor
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from .._model.inventory import Inventory
from ..errors import CaptureError
from .dims import BatchShapes, MaxShapes, Place, Shapes, Symbols, possible_bounds, shapes_of
from .graph import Call, Graph, Origin, Size, Variant, View
from .loss import LossFn
from .outline import lacks_backward
from .probe import run_with_probe
from .ranges import Narrower
from .step import Step

# A range that starts at or below this size lost nothing to an unlucky bound.
_SMALL = 2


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


def _origins_of_sizes(graph: Graph) -> dict[Size, Origin]:
    origins: dict[Size, Origin] = {}
    for node in graph.nodes:
        if isinstance(node, Call | View):
            for value in node.results if isinstance(node, Call) else [node.result]:
                for size in value.type.sizes + value.type.strides:
                    origins.setdefault(size, node.origin)
    return origins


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

    def having_seen(self, more: Sequence[Shapes]) -> Tracer:
        """One in which these batches' dimensions vary apart. Its next trace fails if it would take fewer sizes."""
        other = copy.copy(self)
        other._readings, other._highest_lows = [self.shapes.having_seen(more)], self._lows
        return other

    def trace(self, variant: Variant, may_unfreeze: Collection[str]) -> tuple[Graph, Symbols]:
        """The parameters named in `may_unfreeze` get a gradient even if they now require none."""
        step = Step(self._inventory, self.batch, self._loss_fn, variant, may_unfreeze)
        errors = []
        for reading in self._readings:
            self.shapes = reading
            try:
                graph, symbols = self._trace_widest(step)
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

    def _trace_widest(self, step: Step) -> tuple[Graph, Symbols]:
        best = self._trace_over_ranges(step, [dim.high for dim in self.shapes.dims])
        for hints in _other_hints(best[1]):
            if not _narrowed(best[1]):
                break
            with contextlib.suppress(CaptureError):
                other = self._trace_over_ranges(step, hints)
                if _narrowed(other[1]) < _narrowed(best[1]) and all(
                    d.low <= min(d.example, d.high) for d in other[1].dims
                ):
                    best = other
        return best

    def _trace_over_ranges(self, step: Step, hints: list[int]) -> tuple[Graph, Symbols]:
        def outline_at(sizes: Sequence[int | SymInt], env: ShapeEnv | None) -> list[object]:
            return step.run(self.shapes.at(sizes), env, None).outline

        @functools.cache
        def outline() -> list[object]:
            if step.variant.evaluation or not lacks_backward(graph.outline):
                return graph.outline
            return outline_at(symbols.sizes, symbols.env)

        # Otherwise PyTorch assumes, without a guard, that no symbolic size is 1.
        with shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
            graph, symbols = run_with_probe(step.run, self.shapes, hints)
            Narrower(symbols, outline, outline_at).run()
        symbols.origins = _origins_of_sizes(graph)
        return graph, symbols
