"""Finds degrees by comparing two traces of one step, at different numbers of samples."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence

import sympy
import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..dims import Symbols
from ..graph import Call, Graph, Size, Value
from ..schemas import argument_of
from .degrees import IRREGULAR, Growth, degree_of_number, degree_of_size
from .loops import Accumulation, Trace, name_of

_SUM = 2


def _pairs(own: Sequence[Value], other: Sequence[Value]) -> Iterator[tuple[Value, Value]]:
    return zip(own, other, strict=True) if len(own) == len(other) else iter(())


def _is_sum(call: Call) -> bool:
    """`sum`, or a loss with `reduction="sum"`."""
    return name_of(call) == "sum" or argument_of(call, "reduction") == _SUM


class Comparison(Growth):
    """`other` was traced with `ratio` times the samples of `graph`. A call's counterpart is that call there."""

    is_known = True

    def __init__(self, graph: Graph, other: Graph, ratio: float, symbols: Symbols) -> None:
        self._own, self._other, self._ratio, self._symbols = Trace(graph), Trace(other), ratio, symbols
        self._graphs = graph, other
        self._counterparts: dict[Call, Call] = {}
        # For a call in a loop, all of its repeats in each trace.
        self._loops: dict[Call, tuple[Sequence[Call], Sequence[Call]]] = {}
        # The lines that make another number of calls in each trace.
        self._uneven: set[Hashable] = set()
        self._counterpart_values = dict(_pairs(list(graph.inputs.values()), list(other.inputs.values())))
        self._degrees = {
            value: self._degree(value, counterpart) for value, counterpart in self._counterpart_values.items()
        }
        self._pieces: dict[Call, list[Value]] = {}
        self._sums: set[Value] = set()
        self._match_calls()
        self._find_sums()
        self._compare_sizes()

    def _match_calls(self) -> None:
        self._uneven = {
            line
            for line in {*self._own.by_line, *self._other.by_line}
            if len(self._own.by_line[line]) != len(self._other.by_line[line])
        }
        for line, calls in self._own.by_line.items():
            if line not in self._uneven:
                self._counterparts.update(zip(calls, self._other.by_line[line], strict=True))
                continue
            others = self._other.by_sources(self._other.by_line[line])
            for sources, group in self._own.by_sources(calls).items():
                counterparts = others[sources]
                if len(group) == len(counterparts):
                    self._counterparts.update(zip(group, counterparts, strict=True))
                elif counterparts and (len(counterparts) > len(group)) == (self._ratio > 1):
                    self._counterparts.update(
                        {call: counterparts[number % len(counterparts)] for number, call in enumerate(group)}
                    )
                    self._loops.update(dict.fromkeys(group, (group, counterparts)))

    def _find_sums(self) -> None:
        """A loop's sum shows where the code after the loop uses it: its counterpart has more addends."""
        for call, counterpart in list(self._counterparts.items()):
            for pair in () if call in self._loops else _pairs(call.operands(), counterpart.operands()):
                if self._degree(*pair):
                    continue
                own, other = (
                    self._own.accumulation(pair[0], self._uneven),
                    self._other.accumulation(pair[1], self._uneven),
                )
                if len(own.addends) != len(other.addends) and self._covers_the_batch(own, other):
                    self._sums.add(pair[0])
                    for addition in own.additions:
                        self._loops.setdefault(addition, ((), ()))

    def _covers_the_batch(self, own: Accumulation, other: Accumulation) -> bool:
        """Whether each sample adds the same terms, or each chunk adds its sum. A loop must start from 0."""
        sides = (self._own, own.addends), (self._other, other.addends)
        if all(isinstance(a, Value) and self._is_sum_of_chunk(a) for a in own.addends) and own.addends:
            return True
        shapes = [{self._shapes_behind(trace, addend) for addend in addends} for trace, addends in sides]
        return len(other.addends) == len(own.addends) * self._ratio and shapes[0] == shapes[1]

    def _shapes_behind(self, trace: Trace, addend: object) -> object:
        if not isinstance(addend, Value):
            return None
        node, value = trace.source_of(addend)
        return tuple(map(self._elements, node.operands())) if isinstance(node, Call) and value is addend else None

    def _is_sum_of_chunk(self, value: Value) -> bool:
        node = self._own.source_of(value)[0]
        if not isinstance(node, Call) or node not in self._loops:
            return False
        return (
            self._is_sum_of_chunk(node.operands()[0]) if name_of(node) in ("mul", "div", "_to_copy") else _is_sum(node)
        )

    def _compare_sizes(self) -> None:
        """A value's own call decides, since an `expand` leaves no view in a trace of one sample."""
        for side in (lambda call: call.results, Call.operands):
            for call, counterpart in self._counterparts.items():
                for position, (value, other) in enumerate(_pairs(side(call), side(counterpart))):
                    degree = self._degree(value, other)
                    if call in self._loops and not self._grows_in_loop(call, position, side is Call.operands):
                        degree = 0
                        if side is Call.operands:
                            self._pieces.setdefault(call, []).append(value)
                            self._counterpart_values.setdefault(value, other)
                            continue
                    if value not in self._degrees:
                        self._degrees[value], self._counterpart_values[value] = degree, other

    def _grows_in_loop(self, call: Call, position: int, is_operand: bool) -> bool:
        """A chunk may be larger than its counterpart, but then another one is not."""
        own, other = (
            [
                self._elements(value)
                for each in calls
                for value in (each.operands() if is_operand else each.results)[position:][:1]
            ]
            for calls in self._loops[call]
        )
        small, large = (own, other) if self._ratio > 1 else (other, own)
        return bool(small and large) and min(large) > max(small)

    def _elements(self, value: Value) -> int:
        return self._evaluate(math.prod(value.type.sizes), value in self._other)

    def _evaluate(self, size: Size, is_others: bool) -> int:
        """A computed size counts at its bound. Each trace has its own symbols for those."""
        return self._symbols.evaluate(self._graphs[is_others].at_bounds(size) or 0, {})

    def _degree(self, value: Value, counterpart: Value) -> int:
        return degree_of_size(self._elements(value), self._elements(counterpart), self._ratio)

    def of_value(self, value: Value) -> int | None:
        return self._degrees.get(value)

    def of_axis(self, value: Value, axis: int) -> int:
        counterpart = self._counterpart_values.get(value)
        if (
            counterpart is None
            or not self.of_value(value)
            or not 0 < len(value.type.sizes) == len(counterpart.type.sizes)
        ):
            return 0
        own, other = (self._evaluate(each.type.sizes[axis], each is counterpart) for each in (value, counterpart))
        return degree_of_size(own, other, self._ratio)

    def of_argument(self, call: Call, index: int) -> float:
        counterpart = self._counterparts.get(call)
        if counterpart is None:
            return 0
        # A trace leaves out trailing arguments that have their defaults, such as `alpha=1`.
        own, other = call.arguments[index], counterpart.arguments[index] if index < len(counterpart.arguments) else None
        own = self._evaluate(own, is_others=False) if isinstance(own, sympy.Expr) else own
        other = self._evaluate(other, is_others=True) if isinstance(other, sympy.Expr) else other
        if isinstance(own, int | float) and isinstance(other, int | float):
            return degree_of_number(own, other, self._ratio)
        return 0

    def of_constant(self, value: Value) -> tuple[float, float]:
        counterpart = self._counterpart_values.get(value)
        own, other = self._own.constant_of(value), None if counterpart is None else self._other.constant_of(counterpart)
        if own is None or other is None or own is other or own.is_complex() or not own.numel() or not other.numel():
            return 0, 0
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            own, other = own.flatten(), other.flatten()
            if (own == own[0]).all() and (other == other[0]).all():
                return degree_of_number(own[0].item(), other[0].item(), self._ratio), own[0].item()
            if own.shape == other.shape:
                return 0 if ((own == other) | own.isnan()).all() else IRREGULAR, 0
            # Indices and masks are positions in the micro-batch, and weigh nothing.
            is_same = not own.is_floating_point() or torch.isin(own, other).all() or own.isnan().any()
            return 0 if is_same else IRREGULAR, 0

    def pieces_of(self, call: Call) -> Sequence[Value] | None:
        return (
            self._pieces.get(call, call.operands() if call not in self._counterparts else ())
            if call in self._loops
            else None
        )

    def is_sum_of_loop(self, value: Value) -> bool:
        return value in self._sums

    def is_unexplained(self, call: Call, operand: Value) -> bool:
        counterpart = self._counterparts.get(call)
        if counterpart is None or call in self._loops or operand in self._sums:
            return counterpart is None and call not in self._loops and not self.of_value(call.results[0])
        other = dict(_pairs(call.operands(), counterpart.operands())).get(operand)
        if other is None:
            return False
        is_spread = self._degree(operand, other) and not self.of_value(operand) and not self.of_value(call.results[0])
        source, expected = self._own.source_of(operand)[0], self._other.source_of(other)[0]
        if isinstance(source, Call) and source not in self._loops and self._counterparts.get(source) is not expected:
            return True
        # A call that gives a default in this trace only, as `alpha=1 / len(x)` does with one sample.
        return bool(is_spread) or any(isinstance(a, float) for a in counterpart.arguments[len(call.arguments) :])
