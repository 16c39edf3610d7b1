"""Stops the gradients that PyTorch would not have computed, where a branch on data has gone the other way.

Zeros would not be enough: backward makes NaN of them wherever a derivative is infinite, and the optimizer would update
a parameter whose `.grad` is None in PyTorch.
"""

from __future__ import annotations

import functools
import graphlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import sympy
import torch
from torch import Tensor
from torch.autograd.graph import Node

from ..graph import Size

# With more alternatives than this, a node counts as reached wherever the sides that they share are taken.
_MAX_ALTERNATIVES = 256


@dataclass(frozen=True)
class Side:
    """One side of a Python `if`. `flag` is 1 and `truth` holds where the branch's followed side runs."""

    flag: sympy.Symbol
    is_followed: bool
    truth: Tensor = field(compare=False)

    def opposite(self) -> Side:
        return Side(self.flag, not self.is_followed, self.truth)


# The sides that must all be taken for something to run, and the alternatives among such sets.
Path = frozenset[Side]
Alternatives = frozenset[Path]
_ALWAYS: Alternatives = frozenset([frozenset()])
# A tensor that a region writes, with its autograd node and that node's output before the region.
Written = tuple[Tensor, Node | None, int]


class Gates:
    def __init__(self) -> None:
        # By sequence number, the path of each autograd node inside a Python branch.
        self._paths: dict[int, Path] = {}
        # For each node that merges two sides, the side of its first operand.
        self._merges: dict[Node | None, Side] = {}
        # For an edge, the last nodes of written tensors whose gradient it passes on where its region is skipped.
        self._bypasses: dict[tuple[Node, int], list[Node]] = defaultdict(list)

    def note_nodes(self, numbers: Iterable[int], path: Path) -> None:
        """Inner regions come first."""
        for number in numbers if path else ():
            self._paths.setdefault(number, path)

    def note_merge(self, merged: Tensor, side: Side) -> None:
        self._merges[merged.grad_fn] = side

    def enclose(
        self,
        is_inside: Callable[[Node | None], bool],
        truth: Tensor,
        results: Sequence[Node | None],
        written: Sequence[Written],
    ) -> None:
        """Where a region is skipped, no gradient leaves it but those of the tensors that it would have written."""
        passed: dict[tuple[Node | None, int], tuple[Node, list[Tensor | None]]] = {}
        for tensor, before, output in written:
            assert tensor.grad_fn is not None
            arrived: list[Tensor | None] = [None]
            passed[before, output] = tensor.grad_fn, arrived
            tensor.grad_fn.register_prehook(functools.partial(_remember, arrived, tensor.output_nr))
        pending = [node for node in (*results, *(last for last, _ in passed.values())) if node and is_inside(node)]
        seen = set(pending)
        while pending:
            node = pending.pop()
            leaving: dict[int, list[Tensor | None]] = {}
            for number, (target, output) in enumerate(node.next_functions):
                if target is None or target in seen:
                    continue
                if is_inside(target):
                    seen.add(target)
                    pending.append(target)
                    continue
                leaving[number] = [None]
                if (target, output) in passed:
                    last, leaving[number] = passed.pop((target, output))
                    self._bypasses[node, number].append(last)
            if leaving:
                node.register_hook(functools.partial(_gated, lambda: truth, leaving))

    def close(self, root: Tensor, names: Mapping[int, str]) -> dict[str, Size]:
        """Before backward. It gates the work outside a branch whose result only some sides use.

        Returns, for each parameter that only some sides use, a size that is above 0 if one of those has run.
        `names` has the parameters by their ids.
        """
        if root.grad_fn is None or not (self._paths or self._merges):
            return {}
        reached, edges = self._follow(root.grad_fn)
        truth_of = functools.cache(_truth_of)
        for (node, number), condition in edges.items():
            target = node.next_functions[number][0]
            assert target is not None
            path = self._paths.get(node._sequence_nr(), frozenset())
            # A region's own gates and a merge are enough if nothing else can cut the node off.
            is_cut_off = _within(reached[node], path) != frozenset([path])
            if is_cut_off and condition != _ALWAYS and (is_leaf(target) or reached[target] != condition):
                node.register_hook(functools.partial(_gated, functools.partial(truth_of, condition), {number: [None]}))
        return {
            names[id(node.variable)]: _size_of(condition)  # type: ignore[attr-defined]
            for node, condition in reached.items()
            if is_leaf(node) and id(node.variable) in names and condition != _ALWAYS  # type: ignore[attr-defined]
        }

    def _follow(self, root: Node) -> tuple[dict[Node, Alternatives], dict[tuple[Node, int], Alternatives]]:
        """Where PyTorch's backward would reach each node, and where it would pass each edge."""
        reached: dict[Node, Alternatives] = defaultdict(frozenset, {root: _ALWAYS})
        edges: dict[tuple[Node, int], Alternatives] = {}
        for node in _in_backward_order(root):
            own, side = _within(reached[node], self._paths.get(node._sequence_nr(), ())), self._merges.get(node)
            for number, (target, _) in enumerate(node.next_functions):
                if target is None:
                    continue
                condition = own if side is None else _within(own, [side.opposite() if number else side])
                bypassing = (reached.get(last, ()) for last in self._bypasses.get((node, number), ()))
                edges[node, number] = _simplified(condition.union(*bypassing))
                reached[target] = _simplified(reached[target] | edges[node, number])
        return reached, edges


