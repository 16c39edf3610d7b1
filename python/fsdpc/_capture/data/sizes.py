"""Gives each size that an operator computes from its data a symbol with bounds, and checks what the trace assumes."""

from __future__ import annotations

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import SymInt
from torch.utils._sympy import functions

from ...errors import CaptureError
from ..graph import Call, Computed, Graph, Node, Origin, Size, TensorType, Value, computed_in, mentioned_by, to_size
from ..schemas import argument_of, name_of
from .env import Env
from .extremes import Extremes, IntegerBounds

CHECK = "fsdpc.check"
ITEM = "aten._local_scalar_dense"
torch.library.define("fsdpc::check", "(Tensor condition, Any[] message) -> ()")

# The range of an integer about which nothing is known. It may be passed to operators, but is no tensor's size.
_UNBOUNDED = 2**31
# A prime above the sizes at which PyTorch takes shortcuts.
_LARGE = 1_000_003
_INTEGER, _TRUTH = (TensorType(dtype, (), ()) for dtype in (torch.int64, torch.bool))
_OPERATORS = {
    sympy.Add: "aten.add.Tensor",
    sympy.Mul: "aten.mul.Tensor",
    functions.FloorDiv: "aten.floor_divide",
    functions.CleanDiv: "aten.floor_divide",
    functions.Mod: "aten.remainder.Tensor",
    functions.PythonMod: "aten.remainder.Tensor",
    functions.Min: "aten.minimum",
    functions.Max: "aten.maximum",
    sympy.Min: "aten.minimum",
    sympy.Max: "aten.maximum",
}
_TESTS = {
    sympy.Eq: "aten.eq.Tensor",
    sympy.Ne: "aten.ne.Tensor",
    sympy.Lt: "aten.lt.Tensor",
    sympy.Le: "aten.le.Tensor",
    sympy.Gt: "aten.gt.Tensor",
    sympy.Ge: "aten.ge.Tensor",
    sympy.And: "aten.logical_and",
    sympy.Or: "aten.logical_or",
}
_AT_MOST_ALL = ("nonzero", "index", "masked_select", "_unique", "_unique2", "unique_dim", "unique_consecutive")
# In a message: a tensor that `ComputedSizes.token_for` has named, or a symbol.
_PLACEHOLDER = re.compile(r"(<tensor \d+>|\b[su]\d+\b)")
BOUND_REMEDY = "state a bound before it is used, as in torch._check(n <= 512)"

Message = Callable[[], str]


class UnboundedSize(CaptureError):
    """A tensor's size comes from data of which nothing is known."""


