"""Judges whether the files of `weights=` hold a model: what they may lack, and what they may have besides."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from .._model.hugging_face import ignored_keys
from .._model.inventory import Entry, Inventory
from .._model.state_keys import EXTRA_STATE, as_pretrained
from .meta.initialise import listed

# In the order in which the runtime looks into a folder.
_FILE_NAMES = ("model.safetensors", "model.safetensors.index.json", "weights.safetensors")
# What PEFT puts into a name, besides its wrappers. A pattern may leave it out.
_WRAPPING = re.compile(r"(?<![^./])(base_model\.model|modules_to_save\.[^.]+)\.")
# The part of a key before its first block number.
_BLOCK_LIST = re.compile(r"(.*?\.)??(?=\d+\.)")


def _matches(pattern: str, name: str) -> bool:
    """Whether the pattern is that of the name, or of a module above it. A frozen model's needs the slash."""
    return ("/" in pattern) == ("/" in name) and (fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*"))


def _patterns(option: str, given: object) -> list[str]:
    patterns = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else None
    if patterns is None or not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f'{option} must be a list of names or patterns, such as ["classifier"], not {given!r}')
    return patterns


@dataclass(frozen=True)
class Exemptions:
    """`new` has the names of the tensors that files may lack, and `unused` patterns of keys that they may have."""

    new: Sequence[str] = ()
    unused: Sequence[str] = ()

    @staticmethod
    def checked(new_weights: Sequence[str], unused_weights: Sequence[str], inventory: Inventory) -> Exemptions:
        spellings = [
            (spelling, entry.name)
            for entry in (inventory.parameters + inventory.buffers if new_weights else ())
            for name in entry.names
            for spelling in (name, as_pretrained(_WRAPPING.sub("", name)))
        ]
        new: set[str] = set()
        for pattern in _patterns("new_weights", new_weights):
            found = {name for spelling, name in spellings if _matches(pattern, spelling)}
            if not found:
                names = listed([entry.name for entry in reversed(inventory.parameters)])
                raise ValueError(f"new_weights has {pattern!r}, which matches no tensor or module; there are {names}")
            new |= found
        return Exemptions(sorted(new), sorted(_patterns("unused_weights", unused_weights)))


class StoredKeys:
    """The keys of files that the runtime has already opened and checked."""

    def __init__(self, path: bytes) -> None:
        file = Path(os.fsdecode(path))
        if file.is_dir():
            file = next(file / name for name in _FILE_NAMES if (file / name).exists())
        if file.suffix == ".json":
            self.files = {key: file.parent / name for key, name in json.loads(file.read_bytes())["weight_map"].items()}
        else:
            with safe_open(file, "pt") as opened:
                self.files = dict.fromkeys(opened.keys(), file)

    def read(self, key: str) -> Tensor:
        with safe_open(self.files[key], "pt") as opened:
            tensor: Tensor = opened.get_tensor(key).clone()
        return tensor


def left_out(inventory: Inventory, model: str, missing: Collection[str], new: Collection[str]) -> list[Entry]:
    """The tensors that a model's files lack, although they are part of what was pretrained."""
    expected = {name for start in inventory.adapters for name in start.tensors}.union(new)
    never_saved = ignored_keys(inventory.models[model], "_keys_to_ignore_on_save")
    is_optional = ignored_keys(inventory.models[model], "_keys_to_ignore_on_load_missing")
    buffers = {entry.name for entry in inventory.buffers}
    return [
        entry
        for entry in inventory.stored()
        if entry.name in missing and entry.name not in expected and entry.tensor.numel()
        # PyTorch, too, accepts files from before BatchNorm counted its batches.
        if entry.name.rpartition(".")[2] != "num_batches_tracked"
        if not (never_saved(entry.name) or (entry.name in buffers and is_optional(entry.name)))
    ]


def unexplained(inventory: Inventory, model: str, unused: Collection[str], exemptions: Exemptions) -> list[str]:
    """The unused keys that neither the user nor the model's library expects."""
    is_ignored = ignored_keys(inventory.models[model], "_keys_to_ignore_on_load_unexpected")
    prefix = f"{model}/" if model else ""
    return [
        key
        for key in unused
        if not is_ignored(key) and not any(_matches(p, prefix + key.removeprefix(prefix)) for p in exemptions.unused)
    ]


def dropped(unused: Collection[str], used: Collection[str], adapter_parts: Collection[str]) -> list[str]:
    """The unused keys that belong inside what is loaded, so that the model would compute otherwise than it did.

    Those are a layer's bias or scales, the weights of further blocks or of further layers in a block, and an adapter
    under other names. A separate part, such as the head for another task, is not among them.
    """
    layers = {key.rpartition(".")[0] for key in used if key.rpartition(".")[2] == "weight"}
    lists = {found[0] for key in used if (found := _BLOCK_LIST.match(key))}

    def is_inside(key: str) -> bool:
        layer, _, leaf = key.rpartition(".")
        if layer in layers and (leaf == "bias" or leaf.startswith("weight") or "scale" in leaf):
            return True
        found = _BLOCK_LIST.match(key)
        is_in_block = found is not None and found[0] in lists and leaf == "weight"
        return is_in_block or any(part in adapter_parts for part in key.split("."))

    return [key for key in unused if is_inside(key)]


def extra_state_keys(keys: Collection[str], unused: Collection[str]) -> Mapping[str, str]:
    """The files' key for each of the model's extra states that they hold. Either may have a prefix more."""
    stored = [key for key in unused if key.endswith(EXTRA_STATE)]
    found = {key: key for key in keys if key in stored}
    for key in (key for key in keys if key not in found):
        others = [each for each in stored if each not in found.values()]
        near = [each for each in others if each.endswith(f".{key}") or key.endswith(f".{each}")]
        if len(near) == 1:
            found[key] = near[0]
    return found
