"""Finds what stands behind each key of a module's state dict, however its hooks rename them."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from unittest import mock

import torch
from torch import Tensor, nn

EXTRA_STATE = "_extra_state"
# The attribute under which PyTorch's activation wrappers keep their module. State dicts leave it out.
WRAPPED = "_checkpoint_wrapped_module"
_WRAPPERS = ("_orig_mod", "base_layer", "original_module", "token_adapter")


def without(part: str, path: str) -> str:
    return ".".join(each for each in path.split(".") if each != part)


def as_pretrained(key: str) -> str:
    """A tensor's key from before PEFT or `torch.compile` moved its module down into a wrapper."""
    return ".".join(each for each in key.split(".") if each not in _WRAPPERS)


def _view_of(tensor: Tensor) -> tuple[object, ...]:
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def state_keys(model: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, str | nn.Module | None]:
    """For each key, in order: its tensor's path in `tensors`, or the module whose extra state it is, or None."""
    stateful = {
        without(WRAPPED, f"{path}.{EXTRA_STATE}".lstrip(".")): module
        for path, module in model.named_modules(remove_duplicate=False)
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }
    # Extra state may be any object, so each module gives a marker instead, which can be told from all others.
    markers = {module: torch.empty(0, device="cpu") for module in stateful.values()}
    with contextlib.ExitStack() as stack:
        for module, marker in markers.items():
            stack.enter_context(mock.patch.object(module, "get_extra_state", return_value=marker))
        state = model.state_dict(keep_vars=True)

    by_name: dict[str, str] = {**{without(WRAPPED, path): path for path in tensors}, **{path: path for path in tensors}}
    by_view: dict[tuple[object, ...], str | nn.Module] = {_view_of(tensor): path for path, tensor in tensors.items()}
    by_view.update({_view_of(marker): module for module, marker in markers.items()})

    def source(key: str, value: object) -> str | nn.Module | None:
        view = _view_of(value) if isinstance(value, Tensor) and value.layout == torch.strided else ()
        if key in by_name and _view_of(tensors[by_name[key]]) == view:
            return by_name[key]
        # A hook that copies a value leaves only its key to go by.
        return by_view.get(view, by_name.get(key, stateful.get(key)))

    return {key: source(key, value) for key, value in state.items()}
