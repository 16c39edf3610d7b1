"""Gives a new trainer its values: rank 0's, those of files, and an initialiser's."""

from __future__ import annotations

import os
import warnings
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from .._model.adapters import Start
from .._model.inventory import Inventory
from .._native.runtime import NativeTrainer, Part
from .._support.files import PathLike
from ..errors import CaptureError, StateError
from .load_hooks import check_load_hooks
from .meta.initialise import Init, Initialiser, listed, refuse_adapter
from .unstored_buffers import UnstoredBuffers, digest_of, emptied_tensors
from .weight_files import Exemptions, StoredKeys, dropped, extra_state_keys, left_out, unexplained
from .weights import Parts, fill, set_extra_state, stored_part

# The trained model's, or those of "model" and of frozen models by name.
WeightFiles = PathLike | Mapping[str, PathLike]

_CALL = "Trainer()"


def files_by_model(weights: WeightFiles | None, inventory: Inventory) -> dict[str, bytes]:
    """By the inventory's names for the models."""
    given = weights if isinstance(weights, Mapping) else {} if weights is None else {"model": weights}
    for name, path in given.items():
        if not isinstance(path, str | os.PathLike):
            raise TypeError(
                f"weights must name files, but has a {type(path).__name__}; for tensors, use load_state_dict"
            )
        if name != "model" and (not name or name not in inventory.models):
            raise ValueError(f"weights names {name!r}, which is neither 'model' nor one of the frozen models")
    return {"" if name == "model" else name: os.fsencode(path) for name, path in given.items()}


def _home_of(buffer: Tensor, device: torch.device) -> Tensor:
    if buffer.is_meta:
        return torch.zeros_like(buffer, device=device, memory_format=torch.contiguous_format)
    return buffer.detach().to(device, copy=True).contiguous()


def _looks_fresh(tensors: Collection[Tensor]) -> bool:
    """Whether an adapter is as PEFT leaves one: scales of 1, or factors that are zero beside random ones."""
    drawn = [tensor.float() for tensor in tensors if tensor.any()]
    are_factors = 0 < len(drawn) < len(tensors) and all(1e-4 < factor.std() < 10 for factor in drawn)
    return are_factors or all(tensor.eq(1).all() for tensor in tensors)


