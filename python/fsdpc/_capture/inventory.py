"""Lists a model's parameters and buffers, with their tied names and their blocks."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .._released import ReleasedParameter
from ..errors import CaptureError


@dataclass
class Entry:
    """One tensor of the model. Tied parameters are one entry with several names."""

    names: list[str]
    tensor: torch.Tensor

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def hooks(self) -> list[Callable[..., object]]:
        """What the user registered to change this tensor's gradient."""
        with torch._C.DisableTorchFunctionSubclass():
            return list((self.tensor._backward_hooks or {}).values())


def _entries(named: Iterable[tuple[str, torch.Tensor]]) -> list[Entry]:
    entries: dict[int, Entry] = {}
    for name, tensor in named:
        entries.setdefault(id(tensor), Entry([], tensor)).names.append(name)
    return list(entries.values())


def _check_plain(entry: Entry) -> None:
    tensor = entry.tensor
    if isinstance(tensor, ReleasedParameter):
        raise CaptureError(f"'{entry.name}' already belongs to a Trainer; build the model anew")
    if type(tensor) not in (nn.Parameter, torch.Tensor) or tensor.layout != torch.strided:
        raise CaptureError(
            f"'{entry.name}' is a {type(tensor).__name__} with layout {tensor.layout}; "
            "only plain dense tensors can be sharded"
        )
    if tensor._post_accumulate_grad_hooks:
        raise CaptureError(f"'{entry.name}' has a post-accumulate hook, which would never run")
    if tensor.device.type != "cpu":
        raise CaptureError(f"'{entry.name}' is on {tensor.device}; the model must be on the CPU")


def _check_disjoint(parameters: list[Entry]) -> None:
    """Two parameters over the same memory would silently part once sharded."""
    dense = [e for e in parameters if e.tensor.numel() and e.tensor.is_contiguous()]
    dense.sort(key=lambda entry: entry.tensor.data_ptr())
    for first, second in itertools.pairwise(dense):
        if first.tensor.data_ptr() + first.tensor.nbytes > second.tensor.data_ptr():
            raise CaptureError(
                f"'{first.name}' and '{second.name}' are different parameters that share memory; "
                "tie them by assigning one Parameter to both"
            )


def _configuration_files(model: Any) -> dict[str, str]:
    """What `from_pretrained` needs beside the weights, if this is a Hugging Face model."""
    if not all(hasattr(type(model), name) for name in ("config_class", "save_pretrained")):
        return {}
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    files = {"config.json": config.to_json_string()}
    if getattr(model, "generation_config", None) is not None:
        files["generation_config.json"] = model.generation_config.to_json_string()
    return files


class Inventory:
    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"the model must be an nn.Module, not a {type(model).__name__}")
        self.model = model
        self.parameters = _entries(model.named_parameters(remove_duplicate=False))
        self.buffers = _entries(model.named_buffers(remove_duplicate=False))
        for entry in self.parameters + self.buffers:
            _check_plain(entry)
        _check_disjoint(self.parameters)
        self.state_keys = self._state_keys()
        self.attachments = _configuration_files(model)

    def _state_keys(self) -> list[str]:
        """The keys of the model's state dict, in its order."""
        known = {name for entry in self.parameters + self.buffers for name in entry.names}
        keys = list(self.model.state_dict(keep_vars=True))
        for key in keys:
            if key not in known:
                raise CaptureError(f"the state dict's key '{key}' is neither a parameter nor a buffer")
        return keys

    def block_of(self, entry: Entry) -> str:
        """The outermost child of a module list that holds the parameter, or "" for the root."""
        blocks = {self._block_of_name(name) for name in entry.names}
        return blocks.pop() if len(blocks) == 1 else ""

    def _block_of_name(self, name: str) -> str:
        path = name.split(".")[:-1]
        for depth in range(len(path)):
            parent = self.model.get_submodule(".".join(path[:depth]))
            if isinstance(parent, nn.ModuleList | nn.Sequential):
                return ".".join(path[: depth + 1])
        return ""

    def current_buffer(self, entry: Entry) -> torch.Tensor:
        """The tensor now registered under the buffer's name; a step may assign another."""
        return self.model.get_buffer(entry.name)

    def refresh_buffers(self) -> None:
        """Follows buffers that the user assigned anew, and makes each one contiguous."""
        for entry in self.buffers:
            entry.tensor = self.current_buffer(entry)
            _check_plain(entry)
            if not entry.tensor.is_contiguous():
                entry.tensor.data = entry.tensor.contiguous()

    def saved(self) -> list[Entry]:
        """The parameters, and the buffers that are part of the state dict."""
        keys = set(self.state_keys)
        return self.parameters + [entry for entry in self.buffers if keys.intersection(entry.names)]
