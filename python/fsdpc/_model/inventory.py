"""Lists a model's parameters and buffers, with their tied names and their blocks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

from ..errors import CaptureError
from .adapters import adapter_starts
from .hugging_face import Parts, configuration_files, stored_parts
from .released import ReleasedParameter
from .shared_memory import overlapping
from .state_keys import WRAPPED, as_pretrained, state_keys, without
from .tables import marked_tables


@dataclass
class Entry:
    """One tensor of the model. Tied parameters are one entry with several names.

    Names are the keys of the model's own state dict. `paths` are the attributes that lead to the tensor, which differ
    from them under a module that renames its keys, as `checkpoint_wrapper` does.
    """

    names: list[str]
    tensor: torch.Tensor
    # The frozen model that it belongs to, if any. Its names then start with that and a slash.
    frozen_model: str = ""
    paths: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def is_trainable(self) -> bool:
        with torch._C.DisableTorchFunction():
            return self.tensor.requires_grad

    @property
    def hooks(self) -> list[Callable[..., object]]:
        """What the user registered to change this tensor's gradient."""
        with torch._C.DisableTorchFunctionSubclass():
            return list((self.tensor._backward_hooks or {}).values())


def _entries(named: Iterable[tuple[str, str, torch.Tensor]]) -> list[Entry]:
    """From (model, path, tensor). What several models share belongs to the first."""
    entries: dict[int, Entry] = {}
    for model, path, tensor in named:
        entry = entries.setdefault(id(tensor), Entry([], tensor, model))
        if entry.frozen_model == model:
            entry.paths.append(path)
            entry.names.append(_qualified(model, without(WRAPPED, path)))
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


def refuse_torchscript(value: object, label: str) -> None:
    """TorchScript keeps a module's parameters and attributes in C++, where neither a trace nor a guard reaches them."""
    if issubclass(type(value), torch.jit.ScriptModule):
        raise CaptureError(
            f"{f'{label!r}' if label else 'the model'} is a TorchScript module; use it as it was before scripting"
        )


def _check_plain(entry: Entry) -> None:
    tensor = entry.tensor
    if isinstance(tensor, ReleasedParameter):
        raise CaptureError(f"'{entry.name}' already belongs to a Trainer; build the model anew")
    if type(tensor).__module__.startswith("bitsandbytes."):
        raise CaptureError(
            f"'{entry.name}' belongs to a layer of bitsandbytes. Build the model on meta with from_config, and pass "
            'weights= with quantize_frozen="nf4" or "int8"; the files may be quantised already'
        )
    if type(tensor) not in (nn.Parameter, torch.Tensor) or tensor.layout != torch.strided:
        raise CaptureError(
            f"'{entry.name}' is a {type(tensor).__name__} with layout {tensor.layout}; "
            "only plain dense tensors can be sharded"
        )
    if tensor._post_accumulate_grad_hooks:
        raise CaptureError(f"'{entry.name}' has a post-accumulate hook, which would never run")
    if tensor.device.type not in ("cpu", "cuda", "meta"):
        raise CaptureError(f"'{entry.name}' is on {tensor.device}; the model must be on the CPU, a CUDA GPU or meta")


def _have_same_values(one: torch.Tensor, other: torch.Tensor) -> bool:
    """As the copies do that `Module.to` makes of a shared buffer. The fake tensors of a trace have no values."""
    are_real = all(type(each) is torch.Tensor and not each.is_meta for each in (one, other))
    return are_real and one.device == other.device and torch.equal(one, other)


def _sharing_refusal(changing: str, other: str, is_buffer: bool) -> CaptureError:
    if is_buffer:
        return CaptureError(
            f"the step changes the buffer '{changing}', and '{other}' and it share memory, which sharding would part. "
            "Keep one of them and take the view in forward, or give each its own memory with .clone()"
        )
    return CaptureError(
        f"'{changing}' is trained, and '{other}' and it share memory, which sharding would part. Keep one Parameter, "
        "and assign it to both or take the view in forward, as in F.linear(x, weight.t()). Or untie them: give each "
        "its own memory with .clone(), or set ensure_weight_tying=False where PEFT has tied LoRA factors"
    )


