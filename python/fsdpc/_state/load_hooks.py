"""Finds the `load_state_dict` hooks that compute. The runtime reads weights files by itself, and cannot run them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _IncompatibleKeys
from torch.utils._python_dispatch import TorchDispatchMode

from .._capture.sandbox import Sandbox
from ..errors import StateError


class _Computes(BaseException):
    """No `except Exception` of a hook's stops it."""


class _WithoutOperators(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten.detach.default:
            raise _Computes
        return func(*args)


def _computes(call: Callable[..., object], *arguments: object) -> bool:
    try:
        with contextlib.suppress(Exception), _WithoutOperators():  # type: ignore[no-untyped-call]
            call(*arguments)
    except _Computes:
        return True
    return False


def check_load_hooks(model: nn.Module, where: str) -> None:
    """Hooks that only rename, drop or report keys pass."""
    for path, module in model.named_modules():
        before, after = module._load_state_dict_pre_hooks.values(), module._load_state_dict_post_hooks.values()
        if not before and not after:
            continue
        state = module.state_dict(keep_vars=True)
        with Sandbox([(path, module)], {}):
            is_refused = any(_computes(hook, dict(state), "", {}, True, [], [], []) for hook in before)
            is_refused |= any(_computes(hook, module, _IncompatibleKeys([], [])) for hook in after)
        if is_refused:
            raise StateError(
                f"{f'the module {path!r}' if path else 'the model'} has a load_state_dict hook that computes, which "
                f"weights= cannot run; load {where} with load_state_dict on rank 0 instead"
            )
