"""Has the calls of a Python function go to another for a while, under whatever names the callers know it."""

from __future__ import annotations

import contextlib
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

_MARK = "the replacement"


def _trampoline(free_variables: int, replacement: Callable[..., Any]) -> types.CodeType:
    """A function's code can only be swapped for code that has as many free variables."""
    names = "".join(f"v{number}, " for number in range(free_variables))
    source = (
        f"def outer({names}):\n"
        "    def trampoline(*args, **kwargs):\n"
        f"        lambda: ({names})\n"
        f"        return {_MARK!r}.__call__(*args, **kwargs)\n"
        "    return trampoline\n"
    )
    scope: dict[str, Any] = {}
    exec(compile(source, __file__, "exec"), scope)
    code: types.CodeType = scope["outer"](*range(free_variables)).__code__
    return code.replace(co_consts=tuple(replacement if each == _MARK else each for each in code.co_consts))


def copy_of(function: Any) -> types.FunctionType:
    copy = types.FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    # With code of its own, no search for the functions that have some code finds it.
    copy.__code__ = function.__code__.replace()
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@contextlib.contextmanager
def intercepted(function: Any, replacement: Callable[..., Any]) -> Iterator[None]:
    """Other threads still get the function itself."""
    code, original, thread = function.__code__, copy_of(function), threading.get_ident()

    def choose(*args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

    function.__code__ = _trampoline(len(code.co_freevars), choose)
    try:
        yield
    finally:
        function.__code__ = code
