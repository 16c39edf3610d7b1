"""What `__torch_function__` is told about a use of a tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def used_name(func: Callable[..., Any]) -> str:
    """The name of the function, or that of the attribute whose getter or setter `func` is."""
    is_accessor = func.__name__ in ("__get__", "__set__")
    return str(getattr(getattr(func, "__self__", None) if is_accessor else func, "__name__", ""))
