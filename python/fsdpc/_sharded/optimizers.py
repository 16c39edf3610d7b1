"""Lets an optimizer that was written for whole parameters train shards, and save and load whole state."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import Optimizer

from .tensors import copies_to_save, split


def _members(groups: Iterable[Mapping[str, Any]]) -> list[Any]:
    return [each for group in groups for each in group["params"]]


def _like(parameter: Tensor | None, key: str, value: object) -> object:
    """State of the parameter's shape is split as that is. All ranks hold any other, and a count stays plain."""
    if not isinstance(parameter, DTensor) or not isinstance(value, Tensor) or isinstance(value, DTensor):
        return value
    mesh = parameter.device_mesh
    if value.shape == parameter.shape and key != "step":
        return split(value, mesh, parameter._local_tensor.device)
    return DTensor.from_local(value, mesh, [Replicate()] * mesh.ndim) if value.dim() else value


class _FirstState(dict[str, object]):
    """Takes the state that a parameter's first step makes. In transformers' Adafactor, some of that is plain."""

    def __init__(self, parameter: Tensor) -> None:
        self._parameter = parameter

    def __setitem__(self, key: str, value: object) -> None:
        super().__setitem__(key, _like(self._parameter, key, value))


def _before_step(optimizer: Optimizer, *_: object) -> None:
    optimizer.state.update(
        {each: _FirstState(each) for each in _members(optimizer.param_groups) if each not in optimizer.state}
    )


def _after_step(optimizer: Optimizer, *_: object) -> None:
    for parameter in [each for each, entry in optimizer.state.items() if isinstance(entry, _FirstState)]:
        if entry := optimizer.state.pop(parameter):
            optimizer.state[parameter] = dict(entry)


def _before_load(optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    parameters = dict(zip(_members(state["param_groups"]), _members(optimizer.param_groups), strict=False))
    entries = {n: {k: _like(parameters.get(n), k, v) for k, v in entry.items()} for n, entry in state["state"].items()}
    return {**state, "state": entries}


def split_state(optimizer: Optimizer) -> None:
    """That which it has now, and that which it makes or loads later."""
    if _before_load not in optimizer._optimizer_load_state_dict_pre_hooks.values():
        optimizer.register_load_state_dict_pre_hook(_before_load)
        optimizer.register_step_pre_hook(_before_step)
        optimizer.register_step_post_hook(_after_step)
    for parameter, entry in optimizer.state.items():
        entry.update({key: _like(parameter, key, value) for key, value in entry.items()})


def replace_parameters(optimizer: Optimizer, new: Mapping[Tensor, Tensor]) -> None:
    for group in optimizer.param_groups:
        group["params"][:] = [new.get(each, each) for each in group["params"]]
    for old in [each for each in optimizer.state if each in new]:
        optimizer.state[new[old]] = optimizer.state.pop(old)


def whole_optimizer_state(optimizer: Optimizer, is_writer: bool) -> dict[str, Any]:
    """Collective. The state dict that the optimizer would have under DDP, on meta unless this rank writes it."""
    return copies_to_save(optimizer.state_dict(), is_writer)
