"""Traces a step over the widest ranges of batch dimensions that it allows."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from unittest import mock

from torch import SymInt, Tensor

from ..errors import CaptureError
from .data.env import Env
from .data.findings import Course
from .data.plans import Run
from .dims import BatchShapes, MaxShapes, Place, Settled, Shapes, Symbols, possible_bounds, shapes_of
from .graph import Call, Graph, Origin, Size, View
from .outline import lacks_backward
from .probe import run_with_probe
from .ranges import Narrower, allowing_size_one, outline_again
from .step import Step

# A range that starts at or below this size lost nothing to an unlucky bound.
_SMALL = 2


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
    """Traces the steps for one form of batch, any number of times. It keeps no values of the batch."""

    def __init__(
        self, batch: Mapping[str, Tensor], max_shapes: MaxShapes, seen: Sequence[Shapes], floors: Mapping[str, int]
    ) -> None:
        self.batch = {key: value.to("meta") for key, value in batch.items()}
        examples = [shapes_of(self.batch), *seen]
        # The first trace settles on one.
        self._readings = [
            BatchShapes(self.batch, each, examples) for each in possible_bounds(examples, max_shapes, floors)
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

    def question(self) -> object:
        """All of its own that the next trace goes by."""
        batch = {key: (tensor.dtype, tuple(tensor.shape)) for key, tensor in self.batch.items()}
        return batch, self._readings, self._lows, self._highest_lows

    def settled(self) -> Settled:
        return self.shapes.settled(self._lows)

    def settle(self, settled: Settled) -> None:
        """As the trace did that has found this."""
        self.shapes = self._readings[0].as_settled(settled)
        self._readings, self._lows, self._highest_lows = [self.shapes], settled.lows, {}

    def trace(self, step: Step) -> tuple[Graph, Symbols]:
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
        best = self._trace_in_units(step)
        for hints in _other_hints(best[1]):
            if not _narrowed(best[1]):
                break
            with contextlib.suppress(CaptureError):
                other = self._narrow(step, *self._run(step, hints))
                if _narrowed(other[1]) < _narrowed(best[1]) and all(
                    d.low <= min(d.example, d.high) for d in other[1].dims
                ):
                    best = other
        return best

    def _trace_in_units(self, step: Step) -> tuple[Graph, Symbols]:
        """A model may group its rows, as one that merges patches does. The first trace finds that out."""
        traced = self._run(step, [dim.high for dim in self.shapes.dims])
        if coarser := None if self._lows else self.shapes.in_multiples(traced[1].divisors()):
            with contextlib.suppress(CaptureError), mock.patch.object(self, "shapes", coarser):
                traced = self._run(step, [dim.high for dim in coarser.dims])
            self.shapes = coarser if any(dim.unit > 1 for dim in traced[1].dims) else self.shapes
        return self._narrow(step, *traced)

    def _run(self, step: Step, hints: list[int]) -> tuple[Graph, Symbols]:
        def forward(course: Course) -> Run:
            symbols = Symbols(self.shapes.dims, hints)
            return step.explore(self.shapes.at(symbols.sizes), symbols.env, course)

        with allowing_size_one():
            return step.findings.trace(lambda: run_with_probe(step.run, self.shapes, hints), forward)

    def _narrow(self, step: Step, graph: Graph, symbols: Symbols) -> tuple[Graph, Symbols]:
        def outline_at(sizes: Sequence[int | SymInt], env: Env | None) -> list[object]:
            return step.run(self.shapes.at(sizes), env, None).outline

        @functools.cache
        def outline() -> list[object]:
            if step.variant.evaluation or not lacks_backward(graph.outline):
                return graph.outline
            return outline_again(symbols, outline_at)

        with allowing_size_one():
            Narrower(symbols, outline, outline_at).run()
        symbols.origins = _origins_of_sizes(graph)
        return graph, symbols
