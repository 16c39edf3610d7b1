"""Lets a function mode see inside one of PyTorch's Python functions."""

from __future__ import annotations

import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

_CHECKS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")


def run_body(func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Calls it without the check at its top, which would hand the call back to the mode.

    `torch.overrides.redispatch_function` does that too, but only since PyTorch 2.13.
    """
    names = {**func.__globals__, **dict.fromkeys(_CHECKS, lambda *_: False)}
    body = types.FunctionType(func.__code__, names, func.__name__, func.__defaults__, func.__closure__)
    body.__kwdefaults__ = func.__kwdefaults__
    return body(*args, **kwargs)
