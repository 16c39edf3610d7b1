"""A log has the calls of forward alone, so it stands for a recomputation only if that has done the same again."""

from __future__ import annotations

from ..graph import BackwardStart, Call, Graph
from ..python_state.digests import Digests


def recomputes_otherwise(graph: Graph) -> bool:
    """Whether activation checkpointing has computed something in backward that forward has not."""
    start = next(number for number, node in enumerate(graph.nodes) if isinstance(node, BackwardStart))
    forward, again = (
        [
            result
            for node in nodes
            if isinstance(node, Call) and node.autograd.is_checkpointed
            for result in node.results
        ]
        for nodes in (graph.nodes[:start], graph.nodes[start:])
    )
    digests = Digests(graph, keeps_constants=False, frozen=())
    return bool(again) and not set(map(digests.of, forward)).issuperset(map(digests.of, again))
