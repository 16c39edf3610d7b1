"""Gives a new trainer its values: rank 0's, those of files, and an initialiser's."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping

import torch
from torch import Tensor

from ._capture.inventory import Inventory
from ._checkpoints import PathLike
from ._device import raw_bytes
from ._meta.initialise import Init, Initialiser, listed
from ._meta.pager import overlap
from ._runtime import NativeTrainer, Part
from ._weights import fill
from .errors import CaptureError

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
    return buffer.to(device)


class FirstValues:
    """`is_split` says whether a rank holds only a part of the parameters."""

    def __init__(self, native: NativeTrainer, inventory: Inventory, is_split: bool) -> None:
        self._native = native
        self._inventory = inventory
        self._entries = inventory.parameters + inventory.buffers
        self._split = {entry.name for entry in inventory.parameters} if is_split and native.size > 1 else set()
        # The model gets the new ones only once all is well.
        self._buffers = {e.name: _home_of(e.tensor, native.device) for e in inventory.buffers}
        self._homes = {e.name: native.part(n, e.tensor.dtype) for n, e in enumerate(inventory.parameters)}
        self._homes.update({name: Part(tensor.detach().view(-1), 0) for name, tensor in self._buffers.items()})

    def fill(self, files: Mapping[str, bytes], init: Init | None, seed: int) -> None:
        self._native.share_buffers(self._buffers)
        lacking = self._follow_rank_zero()
        not_in_files = set()
        for model, path in files.items():
            missing, unused = self._native.load_weights(path, model)
            not_in_files.update(missing)
            lacking -= {entry.name for entry in self._inventory.stored() if entry.frozen_model == model}.difference(
                missing
            )
            if unused and self._native.rank == 0:
                warnings.warn(f"the model has no use for {listed(unused)} in {os.fsdecode(path)}", stacklevel=3)

        initialiser = Initialiser(self._inventory, self._homes, self._gather, seed)
        with self._native.together(_CALL, CaptureError):
            if left := initialiser.fill(lacking, init):
                sources = " and ".join(["weights="] * bool(files) + ["init="] * (init is not None))
                why = f"{sources} left without values" if sources else "there is no weights= or init= to give values to"
                raise CaptureError(
                    f"the model is on meta, and {why} {listed([e.name for e in self._entries if e.name in left])}"
                )
        digests = {
            f"the values that init gives '{name}'": f"digest {crc:x}" for name, crc in initialiser.digests.items()
        }
        self._native.agree(_CALL, digests, CaptureError)
        if not_in_files and self._native.rank == 0:
            names = listed([entry.name for entry in self._entries if entry.name in not_in_files])
            warnings.warn(
                f"the weights lack {names}, which start from the model's own values or from init", stacklevel=3
            )

        for entry in self._inventory.buffers:
            self._inventory.replace_buffer(entry, self._buffers[entry.name])

    def _follow_rank_zero(self) -> set[str]:
        """As in DDP, all ranks start from rank 0's values. Returns the names of the tensors that have none there."""
        self._native.follow_rank_zero({})
        on_meta = self._native.exchange_json([entry.name for entry in self._entries if entry.tensor.is_meta])
        lacking = set(on_meta[0])
        # A buffer outside the state dict is each rank's own, if it has one.
        shared = {entry.name for entry in self._inventory.stored()}.union(*on_meta) - lacking
        for entry in (entry for entry in self._entries if entry.name in shared):
            tensor = entry.tensor.detach()
            whole = (
                torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
                if tensor.is_meta
                else tensor.contiguous().cpu()
            )
            self._native.follow_rank_zero({entry.name: whole})
            fill(self._homes[entry.name], whole)
        return lacking

    def _gather(self, name: str, first: int, values: Tensor) -> None:
        own, place = overlap(self._homes[name], first, values)
        if name not in self._split:
            place.copy_(own)
            return
        self._native.agree(_CALL, {"what init reads": f"'{name}' from element {first}"}, CaptureError)
        start = max(self._homes[name].first_element, first).to_bytes(8, "little")
        for message in self._native.exchange(start + raw_bytes(own)):
            if data := bytearray(message[8:]):
                sent, place = overlap(
                    Part(torch.frombuffer(data, dtype=values.dtype), int.from_bytes(message[:8], "little")),
                    first,
                    values,
                )
                place.copy_(sent)
