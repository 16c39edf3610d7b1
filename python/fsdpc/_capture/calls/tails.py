"""The last projection of an output such as the logits, which PyTorch can compute if the output is ever read."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..graph import Call, Node, Read, Size, Value, View
from ..schemas import run_nodes
from ..step_writer import is_row_major
from .selection import forward_nodes
from .step import CallGraph

_MATMULS = ("aten.mm", "aten.addmm")


@dataclass(frozen=True)
class Tail:
    """`sources` hold the matmul's operands, the weight among them, so that no other rank is needed."""

    sources: list[Value]
    nodes: list[Call | View]

    def run(self, sources: Sequence[Tensor], size_of: Callable[[Size], int]) -> Tensor:
        tensors = dict(zip(self.sources, sources, strict=True))

        run_nodes(self.nodes, tensors, size_of)
        last = self.nodes[-1]
        return tensors[last.result if isinstance(last, View) else last.results[0]]


def _operands(node: Node | None) -> list[Value]:
    """Of a view, or of a call that computes one new tensor in the same way each time."""
    if isinstance(node, View):
        return [node.source]
    is_pure = isinstance(node, Call) and len(node.results) == 1 and node.random_key is None
    return (
        node.operands() if isinstance(node, Call) and is_pure and not node.operator.split(".")[1].endswith("_") else []
    )


def _chain_to(value: Value, producers: Mapping[Value, Node]) -> list[Any]:
    """The nodes that lead to `value`. All but the first have one operand."""
    chain = [producers[value]]
    while len(operands := _operands(chain[0])) == 1:
        chain.insert(0, producers[operands[0]])
    return chain


def _tail_of(output: Value, producers: Mapping[Value, Node]) -> Tail | None:
    chain = _chain_to(output, producers)
    if not output.type.sizes or not isinstance(chain[0], Call) or chain[0].operator not in _MATMULS:
        return None
    operands = list(dict.fromkeys(chain[0].operands()))
    starts = (_chain_to(operand, producers)[0] for operand in operands)
    if not any(isinstance(start, Read) and start.kind == "parameter" for start in starts):
        return None
    views = [node for operand in operands if isinstance(node := producers[operand], View)]
    sources = [node.source if isinstance(node := producers[operand], View) else operand for operand in operands]
    if not all(is_row_major(source.type) for source in sources):
        return None
    return Tail(list(dict.fromkeys(sources)), [*views, *chain])


def tails_of(call: CallGraph) -> dict[int, Tail]:
    """By the number of the output."""
    producers: dict[Value, Node] = {}
    for node in forward_nodes(call):
        assert isinstance(node, Call | View | Read)
        producers.update(dict.fromkeys(node.results if isinstance(node, Call) else [node.result], node))
    tails = {n: _tail_of(output, producers) for n, output in enumerate(call.outputs) if isinstance(output, Value)}
    return {number: tail for number, tail in tails.items() if tail is not None}