class Inventory:
    """Without `loads_files`, it does not ask transformers how files name the tensors, which is slow."""

    def __init__(
        self, model: nn.Module, frozen: Mapping[str, nn.Module] | None = None, loads_files: bool = True
    ) -> None:
        frozen = {} if frozen is None else frozen
        _check_models(model, frozen)
        self.model = model
        # The trained one has no name.
        self.models = {"": model, **frozen}
        for path, module in self.modules():
            refuse_torchscript(module, path)
        self.parameters = self._list(nn.Module.named_parameters)
        self.buffers = self._list(nn.Module.named_buffers)
        for entry in self.parameters + self.buffers:
            _check_plain(entry)
        # By key: the modules of the trained model that have extra state.
        self.extra_state: dict[str, nn.Module] = {}
        self._stored_names: set[str] = set()
        # The keys of the trained model's state dict, in its order.
        self.state_keys = self._name_by_keys("")
        for name in frozen:
            self._name_by_keys(name)
        self.tables = marked_tables(self.modules(), {id(entry.tensor): entry.name for entry in self.parameters})
        entries = self.parameters + self.buffers
        for name, count in Counter(name for entry in entries for name in entry.names).items():
            if count > 1:
                raise CaptureError(f"a state dict hook gives the key '{name}' to a tensor, and another has that name")
        self.overlaps = overlapping([(entry.name, entry.tensor) for entry in entries])
        self.written_buffers: set[str] = set()
        self.adapters = adapter_starts(list(self.models.values()), {id(e.tensor): e.name for e in entries})
        self.attachments = configuration_files(model)
        self.sources = self._sources() if loads_files else {}

    def _list(self, named: Callable[..., Iterable[tuple[str, torch.Tensor]]]) -> list[Entry]:
        models = self.models.items()
        return _entries((model, *pair) for model, module in models for pair in named(module, remove_duplicate=False))

    def _name_by_keys(self, model: str) -> list[str]:
        """Gives a model's entries the keys of its state dict as their names, and returns all of those keys."""
        entries = {path: e for e in self.parameters + self.buffers if e.frozen_model == model for path in e.paths}
        found = state_keys(self.models[model], {path: entry.tensor for path, entry in entries.items()})
        keys_of: dict[str, list[str]] = {}
        for key, source in found.items():
            if isinstance(source, str):
                keys_of.setdefault(entries[source].paths[0], []).append(_qualified(model, key))
            elif not model and source is not None:
                self.extra_state[key] = source
            elif not model:
                raise CaptureError(
                    f"the state dict's key '{key}' is no parameter, buffer or extra state; register it as a buffer, "
                    "or return it from get_extra_state"
                )
        for path, entry in entries.items():
            keys = keys_of.get(path, [])
            entry.names = list(dict.fromkeys(entry.names)) if set(keys) <= set(entry.names) else keys
            self._stored_names.update(keys)
        return list(found)

    def _sources(self) -> dict[str, Parts]:
        """Name -> the other keys under which files may hold the tensor, each with the element that it starts at."""
        parts = {
            _qualified(n, name): [(_qualified(n, key), start) for key, start in found]
            for n, m in self.models.items()
            for name, found in stored_parts(m).items()
        }
        sources = {}
        for entry in self.stored():
            key = entry.name.removeprefix(_qualified(entry.frozen_model, ""))
            if found := next(filter(None, map(parts.get, entry.names)), None):
                sources[entry.name] = found
            elif as_pretrained(key) != key:
                sources[entry.name] = [(_qualified(entry.frozen_model, as_pretrained(key)), 0)]
        stored = {entry.name for entry in self.stored()}
        for start in self.adapters:
            # Files that lack PEFT's copy of a tensor give it the original's values.
            if start.is_copy and stored.issuperset([*start.tensors, *start.bases]):
                sources[start.tensors[0]] = sources.get(start.bases[0], [(start.bases[0], 0)])
        return sources

    def note_changes(self, trained: Collection[str], written_buffers: Collection[str]) -> None:
        """Refuses a step that changes a tensor whose memory another one shares. Those that never change may."""
        for pair in self.overlaps:
            for one, other in (pair, pair[::-1]):
                if one.name in trained or one.name in written_buffers:
                    raise _sharing_refusal(one.name, other.name, one.name in written_buffers)
        self.written_buffers.update(written_buffers)

    def sharing_memory(self) -> set[str]:
        return {view.name for pair in self.overlaps for view in pair}

    def modules(self) -> list[tuple[str, nn.Module]]:
        """Those of all the models, each once, with its path."""
        seen: set[nn.Module] = set()
        return [
            (_qualified(n, path), each) for n, model in self.models.items() for path, each in model.named_modules(seen)
        ]

    def places_of(self, entry: Entry) -> list[tuple[nn.Module, str]]:
        """The module and the attribute behind each of the entry's paths."""
        splits = (path.rpartition(".") for path in entry.paths)
        return [(self.models[entry.frozen_model].get_submodule(path), key) for path, _, key in splits]

    def block_of(self, entry: Entry) -> str:
        """The outermost child of a module list that holds the parameter, or "" for the root."""
        blocks = {self._block_of_path(entry.frozen_model, path) for path in entry.paths}
        return blocks.pop() if len(blocks) == 1 else ""

    def _block_of_path(self, model: str, whole: str) -> str:
        path = whole.split(".")[:-1]
        for depth in range(len(path)):
            parent = self.models[model].get_submodule(".".join(path[:depth]))
            if isinstance(parent, nn.ModuleList | nn.Sequential):
                return _qualified(model, ".".join(path[: depth + 1]))
        return ""

    def current_buffer(self, entry: Entry) -> torch.Tensor:
        """The tensor now registered under the buffer's name; a step may assign another."""
        first, *others = (module.get_buffer(key) for module, key in self.places_of(entry))
        for path, other in zip(entry.paths[1:], others, strict=True):
            if other is not first and not _have_same_values(first, other):
                raise CaptureError(
                    f"'{entry.paths[0]}' and '{path}' were one buffer, and a new tensor has been assigned to one of "
                    "them; register a .clone() for each, or change the buffer in place"
                )
        return first

    def replace_buffer(self, entry: Entry, new: torch.Tensor) -> None:
        """In every module that has it."""
        for _, module in self.modules() if new is not entry.tensor else ():
            module._buffers.update({key: new for key, tensor in module._buffers.items() if tensor is entry.tensor})
        entry.tensor = new

    def refresh_buffers(self) -> None:
        """Follows buffers that the user assigned anew."""
        for entry in self.buffers:
            entry.tensor = self.current_buffer(entry)
            _check_plain(entry)
            for module, key in self.places_of(entry) if len(entry.paths) > 1 else ():
                module._buffers[key] = entry.tensor

    def stored(self) -> list[Entry]:
        """What weights files hold: the parameters, and the buffers that are part of a state dict."""
        return self.parameters + [entry for entry in self.buffers if self._stored_names.intersection(entry.names)]

    def saved(self) -> list[Entry]:
        """Those of them that are the trained model's."""
        return [entry for entry in self.stored() if not entry.frozen_model]


class ModuleInventory(Inventory):
    """For tracing a part of a model. Its names are paths, and its tensors may be of any kind."""

    def __init__(self, module: nn.Module) -> None:
        self.model, self.models = module, {"": module}
        self.parameters = self._list(nn.Module.named_parameters)
        self.buffers = self._list(nn.Module.named_buffers)
