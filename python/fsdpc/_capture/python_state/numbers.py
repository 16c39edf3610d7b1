"""Stand-ins for Python numbers, which record what is computed from them and what is decided by them."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import BuiltinFunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..graph import Origin
from .bytecode import is_watched
from .holders import is_number


@dataclass(frozen=True)
class Variable:
    name: str


@dataclass(frozen=True, eq=False)
class Apply:
    function: Callable[..., Any]
    # Each is a variable, another application or a constant.
    arguments: tuple[Any, ...]


def evaluate(expression: Any, values: Mapping[str, Any]) -> Any:
    if type(expression) is Apply:
        return expression.function(*(evaluate(each, values) for each in expression.arguments))
    return values[expression.name] if type(expression) is Variable else expression


def leaves_of(expression: Any) -> Iterator[Any]:
    """Its variables and constants."""
    if type(expression) is Apply:
        for argument in expression.arguments:
            yield from leaves_of(argument)
    else:
        yield expression


def spelled(expression: Any) -> str:
    if type(expression) is Apply:
        return f"{expression.function.__name__}({', '.join(map(spelled, expression.arguments))})"
    return expression.name if type(expression) is Variable else repr(expression)


@dataclass(frozen=True)
class Condition:
    """A trace holds only while `expression` gives `outcome`, which is a truth value or a number that was used as is."""

    expression: Any
    outcome: Any
    origin: Origin


def user_line() -> Origin:
    """The innermost line of the model's own code that is running."""
    frame = sys._getframe(1)
    while frame.f_back is not None and (
        not is_watched(module := frame.f_globals.get("__name__")) or str(module).startswith("torch.")
    ):
        frame = frame.f_back
    return Origin("", frame.f_code.co_filename, frame.f_lineno)


class Number:
    """Passes `isinstance` as its value would, but is no subclass: C code could read one of those unnoticed."""

    __slots__ = ("_conditions", "expression", "value")

    def __init__(self, expression: Any, value: Any, conditions: list[Condition]) -> None:
        self.expression, self.value, self._conditions = expression, value, conditions

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def fixed(self) -> Any:
        """The value, on which the trace depends from now on."""
        self._conditions.append(Condition(self.expression, self.value, user_line()))
        return self.value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.value, name):
            raise AttributeError(f"'{type(self.value).__name__}' object has no attribute '{name}'")
        return getattr(self.fixed(), name)

    def __deepcopy__(self, _: object) -> Number:
        return self

    def __reduce_ex__(self, _: object) -> Any:
        return type(self.value), (self.fixed(),)

    def __array_ufunc__(self, function: Any, method: str, *arguments: Any, **options: Any) -> Any:
        if method == "__call__" and not options:
            return applied(function, *arguments)
        return getattr(function, method)(*map(fixed, arguments), **options)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        args, kwargs = with_values((args, kwargs or {}))
        return func(*args, **(kwargs or {}))


def fixed(value: Any) -> Any:
    return value.fixed() if type(value) is Number else value


class PlainNumbers(TorchFunctionMode):
    """Gives PyTorch's functions the values of stand-ins."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        args, kwargs = with_values((args, kwargs or {}))
        return func(*args, **(kwargs or {}))


def with_values(arguments: Any) -> Any:
    """The arguments of a call, without stand-ins."""
    if type(arguments) in (tuple, list):
        return type(arguments)(map(with_values, arguments))
    if type(arguments) is dict:
        return {key: with_values(value) for key, value in arguments.items()}
    if type(arguments) is slice:
        return slice(*with_values((arguments.start, arguments.stop, arguments.step)))
    return float if arguments is FollowingFloat else fixed(arguments)


def applied(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a pure function. A number that it gives is a stand-in again, and any other result becomes a condition."""
    numbers = [each for each in arguments if type(each) is Number]
    if not numbers or not all(type(each) in (Number, bool, type(None)) or is_number(each) for each in arguments):
        return function(*map(fixed, arguments))
    value = function(*(each.value if type(each) is Number else each for each in arguments))
    expression = Apply(function, tuple(each.expression if type(each) is Number else each for each in arguments))
    result = Number(expression, value, numbers[0]._conditions)
    return result if is_number(value) else result.fixed()


def _method(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: Number, *others: Any) -> Any:
        if any(isinstance(other, torch.Tensor) for other in others):
            return NotImplemented
        return applied(function, *others, self) if is_reflected else applied(function, self, *others)

    return method


def _conversion(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *options: fixed(applied(function, self, *options))


for _name in "add sub mul truediv floordiv mod pow lshift rshift and or xor".split():  # noqa: SIM905
    setattr(Number, f"__{_name}__", _method(getattr(operator, f"__{_name}__")))
    setattr(Number, f"__r{_name}__", _method(getattr(operator, f"__{_name}__"), is_reflected=True))
for _name in "lt le gt ge eq ne neg pos abs invert".split():  # noqa: SIM905
    setattr(Number, f"__{_name}__", _method(getattr(operator, _name)))
for _function in (round, divmod, math.floor, math.ceil, math.trunc):
    setattr(Number, f"__{_function.__name__}__", _method(_function))
for _convert in (bool, int, float, complex, hash, str, repr, format, operator.index):
    setattr(Number, f"__{_convert.__name__}__", _conversion(_convert))


class _AsFloat(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, float)

    def __call__(cls, *arguments: Any) -> Any:
        return applied(float, *arguments)


class FollowingFloat(metaclass=_AsFloat):
    """Stands for the builtin `float`, which could not return a stand-in."""


def is_math_function(value: object) -> bool:
    return type(value) is BuiltinFunctionType and value.__self__ is math


def following_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of `math` that keeps a stand-in a stand-in."""

    def follow(*arguments: Any, **options: Any) -> Any:
        return function(*arguments, **options) if options else applied(function, *arguments)

    return follow