class ComputedSizes:
    """`append` adds a call to the graph, under the condition of the branch that is being traced."""

    def __init__(
        self,
        graph: Graph,
        env: Env,
        producers: dict[Value, Node],
        append: Callable[[str, list[object], list[Value], Origin], Call],
    ) -> None:
        self._graph, self.env, self._append = graph, env, append
        self.bounds = IntegerBounds(producers, graph.constants, graph.at_bounds, lambda size: self._is_known(size >= 0))
        # What the operator that is being traced has assumed of the sizes that it is about to compute.
        self._pending: list[tuple[sympy.Basic, Message]] = []
        self._derived: dict[sympy.Expr, sympy.Symbol] = {}
        self._tokens: list[Value] = []
        self._reasons: dict[sympy.Symbol, str] = {}
        # The message of the `torch._check` that is running.
        self.message: Message | None = None
        # The symbols that are older than the innermost branch. What it assumes of those may not hold outside.
        self._outer: set[sympy.Symbol] | None = None

    @contextlib.contextmanager
    def in_branch(self) -> Iterator[None]:
        before, self._outer, derived = self._outer, set(self._graph.computed), dict(self._derived)
        try:
            yield
        finally:
            self._outer, self._derived = before, derived

    def _is_known(self, condition: sympy.Basic) -> bool:
        return self.env._maybe_evaluate_static(sympy.sympify(condition)) is sympy.true

    def count_ahead(self, call: Call) -> None:
        """Before a call that selects by a mask. Its size then needs the mask alone, which the batch may give."""
        if call.operator != "aten.index.Tensor":
            return
        masks = [each for each in call.operands()[1:] if each.type.dtype == torch.bool]
        fresh = [size for size in call.results[0].type.sizes if size in self.unbound(size)]
        if len(masks) != 1 or len(fresh) != 1:
            return
        count = self._append("aten.sum", [masks[0]], [Value(_INTEGER)], call.origin).results[0]
        self.read(count, self.bounds.of(count), call.origin, fresh[0])

    def bind(self, call: Call, returned: object) -> None:
        """For a call that has just been appended. `returned` is what its operator gave on fake tensors."""
        sizes = [to_size(returned)] if isinstance(returned, SymInt) else [s for v in call.results for s in v.type.sizes]
        fresh = [s for s in dict.fromkeys(sizes) if isinstance(s, sympy.Symbol) and s in self.unbound(s)]
        call.binds = tuple(fresh)
        for symbol in fresh:
            source = call.operands()[0] if call.operator == ITEM else None
            self._graph.computed[symbol] = Computed(call.origin, source=source)
            if extremes := self.bounds.of(source) if source else self._extremes_of_size(call):
                self.limit(symbol, extremes)
        if unbound := self.unbound(*(size for value in call.results for size in value.type.sizes)):
            raise CaptureError(
                f"{call.origin}: {call.operator} computes the size {min(unbound, key=str)}, which is not by itself a "
                "size of a result; split it into two steps, as `i = mask.nonzero()` and `x[i]` are"
            )
        pending, self._pending = self._pending, []
        for condition, message in pending:
            if not self.unbound(condition) and not self._is_within_bounds(condition):
                self.check(condition, message, call.origin)

    def _is_within_bounds(self, condition: sympy.Basic) -> bool:
        """PyTorch states so that a size is not negative. The runtime checks the bounds of each that is computed."""
        return (
            isinstance(condition, sympy.Ge | sympy.Le)
            and all(side.is_Atom for side in condition.args)
            and len(condition.free_symbols) == 1
        )

    def unbound(self, *items: object) -> set[sympy.Symbol]:
        return computed_in(*items) - self._graph.computed.keys()

    def _extremes_of_size(self, call: Call) -> Extremes | None:
        name, operands = name_of(call), call.operands()
        if name in _AT_MOST_ALL:
            masks = [each for each in operands[1:] if each.type.dtype == torch.bool]
            counted = masks[0] if name == "index" and masks else operands[0]
            axis = argument_of(call, "dim")
            size = counted.type.sizes[axis] if isinstance(axis, int) else math.prod(counted.type.sizes)
            size = sympy.Max(size, math.prod(masks[0].type.sizes)) if masks else size
            return None if (high := self._graph.at_bounds(size)) is None else Extremes(0, high)
        values = self.bounds.of(operands[0]) if operands else None
        if name == "repeat_interleave" and values:
            count = self._graph.at_bounds(math.prod(operands[0].type.sizes))
            return None if count is None else Extremes(0, values.high * count)
        if name == "bincount" and isinstance(least := argument_of(call, "minlength"), int) and (values or least):
            # Where nothing bounds the values, `minlength` is taken for the number of bins.
            return Extremes(least, sympy.Max(least, values.high + 1) if values else least)
        if name == "_ctc_loss":
            lengths, longest = self.bounds.of(operands[3]), self._graph.at_bounds(operands[1].type.sizes[-1])
            longest = lengths.high if lengths else longest
            return None if longest is None else Extremes(1, 2 * longest + 1)
        return None

    def limit(self, symbol: sympy.Symbol, extremes: Extremes) -> None:
        """The runtime checks a symbol's bounds when it is computed."""
        computed = self._graph.computed[symbol]
        high = self.highest(extremes.high)
        if computed.bound is None or high < self.highest(computed.bound):
            computed.bound = extremes.high
        for condition in [sympy.Eq(symbol, high)] if extremes.low == high else [symbol >= extremes.low, symbol <= high]:
            self.env.take_as_known(condition)

    def highest(self, bound: Size) -> int:
        """For a size in terms of the batch's dimensions that grows with them."""
        size = sympy.S(bound)
        return int(size.xreplace({each: sympy.Integer(self.env.highs[each]) for each in size.free_symbols}))

    def assume(self, condition: sympy.Basic, origin: Origin) -> bool:
        """See `Listener.assume`."""
        message = self.message or (lambda: f"the sizes do not meet the condition {condition}")
        symbols = computed_in(condition)
        self._reasons.update(dict.fromkeys(symbols if self.message else symbols - self._reasons.keys(), message()))
        if self.unbound(condition):
            self._pending.append((condition, message))
            return True
        self.check(condition, message, origin)
        return self._outer is None or not symbols <= self._outer

    def outcome_in_pytorch(self, condition: sympy.Basic, compares_shapes: bool, origin: Origin) -> bool:
        """PyTorch branches on a size to take a shortcut, or to refuse what its kernel would refuse too.

        So the trace goes the way of large sizes that differ. `torch.nn` and checkpointing ask whether shapes
        agree, and they must. An integer that `.item()` has read is taken for a size, and checked not to be negative.
        """
        symbols = sorted(condition.free_symbols, key=str)
        is_equation = isinstance(condition, sympy.Eq | sympy.Ne)
        if is_equation and compares_shapes and not any(side.is_number for side in condition.args):
            if self.assume(equal := sympy.Eq(*condition.args), origin):
                self.env.take_as_known(equal)
            return isinstance(condition, sympy.Eq)
        outcome = bool(condition.xreplace({symbol: sympy.Integer(_LARGE + 2 * n) for n, symbol in enumerate(symbols)}))
        is_read = any(each.source and not each.is_own for s in symbols if (each := self._graph.computed.get(s)))
        if is_read and not is_equation:
            negative = [symbol >= 0 for symbol in computed_in(condition) if not self._is_known(symbol >= 0)]
            for known in (each for each in negative if self.assume(each, origin)):
                self.env.take_as_known(known)
        return outcome

    def check(self, condition: sympy.Basic | Value, message: Message, origin: Origin) -> None:
        known = {str(symbol): symbol for symbol in (*self._graph.computed, *self.env.highs)}
        known |= {f"<tensor {number}>": value for number, value in enumerate(self._tokens)}
        parts = [known.get(part, part) for part in _PLACEHOLDER.split(message()) if part]
        truth = condition if isinstance(condition, Value) else self.value_of(condition, origin)
        self._append(CHECK, [truth, parts], [], origin)

    def token_for(self, value: Value) -> str:
        """The text of a tensor of one element, in place of which the message of a check has its value."""
        self._tokens.append(value)
        return f"<tensor {len(self._tokens) - 1}>"

    def value_of(self, expr: sympy.Basic, origin: Origin) -> Value:
        """A size or a condition on sizes as a tensor. A number that `.item()` has read is the tensor that it was."""

        def call(operator: str, kind: TensorType, *arguments: object) -> Value:
            return self._append(operator, list(arguments), [Value(kind)], origin).results[0]

        computed = self._graph.computed.get(expr)
        if computed is not None and computed.source is not None:
            return call("aten.sum", _INTEGER, computed.source)
        if isinstance(expr, sympy.Not):
            return call("aten.logical_not", _TRUTH, self.value_of(expr.args[0], origin))
        if isinstance(expr, sympy.Pow) and expr.exp.is_Integer and expr.exp > 0:
            return call("aten.pow.Tensor_Scalar", _INTEGER, self.value_of(expr.base, origin), int(expr.exp))
        if expr.is_Symbol or expr.is_Integer:
            return call("aten.scalar_tensor", _INTEGER, expr if expr.is_Symbol else int(expr), torch.int64)
        operator = _OPERATORS.get(type(expr)) or _TESTS.get(type(expr))
        if operator is None:
            raise CaptureError(f"{origin}: a program cannot compute {expr} from its sizes; compute it with tensors")
        kind = _TRUTH if type(expr) in _TESTS else _INTEGER
        parts = [self.value_of(part, origin) for part in expr.args]
        return functools.reduce(functools.partial(call, operator, kind), parts)

    def read(
        self, value: Value, extremes: Extremes | None, origin: Origin, symbol: sympy.Symbol | None = None
    ) -> sympy.Symbol:
        """Binds a symbol, by default a new one, to the integer in a tensor."""
        symbol = self.env.create_unbacked_symint().node.expr if symbol is None else symbol
        self._append(ITEM, [value], [], origin).binds = (symbol,)
        self._graph.computed[symbol] = Computed(origin, source=value, is_own=True)
        if extremes:
            self.limit(symbol, extremes)
        return symbol

    def derived(self, expr: sympy.Expr, extremes: Extremes | None, origin: Origin) -> Size:
        """A size for an expression that may have minima and maxima, which a program's sizes cannot."""
        expr = self.env.simplify(expr)
        if not computed_in(expr) or not expr.has(functions.Min, functions.Max):
            return expr
        if expr not in self._derived:
            value = self.value_of(expr, origin)
            self._derived[expr] = self.read(value, extremes or self.bounds.of(value), origin)
        return self._derived[expr]

    def _position(self, index: Any, size: sympy.Expr, origin: Origin) -> sympy.Expr:
        """An end of a slice, counted from the front and kept inside."""
        index = sympy.S(to_size(index))
        if self._is_known(index < 0):
            return index + size if self._is_known(index + size >= 0) else functions.Max(index + size, 0)
        if not self._is_known(index >= 0):
            index = functions.Max(index - size * functions.Max(functions.Min(index, 0), -1), 0)
        if index.is_Integer and index >= _UNBOUNDED:
            return size
        return index if self._is_known(index <= size) else functions.Min(index, size)

    def window(self, size: Any, start: Any, end: Any, step: int, origin: Origin) -> tuple[Any, Any]:
        """The first index and the length of a slice."""
        whole = sympy.S(to_size(size))
        first = self._position(0 if start is None else start, whole, origin)
        span = (whole if end is None else self._position(end, whole, origin)) - first
        span = span if self._is_known(span >= 0) else functions.Max(span, 0)
        high = self._graph.at_bounds(whole)
        inside = shortest = None if high is None else Extremes(0, high)
        if end is not None and self._is_known(sympy.S(to_size(end)) >= 0):
            last = self._graph.at_bounds(to_size(end))
            if last is not None and (high is None or self.highest(last) < self.highest(high)):
                shortest = Extremes(0, last)
        length = self.env.symint(self.derived(span, shortest, origin))
        return self.env.symint(self.derived(first, inside, origin)), (length + step - 1) // step

    def index(self, size: Any, index: Any, origin: Origin) -> Any:
        """An index into an axis, counted from the front."""
        for holds in (index >= -size, index < size):
            torch._check(holds, lambda: f"index {index} is out of bounds for a dimension of size {size}")
        return self.window(size, index, None, 1, origin)[0]

    def bound_parts(self, parts: Sequence[Any], whole: Any) -> None:
        """The parts of a split are no larger than the whole."""
        high = self._graph.at_bounds(to_size(whole))
        for part in map(to_size, parts):
            if high is not None and part in self._graph.computed and part not in (self._outer or ()):
                self._reasons[part] = "it is a size of a split"
                self.limit(part, Extremes(0, high))

    def require_bounds(self, tensor: torch.Tensor, origin: Origin) -> None:
        for symbol in computed_in(*map(to_size, tensor.shape)):
            computed, high = self._graph.computed[symbol], self.env.range_of(symbol)[1]
            if high is None:
                raise UnboundedSize(
                    f"{origin}: a tensor's size comes from the values that {computed.origin} reads, and nothing "
                    f"bounds those, so memory cannot be planned; {BOUND_REMEDY}"
                )
            computed.bound = high if computed.bound is None else computed.bound

    def finish(self) -> None:
        """Gives each symbol the range that the whole trace has left it."""
        for symbol, computed in self._graph.computed.items():
            low, high = self.env.range_of(symbol)
            computed.low = -_UNBOUNDED if low is None else low
            computed.high = max(computed.low, _UNBOUNDED if high is None else high)
            computed.reason = computed.reason or _PLACEHOLDER.sub("…", self._reasons.get(symbol, ""))

    def unused_reads(self, nodes: Sequence[Node], decided: set[sympy.Symbol]) -> list[Computed]:
        """The numbers that `.item()` has read on a line from which none reaches an operator or a branch."""
        computed = self._graph.computed
        sources = {each.source: symbol for symbol, each in computed.items() if each.source}
        used = decided.union(self.env.asked, *map(mentioned_by, nodes))
        calls = (node for node in nodes if isinstance(node, Call) and node.operator == "aten.sum")
        used.update(sources[call.arguments[0]] for call in calls if call.arguments[0] in sources)
        used.update(symbol for symbol in computed if symbol in self.env.replacements)
        lines = {computed[symbol].origin for symbol in used}
        return [each for each in computed.values() if each.source and not each.is_own and each.origin not in lines]
