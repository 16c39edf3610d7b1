"""Joins the values of several paths into one expression, which selects only where they differ."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from .. import syntax
from . import nodes
from .nodes import Node
from .tensors import Operator, call

# The outcomes of a path's branches, and the value that it yields.
Alternative = tuple[Mapping[Node, bool], Node]

_STRUCTURAL = ("get", "const", "buffer", "call", "result", "view", "full", "clone", "sum", "amax", "amin")
_MAY_FAIL = ("linalg", "cholesky")


class Conflict(Exception):
    """Two paths yield different values, though no condition that may be used tells them apart."""


def is_pointwise(node: Node) -> bool:
    return node.op not in _STRUCTURAL


def _contains(outer: Node, inner: Node) -> bool:
    pending, seen = [outer], set()
    while pending:
        node = pending.pop()
        if node is inner:
            return True
        if node.depth > inner.depth and node not in seen:
            seen.add(node)
            pending += node.args
    return False


class Merger:
    def __init__(self) -> None:
        self._known: dict[tuple[Node, Node, Node], Node] = {}

    def choose(self, alternatives: Sequence[Alternative]) -> Node:
        """Equals each value where its outcomes hold. Where none do, it is anything."""
        first = alternatives[0][1]
        if all(value is first for _, value in alternatives):
            return first
        counts: dict[Node, list[int]] = {}
        for outcomes, _ in alternatives:
            for condition, outcome in outcomes.items():
                counts.setdefault(condition, [0, 0])[outcome] += 1
        candidates = [condition for condition, count in counts.items() if all(count)]
        if not candidates:
            raise Conflict
        # Presence comes last, where it mostly makes no difference any more.
        condition = min(candidates, key=lambda each: (-sum(counts[each]), each.op == "get"))
        sides = [[each for each in alternatives if each[0].get(condition, side) == side] for side in (True, False)]
        return self._select(condition, self.choose(sides[0]), self.choose(sides[1]))

    def _select(self, condition: Node, one: Node, other: Node) -> Node:
        if one is other:
            return one
        if (condition, one, other) not in self._known:
            self._known[condition, one, other] = self._unify(condition, one, other)
        return self._known[condition, one, other]

    def _unify(self, condition: Node, one: Node, other: Node) -> Node:
        for scaled, plain, holds in ((one, other, True), (other, one, False)):
            if scaled.op == "mul" and scaled.args[0] is plain and not scaled.args[1].shape:
                factors = [scaled.args[1], nodes.const(1, plain.dtype)][:: 1 if holds else -1]
                return nodes.pointwise("mul", plain, nodes.where(condition, *factors))
        # Selecting a number on the host costs nothing, and numbers that are alike only by chance gain nothing.
        if not (one.on_device and _are_alike(one, other)) or _contains(one, other) or _contains(other, one):
            safe = _guarded(one, condition, other), _guarded(other, nodes.negated(condition), one)
            return nodes.where(condition, *safe)
        return _rebuilt(one, tuple(self._select(condition, a, b) for a, b in zip(one.args, other.args, strict=True)))


def _rebuilt(node: Node, args: tuple[Node, ...]) -> Node:
    if is_pointwise(node):
        return nodes.pointwise(node.op, *args, dtype=node.dtype)
    if node.op == "view":
        return nodes.view(args[0], node.shape, node.strides, node.detail)
    new = nodes.make(node.op, args, node.dtype, node.shape, node.detail)
    new.origin = new.origin or node.origin
    return new


def _guarded(value: Node, is_needed: Node, other: Node) -> Node:
    """Both sides of a selection are computed. A factorisation on the side not taken gets a matrix that cannot fail."""
    if not value.is_heavy:
        return value
    shared, new = set(nodes.in_order([other])), dict[Node, Node]()
    for node in (each for each in nodes.in_order([value]) if each.is_heavy and each not in shared):
        args = [new.get(arg, arg) for arg in node.args]
        if node.op == "call" and any(word in node.detail.name for word in _MAY_FAIL) and len(args[0].shape) > 1:
            dtype, shape = args[0].dtype, args[0].shape[-2:]
            eye = Operator("aten.eye.m", f"{shape[0]}, {shape[1]}, {syntax.element_type(dtype)}", ((dtype, shape),))
            args[0] = nodes.where(is_needed, args[0], call(eye, ())[0])
        new[node] = _rebuilt(node, tuple(args))
    return new.get(value, value)


def _are_alike(one: Node, other: Node) -> bool:
    """Whether they are one operator, on arguments between which a selection can be made."""
    if not one.args or (one.op, one.detail, len(one.args)) != (other.op, other.detail, len(other.args)):
        return False
    if (one.dtype, one.shape, one.strides) != (other.dtype, other.shape, other.strides):
        return False
    pairs = list(zip(one.args, other.args, strict=True))
    if one.op == "result":
        return all(_are_alike(a, b) and not (_contains(a, b) or _contains(b, a)) for a, b in pairs)
    may_broadcast = is_pointwise(one)
    return all(
        a.dtype is b.dtype and (a.shape == b.shape or (may_broadcast and () in (a.shape, b.shape))) for a, b in pairs
    )


def any_of(cubes: Sequence[Mapping[Node, bool]]) -> Node:
    """Whether all the outcomes of at least one hold."""
    if not cubes or not all(cubes):
        return nodes.truth(bool(cubes))
    condition = next(iter(cubes[0]))
    sides = [
        any_of(
            [
                {c: o for c, o in cube.items() if c is not condition}
                for cube in cubes
                if cube.get(condition, side) == side
            ]
        )
        for side in (True, False)
    ]
    return nodes.where(condition, *sides)
