"""Lists a model's parameters and buffers, with their tied names and their blocks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from .._released import ReleasedParameter
from ..errors import CaptureError
from .hugging_face import configuration_files, stored_parts


@dataclass
class Entry:
    """One tensor of the model. Tied parameters are one entry with several names."""

    names: list[str]
    tensor: torch.Tensor
    # The frozen model that it belongs to, if any. Its names then start with that and a slash.
    frozen_model: str = ""

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def hooks(self) -> list[Callable[..., object]]:
        """What the user registered to change this tensor's gradient."""
        with torch._C.DisableTorchFunctionSubclass():
            return list((self.tensor._backward_hooks or {}).values())


def _entries(named: Iterable[tuple[str, str, torch.Tensor]]) -> list[Entry]:
    """From (model, name, tensor). What several models share belongs to the first."""
    entries: dict[int, Entry] = {}
    for model, name, tensor in named:
        entry = entries.setdefault(id(tensor), Entry([], tensor, model))
        if entry.frozen_model == model:
            entry.names.append(_qualified(model, name))
    return list(entries.values())


def _qualified(model: str, name: str) -> str:
    return f"{model}/{name}" if model else name


def _check_models(model: object, frozen: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be an nn.Module, not a {type(model).__name__}")
    if not isinstance(frozen, Mapping):
        raise TypeError(f"frozen must be a mapping from names to modules, not a {type(frozen).__name__}")
    for name, module in frozen.items():
        if not isinstance(name, str) or not name.isidentifier() or name == "model":
            raise ValueError(f"a frozen model's name must be an identifier other than 'model', not {name!r}")
        if not isinstance(module, nn.Module):
            raise TypeError(f"frozen['{name}'] must be an nn.Module, not a {type(module).__name__}")
        if module is model:
            raise ValueError(f"frozen['{name}'] is the trained model itself; pass a copy of it")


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
    if tensor.device.type not in ("cpu", "cuda", "meta"):
        raise CaptureError(f"'{entry.name}' is on {tensor.device}; the model must be on the CPU, a CUDA GPU or meta")


def _check_disjoint(parameters: list[Entry]) -> None:
    """Two parameters over the same memory would silently part once sharded."""
    dense = [e for e in parameters if e.tensor.numel() and e.tensor.is_contiguous() and not e.tensor.is_meta]
    dense.sort(key=lambda entry: entry.tensor.data_ptr())
    for first, second in itertools.pairwise(dense):
        if first.tensor.data_ptr() + first.tensor.nbytes > second.tensor.data_ptr():
            raise CaptureError(
                f"'{first.name}' and '{second.name}' are different parameters that share memory; "
                "tie them by assigning one Parameter to both"
            )


class Inventory:
    def __init__(self, model: nn.Module, frozen: Mapping[str, nn.Module] | None = None) -> None:
        frozen = {} if frozen is None else frozen
        _check_models(model, frozen)
        self.model = model
        # The trained one has no name.
        self.models = {"": model, **frozen}
        self.parameters = self._list(nn.Module.named_parameters)
        self.buffers = self._list(nn.Module.named_buffers)
        for entry in self.parameters + self.buffers:
            _check_plain(entry)
        _check_disjoint(self.parameters)
        self.state_keys = self._state_keys()
        self._stored_keys = {*self.state_keys, *(_qualified(n, k) for n, m in frozen.items() for k in m.state_dict())}
        self.attachments = configuration_files(model)
        parts = {
            _qualified(n, name): [(_qualified(n, key), start) for key, start in found]
            for n, m in self.models.items()
            for name, found in stored_parts(m).items()
        }
        # Name -> the other keys under which files may hold the tensor, each with the element that it starts at.
        self.sources = {
            e.name: found for e in self.stored() if (found := next(filter(None, map(parts.get, e.names)), None))
        }

    def _list(self, named: Callable[..., Iterable[tuple[str, torch.Tensor]]]) -> list[Entry]:
        models = self.models.items()
        return _entries((model, *pair) for model, module in models for pair in named(module, remove_duplicate=False))

    def _state_keys(self) -> list[str]:
        """The keys of the model's state dict, in its order."""
        known = {name for entry in self.parameters + self.buffers for name in entry.names}
        keys = list(self.model.state_dict(keep_vars=True))
        for key in keys:
            if key not in known:
                raise CaptureError(f"the state dict's key '{key}' is neither a parameter nor a buffer")
        return keys

    def modules(self) -> list[tuple[str, nn.Module]]:
        """Those of all the models, each once, with its path."""
        seen: set[nn.Module] = set()
        return [
            (_qualified(n, path), each) for n, model in self.models.items() for path, each in model.named_modules(seen)
        ]

    def places_of(self, entry: Entry) -> list[tuple[nn.Module, str]]:
        """The module and the attribute behind each of the entry's names."""
        splits = (name.removeprefix(_qualified(entry.frozen_model, "")).rpartition(".") for name in entry.names)
        return [(self.models[entry.frozen_model].get_submodule(path), key) for path, _, key in splits]

    def block_of(self, entry: Entry) -> str:
        """The outermost child of a module list that holds the parameter, or "" for the root."""
        blocks = {self._block_of_name(entry.frozen_model, name) for name in entry.names}
        return blocks.pop() if len(blocks) == 1 else ""

    def _block_of_name(self, model: str, name: str) -> str:
        path = name.removeprefix(_qualified(model, "")).split(".")[:-1]
        for depth in range(len(path)):
            parent = self.models[model].get_submodule(".".join(path[:depth]))
            if isinstance(parent, nn.ModuleList | nn.Sequential):
                return _qualified(model, ".".join(path[: depth + 1]))
        return ""

    def current_buffer(self, entry: Entry) -> torch.Tensor:
        """The tensor now registered under the buffer's name; a step may assign another."""
        module, key = self.places_of(entry)[0]
        return module.get_buffer(key)

    def replace_buffer(self, entry: Entry, new: torch.Tensor) -> None:
        """In every module that has it."""
        for _, module in self.modules() if new is not entry.tensor else ():
            module._buffers.update({key: new for key, tensor in module._buffers.items() if tensor is entry.tensor})
        entry.tensor = new

    def refresh_buffers(self) -> None:
        """Follows buffers that the user assigned anew, and makes each one contiguous."""
        for entry in self.buffers:
            entry.tensor = self.current_buffer(entry)
            _check_plain(entry)
            if not entry.tensor.is_contiguous():
                entry.tensor.data = entry.tensor.contiguous()

    def stored(self) -> list[Entry]:
        """What weights files hold: the parameters, and the buffers that are part of a state dict."""
        return self.parameters + [entry for entry in self.buffers if self._stored_keys.intersection(entry.names)]

    def saved(self) -> list[Entry]:
        """Those of them that are the trained model's."""
        return [entry for entry in self.stored() if not entry.frozen_model]
