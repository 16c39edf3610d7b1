"""Stand-ins for the Python numbers of an update: settings, step counts, and what `.item()` gives."""

from __future__ import annotations

import builtins
import contextlib
import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from ..python_state.holders import is_number, is_numpy
from ..python_state.watch import paused
from . import nodes
from .nodes import Node, const, pointwise


class Judge(Protocol):
    """Answers what Python code asks of a stand-in."""

    # Counts the operations on stand-ins.
    clock: int

    def decide(self, condition: Node) -> bool:
        """The outcome of a branch."""

    def fix(self, number: Node) -> float:
        """The value of a number that is needed as it is."""

    def check(self, condition: Node, error: Exception) -> None:
        """Notes that Python raises `error` unless the condition holds."""


class Scalar:
    """Passes `isinstance` as its `kind`, int or float, would. It is no subclass, which C code could read unnoticed."""

    __slots__ = ("judge", "kind", "node")

    def __init__(self, node: Node, kind: type, judge: Judge) -> None:
        self.node, self.kind, self.judge = node, kind, judge
        judge.clock += 1

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind

    def fixed(self) -> Any:
        return self.kind(self.judge.fix(self.node))

    def __bool__(self) -> bool:
        return self.judge.decide(pointwise("ne", self.node, const(0)))

    def __float__(self) -> float:
        return float(self.fixed())

    def __int__(self) -> int:
        return int(self.fixed())

    def __index__(self) -> int:
        return operator.index(self.fixed())

    def __hash__(self) -> int:
        return hash(self.fixed())

    def __repr__(self) -> str:
        return "<number>"

    def __format__(self, _: str) -> str:
        return repr(self)

    def __deepcopy__(self, _: object) -> Scalar:
        return self

    def __copy__(self) -> Scalar:
        return self

    def __pos__(self) -> Scalar:
        return self

    def __round__(self, digits: int | None = None) -> Any:
        return applied("round", self) if digits is None else round(self.fixed(), digits)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return applied("floordiv", self, other), applied("mod", self, other)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.kind, name):
            raise AttributeError(f"'{self.kind.__name__}' object has no attribute '{name}'")
        return getattr(self.fixed(), name)

    def __array_ufunc__(self, function: Any, method: str, *arguments: Any, **options: Any) -> Any:
        name = _NUMPY_NAMES.get(function.__name__, function.__name__)
        if method == "__call__" and not options and name in _OPS and all(map(is_scalar, arguments)):
            return applied(name, *arguments)
        return getattr(function, method)(*map(fixed, arguments), **options)

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> Any:
        """Has PyTorch's functions accept it as an argument. The trace's mode handles the call."""
        return NotImplemented


def is_scalar(value: object) -> bool:
    return type(value) in (Scalar, float, int, bool) or is_number(value)


def kind_of(value: Any) -> type:
    if type(value) is Scalar:
        return value.kind
    return type(value) if type(value) in (bool, int, float) else int if is_numpy(value, "integer") else float


def node_of(value: Any) -> Node:
    if type(value) is Scalar:
        return value.node
    if type(value) is int and float(value) != value:
        raise OverflowError(f"the integer {value} is too large for a compiled update")
    return const(value)


def fixed(value: Any) -> Any:
    return value.fixed() if type(value) is Scalar else value


def remainder(a: Node, b: Node) -> Node:
    """Python's `%`, which has the sign of the divisor."""
    rest = pointwise("fmod", a, b)
    is_opposite = pointwise("lt", pointwise("mul", rest, b), const(0, a.dtype))
    return nodes.where(is_opposite, pointwise("add", rest, b), rest)


_NUMPY_NAMES = {
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "power": "pow", "absolute": "abs", "negative": "neg"},
    **{"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "equal": "eq", "not_equal": "ne"},
}
_DIVISIONS = ("div", "mod", "floordiv", "fmod")
_TO_INTEGERS = ("floor", "ceil", "trunc", "round")
_OPS = {*nodes.HOST_OPS, *_DIVISIONS} - {"where", "cast", "logical_and", "logical_or", "logical_not"}


