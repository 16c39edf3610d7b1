"""What capture still needs to know of a graph, once that has been written."""

from __future__ import annotations

from dataclasses import dataclass

from .graph import Graph, Variant
from .indices import IndexRange, index_ranges
from .rounding import used_unrounded


@dataclass(frozen=True)
class Summary:
    # The parameters that get gradients, and the buffers that the step writes.
    gradients: frozenset[str]
    written_buffers: frozenset[str]
    # See `Graph.set_flags`.
    set_flags: dict[str, tuple[bool, str]]
    ranges: dict[str, IndexRange]
    # Under autocast: the parameters that it does not round.
    exact: frozenset[str] | None

    @staticmethod
    def of(graph: Graph, variant: Variant) -> Summary:
        exact = used_unrounded(graph) if variant.precision == "bf16" else None
        names = frozenset(graph.gradients), frozenset(graph.buffer_updates)
        return Summary(*names, graph.set_flags, index_ranges(graph), exact)
