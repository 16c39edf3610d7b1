"""Has activation checkpointing around a module recompute it in the way that it first ran: compiled, or in PyTorch."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import torch

from .._compile.call_programs import Choice

# By the frame of a checkpoint, the choices of the calls in it; and by the hook of a recomputation, those that remain.
_chosen: weakref.WeakKeyDictionary[object, list[Choice | None]] = weakref.WeakKeyDictionary()
_remaining: weakref.WeakKeyDictionary[object, Iterator[Choice | None]] = weakref.WeakKeyDictionary()


def saved_tensor_hooks() -> Any:
    """The pair that is in force, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def _from_hook(name: str) -> Any:
    """A variable of the closure of the checkpoint's pack hook, which is all that identifies a checkpoint."""
    hooks = saved_tensor_hooks()
    pack = hooks and getattr(hooks[0], "__wrapped__", hooks[0])
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint" or name not in pack.__code__.co_freevars:
        return None
    return pack.__closure__[pack.__code__.co_freevars.index(name)].cell_contents


def remember(choice: Choice | None) -> None:
    if (frame := _from_hook("frame")) is not None:
        _chosen.setdefault(frame, []).append(choice)


def recall() -> Choice | None:
    """For the next call of the recomputation that is running, if one is."""
    frame = _from_hook("target_frame_ref")
    if frame is None or frame() not in _chosen:
        return None
    return next(_remaining.setdefault(saved_tensor_hooks()[0], iter(_chosen[frame()])), None)