def applied(op: str, *arguments: Any) -> Any:
    """At least one argument is a stand-in. A comparison takes a branch, and gives a plain truth value."""
    judge = next(each.judge for each in arguments if type(each) is Scalar)
    operands = [node_of(each) for each in arguments]
    if op in nodes.COMPARISONS:
        if operands[0] is operands[1] and not operands[0].on_device:
            return op in ("eq", "le", "ge")
        # `x == 0` and `x != 0` are one branch.
        return judge.decide(pointwise("ne" if op == "eq" else op, *operands)) != (op == "eq")
    if op in _DIVISIONS:
        judge.check(pointwise("ne", operands[1], const(0)), ZeroDivisionError("a division by zero"))
    if op in ("mod", "floordiv"):
        node = remainder(*operands)
        if op == "floordiv":
            node = pointwise("round", pointwise("div", pointwise("sub", operands[0], node), operands[1]))
    else:
        node = pointwise(op, *operands)
    is_whole_power = op == "pow" and type(arguments[1]) is int and arguments[1] >= 0
    is_real = op in ("div", "fmod", "pow", *nodes.REAL_FUNCTIONS) and not is_whole_power
    if op == "pow" or op in nodes.REAL_FUNCTIONS:
        judge.check(_is_finite(node), ValueError(f"{op}() has no finite real result"))
    is_integer = op in _TO_INTEGERS or not (is_real or any(kind_of(each) is float for each in arguments))
    return Scalar(node, int if is_integer else float, judge)


def _is_finite(node: Node) -> Node:
    return pointwise("lt", pointwise("abs", node), const(math.inf))


def _method(op: str, is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: Scalar, *others: Any) -> Any:
        if not all(map(is_scalar, others)):
            return NotImplemented
        with paused():
            return applied(op, *others, self) if is_reflected else applied(op, self, *others)

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Scalar, f"__{_name}__", _method(_name.removeprefix("true")))
    setattr(Scalar, f"__r{_name}__", _method(_name.removeprefix("true"), is_reflected=True))
for _name in (*nodes.COMPARISONS, "neg", "abs", "floor", "ceil", "trunc"):
    setattr(Scalar, f"__{_name}__", _method(_name))


def _as_number(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) else value


def _as_float(value: Any) -> Any:
    return Scalar(value.node, float, value.judge) if type(value) is Scalar else value


@functools.cache
def following(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of `math` that keeps a stand-in a stand-in."""
    name = {"fabs": "abs"}.get(function.__name__, function.__name__)

    def follow(*arguments: Any, **options: Any) -> Any:
        values = [_as_float(_as_number(each)) for each in arguments]
        if options or not any(type(each) is Scalar for each in values):
            return function(*values, **options)
        if name == "log" and len(values) == 2:
            return follow(values[0]) / follow(values[1])
        if name in ("isnan", "isinf", "isfinite"):
            size = pointwise("abs", values[0].node)
            condition = pointwise("ne", size, size) if name == "isnan" else _is_finite(values[0].node)
            return values[0].judge.decide(pointwise("eq", size, const(math.inf)) if name == "isinf" else condition)
        return applied(name, *values) if name in _OPS else function(*arguments)

    return follow


class _Builtin(type):
    """The class of what stands, in a module's globals, for a builtin class that could not yield a stand-in."""

    real: Any

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.real)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.real

    def __hash__(cls) -> int:
        return hash(cls.real)

    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        if len(arguments) != 1 or options:
            return cls.real(*arguments, **options)
        if cls.real is type:
            kind = arguments[0].kind if type(arguments[0]) is Scalar else type(arguments[0])
            kind = getattr(kind, "stands_for", kind)
            return sys._getframe(1).f_globals.get(kind.__name__, kind) if kind in (int, float) else kind
        value = _as_number(arguments[0])
        if type(value) is not Scalar:
            return cls.real(value)
        return _as_float(value) if cls.real is float else value if value.kind is int else applied("trunc", value)


BUILTIN_CLASSES = {real.__name__: _Builtin(real.__name__, (), {"real": real}) for real in (float, int, type)}


def unpatched(value: Any) -> Any:
    """For `dtype=float`."""
    return value.real if type(value) is _Builtin else value


def _extreme(builtin: Callable[..., Any], beats: str) -> Callable[..., Any]:
    def extreme(*arguments: Any, **options: Any) -> Any:
        if options or Scalar not in map(type, arguments) or not arguments[1:] or not all(map(is_scalar, arguments)):
            return builtin(*arguments, **options)
        best = node_of(arguments[0])
        for other in map(node_of, arguments[1:]):
            best = nodes.where(pointwise(beats, other, best), other, best)
        judge = next(each.judge for each in arguments if type(each) is Scalar)
        return Scalar(best, float if float in map(kind_of, arguments) else int, judge)

    return extreme


@contextlib.contextmanager
def without_branches_in_min_and_max() -> Iterator[None]:
    """Each call of these builtins would otherwise double the number of paths."""
    names = vars(builtins)
    before = {name: names[name] for name in ("min", "max")}
    names.update(min=_extreme(before["min"], "lt"), max=_extreme(before["max"], "gt"))
    try:
        yield
    finally:
        names.update(before)