def _in_backward_order(root: Node) -> Iterable[Node]:
    """Sequence numbers would not do: a view gets its node anew after a write, and only when its next user asks."""
    users: dict[Node, list[Node]] = {root: []}
    pending = [root]
    while pending:
        node = pending.pop()
        for target in (target for target, _ in node.next_functions if target is not None):
            pending += [] if target in users else [target]
            users.setdefault(target, []).append(node)
    return graphlib.TopologicalSorter(users).static_order()


def is_leaf(node: Node) -> bool:
    return hasattr(node, "variable")


def _within(alternatives: Alternatives, sides: Collection[Side]) -> Alternatives:
    return _simplified(path.union(sides) for path in alternatives) if sides else alternatives


def _shortened(paths: set[Path]) -> set[Path]:
    """A path does not need a side if another has that side's opposite, and otherwise needs no more."""
    with_side: dict[Side, list[Path]] = defaultdict(list)
    for path in paths:
        for side in path:
            with_side[side].append(path - {side})
    return {
        rest
        for side, rests in with_side.items()
        for rest in rests
        if any(other <= rest for other in with_side.get(side.opposite(), ()))
    }


def _simplified(alternatives: Iterable[Path]) -> Alternatives:
    found = set(alternatives)
    if frozenset() in found:
        return _ALWAYS
    while len(found) <= _MAX_ALTERNATIVES and (shorter := _shortened(found) - found):
        found |= shorter
    if len(found) > _MAX_ALTERNATIVES:
        return frozenset([frozenset.intersection(*found)])
    return frozenset(path for path in found if not any(other < path for other in found))


def _in_order(alternatives: Alternatives) -> list[list[Side]]:
    """All ranks must trace the same calls."""

    def key(side: Side) -> tuple[str, bool]:
        return side.flag.name, side.is_followed

    return sorted((sorted(path, key=key) for path in alternatives), key=lambda path: list(map(key, path)))


def _size_of(alternatives: Alternatives) -> Size:
    paths = _in_order(alternatives)
    return sympy.Add(*(sympy.Mul(*(s.flag if s.is_followed else 1 - s.flag for s in path)) for path in paths))


def _truth_of(alternatives: Alternatives) -> Tensor:
    """It is called in backward, where the loss may replace a micro-batch's condition by the global batch's."""
    paths = ([s.truth if s.is_followed else s.truth.logical_not() for s in path] for path in _in_order(alternatives))
    return functools.reduce(torch.logical_or, (functools.reduce(torch.logical_and, path) for path in paths))


def _remember(arrived: list[Tensor | None], output: int, gradients: tuple[Tensor | None, ...]) -> None:
    arrived[0] = gradients[output]


def _gated(
    truth: Callable[[], Tensor],
    leaving: Mapping[int, list[Tensor | None]],
    gradients: tuple[Tensor | None, ...],
    _: object,
) -> tuple[Tensor | None, ...]:
    """Where `truth` fails, each edge in `leaving` passes on the gradient that is noted for it, or zeros."""
    gated = list(gradients)
    for number, (passed,) in leaving.items():
        if (own := gated[number]) is not None or passed is not None:
            gated[number] = torch.where(truth(), 0 if own is None else own, 0 if passed is None else passed)
    return tuple(gated)