class FirstValues:
    """`is_split` says whether a rank holds only a part of the parameters."""

    def __init__(self, native: NativeTrainer, inventory: Inventory, is_split: bool) -> None:
        self._native = native
        self._inventory = inventory
        self._entries = inventory.parameters + inventory.buffers
        # The model gets the new ones only once all is well.
        self._buffers = {e.name: _home_of(e.tensor, native.device) for e in inventory.buffers}
        self._stored = {e.name: stored_part(native, n, e) for n, e in enumerate(inventory.parameters)}
        self._stored.update({name: Part(tensor.detach().view(-1), 0) for name, tensor in self._buffers.items()})
        self._parts = Parts(native, inventory, is_split, self._stored.__getitem__)
        self._homes = {name: self._parts.home_of(name) for name in self._stored}
        self._extra_state: dict[str, object] = {}

    def fill(self, files: Mapping[str, bytes], init: Init | None, seed: int, exemptions: Exemptions) -> UnstoredBuffers:
        native, inventory = self._native, self._inventory
        native.share_buffers(self._buffers)
        on_meta = self._follow_rank_zero()
        emptied = set(native.exchange_json(emptied_tensors(inventory))[0])

        bases = {name for start in inventory.adapters for name in start.bases} - on_meta if files else set()
        before = {name: self._digest_of(name) for name in bases}
        loaded: set[str] = set()
        for model, path in files.items():
            loaded |= self._load(model, path, on_meta, init, exemptions)
        changed = on_meta.union(
            *native.exchange_json([name for name in bases if self._digest_of(name) != before[name]])
        )

        lacking = on_meta - loaded
        with native.together(_CALL, CaptureError):
            for start in inventory.adapters:
                lacking |= self._outdated(start, loaded, changed, emptied, exemptions.new)
        if init is not None and not on_meta and not files and native.rank == 0:
            warnings.warn(
                "init= fills what is on meta, but nothing is: the model keeps the values that it has", stacklevel=3
            )
        self._initialise(lacking, init, seed, files, exemptions)
        self._parts.follow(loaded)

        unstored = UnstoredBuffers(inventory, self._buffers, exemptions.new, emptied)
        with native.together(_CALL):
            read = {e.name for e in inventory.buffers if e.frozen_model in files and e.name not in lacking}
            unstored.repair(self._buffers, unstored.after_weights(self._buffers, read))
            set_extra_state(inventory, self._extra_state)
        for entry in inventory.buffers:
            old, new = entry.tensor, self._buffers[entry.name]
            if old.device != new.device:
                inventory.replace_buffer(entry, new)
            elif not old.is_contiguous():
                old.data = new
            elif digest_of(old) != digest_of(new):
                old.data.copy_(new)
        return unstored

    def _digest_of(self, name: str) -> object:
        part = self._stored[name]
        return digest_of(part.read(part.first_element, len(part.view))[1])

    def _follow_rank_zero(self) -> set[str]:
        """As in DDP, all ranks start from rank 0's values. Returns the names of the tensors that have none there."""
        self._native.follow_rank_zero({})
        on_meta = set(self._native.exchange_json([entry.name for entry in self._entries if entry.tensor.is_meta])[0])
        for entry in (entry for entry in self._entries if entry.name not in on_meta):
            tensor = self._buffers.get(entry.name, entry.tensor).detach()
            whole = (
                torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
                if tensor.is_meta
                else tensor.contiguous().cpu()
            )
            self._native.follow_rank_zero({entry.name: whole})
            fill(self._homes[entry.name], whole)
        return on_meta

    def _load(
        self, model: str, path: bytes, on_meta: Collection[str], init: Init | None, exemptions: Exemptions
    ) -> set[str]:
        """Returns the names of the tensors that the files have filled."""
        inventory, where = self._inventory, os.fsdecode(path)
        # An adapter of another rank is a mistake, even where a wide pattern names it as new.
        adapters = {name for start in inventory.adapters if not start.is_copy for name in start.tensors}
        missing, unused = self._native.load_weights(path, model, [n for n in exemptions.new if n not in adapters])
        wanted = [entry.name for entry in inventory.stored() if entry.frozen_model == model]
        loaded = set(wanted).difference(missing)
        with self._native.together(_CALL):
            check_load_hooks(inventory.models[model], where)
            if wanted and not loaded:
                raise StateError(
                    f"the weights in {where} match nothing in the model: they have {listed(unused) or 'no tensors'}, "
                    f"and the model has {listed(wanted)}"
                )
            if absent := [entry.name for entry in left_out(inventory, model, set(missing), exemptions.new)]:
                raise (CaptureError if init is None and absent[0] in on_meta else StateError)(
                    "weights= must hold the whole model, apart from adapters and from what you name, as in "
                    f'new_weights=["{absent[0].rpartition(".")[0] or absent[0]}"]; but {where} leaves without values '
                    + listed(absent)
                )
            if unused:
                self._judge_unused(model, path, unused, exemptions)
        return loaded

    def _judge_unused(self, model: str, path: bytes, unused: Collection[str], exemptions: Exemptions) -> None:
        inventory, stored, where = self._inventory, StoredKeys(path), os.fsdecode(path)
        used = {key for key in stored.files if key.rpartition("/")[0] in ("", model)}.difference(unused)
        extra = {} if model else extra_state_keys(inventory.extra_state, unused)
        self._extra_state.update({key: stored.read(other) for key, other in extra.items()})
        surplus = unexplained(inventory, model, [key for key in unused if key not in extra.values()], exemptions)
        layers = (start.module for start in inventory.adapters if not start.is_copy)
        adapter_parts = {name for layer in layers for name in getattr(layer, "adapter_layer_names", ())}
        if inside := dropped(surplus, used, adapter_parts):
            example = f"{model}/" * bool(model) + inside[0].removeprefix(f"{model}/")
            raise StateError(
                f"the model lacks part of the pretrained one: it has no place for {listed(inside)} in {where}. Build "
                f'it as it was saved or, to drop those on purpose, name them, as in unused_weights=["{example}"]'
            )
        if surplus and self._native.rank == 0:
            warnings.warn(f"the model has no use for {listed(surplus)} in {where}", stacklevel=5)

    def _outdated(
        self, start: Start, loaded: set[str], changed: set[str], emptied: set[str], new: Collection[str]
    ) -> set[str]:
        """Those of an adapter's tensors that must be computed again, because their base now has other values."""
        names = set(start.tensors) - loaded
        if start.bases and start.compute:
            return set() if changed.isdisjoint(start.bases) else names
        if names.issubset(new):
            return set()
        if loaded.intersection(changed, start.bases):
            raise refuse_adapter(
                start, "PEFT computes it from the base's weights, which weights= gives only afterwards"
            )
        is_doubtful = names <= emptied and not loaded.isdisjoint(emptied) and self._native.rank == 0
        if is_doubtful and not _looks_fresh([entry.tensor.detach() for entry in self._entries if entry.name in names]):
            raise CaptureError(
                f"to_empty may have left the adapter's {listed(sorted(names))} without values, and weights= lacks "
                "them. Leave the model on meta in place of to_empty or, if they have values, name them in new_weights="
            )
        return set()

    def _initialise(
        self, lacking: set[str], init: Init | None, seed: int, files: Collection[str], exemptions: Exemptions
    ) -> None:
        initialiser = Initialiser(self._inventory, self._homes, self._parts.gather, seed)
        # By now, whatever a model's files lack is known to be new.
        new = {entry.name for entry in self._entries if entry.frozen_model in files}.union(exemptions.new)
        with self._native.together(_CALL, CaptureError):
            if left := initialiser.fill(lacking, init, new):
                sources = " and ".join(["weights="] * bool(files) + ["init="] * (init is not None))
                why = f"{sources} left without values" if sources else "there is no weights= or init= to give values to"
                raise CaptureError(
                    f"the model is on meta, and {why} {listed([e.name for e in self._entries if e.name in left])}"
                )
        digests = {
            f"the values that init gives '{name}'": f"digest {crc:x}" for name, crc in initialiser.digests.items()
        }
        self._native.agree(_CALL, digests, CaptureError)
