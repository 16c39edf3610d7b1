"""Finds the line of the optimizer's own code that is running."""

from __future__ import annotations

import contextlib
import dis
import functools
import itertools
import os
import sys
import traceback
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any

import torch

from ..graph import Origin
from ..origins import portable_path

_TORCH = os.path.dirname(torch.__file__) + os.sep
_CAPTURE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_OPTIM = os.path.join(_TORCH, "optim", "")


@functools.cache
def _is_machinery(file: str) -> bool:
    is_optimizer = file.startswith(_OPTIM) and file != _OPTIM + "optimizer.py"
    return file.startswith((_TORCH, _CAPTURE, contextlib.__file__)) and not is_optimizer


def _innermost(frames: Iterable[tuple[FrameType, int]]) -> Origin:
    for frame, line in frames:
        if frame.f_code is call_traced.__code__:
            break
        if not _is_machinery(frame.f_code.co_filename):
            return Origin("", frame.f_code.co_filename, line)
    return Origin()


def call_traced(function: functools.partial[object]) -> object:
    """Lines outside this call are no part of the update."""
    return function()


def running_line() -> Origin:
    return _innermost(traceback.walk_stack(sys._getframe()))


@functools.lru_cache(maxsize=1024)
def _tried_ranges(code: CodeType) -> list[range]:
    """The offsets from which an exception goes to an `except` clause, and not to a `with` or a `finally`."""
    bytecode: Any = dis.Bytecode(code)
    instructions = list(bytecode)
    handlers = set()
    for at, each in enumerate(instructions):
        following = itertools.takewhile(lambda later: later.opname != "RERAISE", instructions[at + 1 :])
        names = [later.opname for later in following] if each.opname == "PUSH_EXC_INFO" else []
        if names and names[0] != "WITH_EXCEPT_START" and (names[0] == "POP_TOP" or "CHECK_EXC_MATCH" in names):
            handlers.add(each.offset)
    return [range(entry.start, entry.end) for entry in bytecode.exception_entries if entry.target in handlers]


def is_in_try() -> bool:
    """Whether the optimizer's code may catch an exception that is raised now."""
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code is not call_traced.__code__:
        ranges = () if _is_machinery(frame.f_code.co_filename) else _tried_ranges(frame.f_code)
        if any(frame.f_lasti in each for each in ranges):
            return True
        frame = frame.f_back
    return False


def line_of(error: BaseException) -> Origin:
    return _innermost(reversed(list(traceback.walk_tb(error.__traceback__))))


def spelled(origin: Origin) -> str:
    """It names no local folder, since it may become part of a program."""
    return f"{portable_path(origin.file)}:{origin.line}" if origin.file else "the optimizer"
