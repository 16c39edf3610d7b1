"""The state of PyTorch that a call depends on, besides its arguments."""

from __future__ import annotations

import contextlib
import sys
import traceback
import types
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils import _device, checkpoint

# The recorder and the fake mode.
_DISPATCH_MODES = 2


class Unlogged(Exception):
    """A call may depend on more than a log would hold."""


def present_modes() -> tuple[object, ...]:
    """It is called inside the trace's own function mode."""
    device = _device.CURRENT_DEVICE
    if (
        torch._C._len_torch_function_stack() != (device is not None)
        or torch._C._len_torch_dispatch_stack() != _DISPATCH_MODES
        or torch._C._functorch.peek_interpreter_stack() is not None
        or forward_ad._current_level >= 0
        or not torch._C._is_fwd_grad_enabled()
        or torch.is_autocast_enabled("cuda")
    ):
        raise Unlogged
    return (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu") and (torch.get_autocast_dtype("cpu"), torch.is_autocast_cache_enabled()),
        torch.get_default_dtype(),
        device,
        torch._C._get_flash_sdp_enabled(),
        torch._C._get_math_sdp_allow_fp16_bf16_reduction(),
        torch._C._get_mkldnn_enabled(),
        torch._C._get_deterministic_algorithms(),
        torch.is_anomaly_enabled(),
    )


def present_region() -> Any:
    """The hook that packs saved tensors, if any. Each region of activation checkpointing has its own."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return None if hooks is None else hooks[0]


def _closure_of(function: Any) -> dict[str, Any]:
    if type(function) is not types.FunctionType or function.__code__.co_filename != checkpoint.__file__:
        raise Unlogged
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    return {
        name: cells[name].cell_contents for name in cells.keys() & {"frame", "preserve_rng_state", "recompute_context"}
    }


def settings_of(region: Any) -> tuple[object, ...]:
    """How the present region recomputes. A log has no others than plain ones, and none inside another."""
    frame = _closure_of(region).get("frame")
    given = _closure_of(getattr(frame, "recompute_fn", None))
    codes = (each.f_code for each, _ in traceback.walk_stack(sys._getframe()))
    depth = sum(code.co_name == "checkpoint" and code.co_filename == checkpoint.__file__ for code in codes)
    if frame is None or depth != 1 or type(given.get("recompute_context")) is not contextlib.nullcontext:
        raise Unlogged
    return given["preserve_rng_state"], frame.early_stop
