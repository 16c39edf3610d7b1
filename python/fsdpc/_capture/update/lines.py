"""Finds the line of the optimizer's own code that is running."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Iterable
from types import FrameType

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


def line_of(error: BaseException) -> Origin:
    return _innermost(reversed(list(traceback.walk_tb(error.__traceback__))))


def spelled(origin: Origin) -> str:
    """It names no local folder, since it may become part of a program."""
    return f"{portable_path(origin.file)}:{origin.line}" if origin.file else "the optimizer"
