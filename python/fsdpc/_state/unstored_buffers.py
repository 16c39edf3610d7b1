"""Keeps a model that `to_empty` has materialised from training with garbage in the buffers that no file holds."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from .._model.hugging_face import is_uninitialised
from .._model.inventory import Inventory
from .._native.runtime import Part
from .._support.device import raw_bytes
from ..errors import StateError
from .meta.initialise import Initialiser, listed

# It lets a table pass that has been through bfloat16.
_RELATIVE_TOLERANCE = 2.0**-7


def emptied_tensors(inventory: Inventory) -> list[str]:
    """The tensors of Hugging Face models that were built on meta, and have since been given memory."""
    found: set[int] = set()
    for _, module in inventory.modules():
        if is_uninitialised(module) and not any(parameter.is_meta for parameter in module.parameters()):
            found.update(map(id, [*module.parameters(), *module.buffers()]))
    return [entry.name for entry in inventory.parameters + inventory.buffers if id(entry.tensor) in found]


def digest_of(tensor: Tensor) -> int:
    return zlib.crc32(raw_bytes(tensor))


def _are_close(one: Tensor, other: Tensor) -> bool:
    if one.is_complex():
        one, other = torch.view_as_real(one), torch.view_as_real(other)
    if not one.is_floating_point():
        return torch.equal(one, other)
    return torch.allclose(one.double(), other.double(), rtol=_RELATIVE_TOLERANCE, atol=1e-7)


class UnstoredBuffers:
    """Loading weights or a checkpoint leaves such a buffer, as a rotary table is, with whatever its memory held.

    So it is compared with what its module's initialiser gives. `kept` names those that the user vouches for, and
    `emptied` those that are known never to have been initialised. `values` has all buffers, by name.
    """

    def __init__(
        self, inventory: Inventory, values: Mapping[str, Tensor], kept: Collection[str], emptied: Collection[str]
    ) -> None:
        self._inventory = inventory
        skipped = {entry.name for entry in inventory.stored()}.union(kept, inventory.sharing_memory())
        self._models = {entry.name: entry.frozen_model for entry in inventory.buffers if entry.name not in skipped}
        self._emptied = set(emptied)
        # Of the values that each started with. A checkpoint holds these, for the run that resumes it to compare.
        self.digests = {name: digest_of(values[name]) for name in self._models}

    def after_weights(self, values: Mapping[str, Tensor], names: Collection[str]) -> dict[str, Tensor]:
        """Returns the repairs for the buffers among `names`, whose model has been read from files."""
        return self._repairs(values, [name for name in self._models if name in names])[0]

    def before_load(self, saved: Mapping[str, int] | None) -> dict[str, Tensor]:
        """Returns the repairs for a model that is about to be loaded. `saved` has a checkpoint's digests, if any."""
        values = {entry.name: entry.tensor for entry in self._inventory.buffers}
        names = [
            name
            for name, model in self._models.items()
            if not model and (saved is None or name not in self._inventory.written_buffers)
            if (saved[name] != self.digests[name] if saved and name in saved else name in self._emptied)
            # What has been written since the start was written on purpose.
            if digest_of(values[name]) == self.digests[name]
        ]
        repairs, unknown = self._repairs(values, names)
        if changed := [name for name in unknown if name in (saved or ())]:
            warnings.warn(
                f"the model's {listed(changed)}, which no checkpoint holds, had other values when this one was saved",
                stacklevel=4,
            )
        return repairs

    def repair(self, values: Mapping[str, Tensor], repairs: Mapping[str, Tensor]) -> None:
        for name, tensor in repairs.items():
            values[name].detach().copy_(tensor)
            self.digests[name] = digest_of(tensor)
        if repairs:
            warnings.warn(
                f"to_empty left {listed(repairs)} without values, so the model's initialiser has computed them. "
                "To keep values of your own there, name them in new_weights=",
                stacklevel=4,
            )

    def _repairs(self, values: Mapping[str, Tensor], names: Collection[str]) -> tuple[dict[str, Tensor], list[str]]:
        """Also returns the names for which no initialiser gives fixed values."""
        fresh = self._initialised(values, self._models if names else (), seed=0)
        matching = {name for name in fresh if _are_close(values[name].cpu(), fresh[name])}
        intact = {name.rpartition(".")[0] for name in matching if fresh[name].any()}

        def is_rescaled(name: str) -> bool:
            """`to_empty` spares no buffer of a module, and does not keep the signs of one."""
            is_alike = not fresh[name].is_complex() and torch.equal(values[name].cpu() > 0, fresh[name] > 0)
            return is_alike and name.rpartition(".")[0] in intact

        differing = [name for name in names if name in fresh and name not in matching and not is_rescaled(name)]
        again = self._initialised(values, differing, seed=1)
        drawn = [name for name in differing if name not in again or not torch.equal(fresh[name], again[name])]
        wrong = [name for name in differing if name not in drawn]
        if doubtful := [name for name in wrong if name not in self._emptied]:
            raise StateError(
                f"no file holds the buffers {listed(doubtful)}, and they differ from what their module's initialiser "
                "gives, as after to_empty. Leave the model on meta in place of to_empty, to have them computed. "
                "If you have set them yourself, name them in new_weights="
            )
        return {name: fresh[name] for name in wrong}, [name for name in names if name not in fresh or name in drawn]

    def _initialised(self, values: Mapping[str, Tensor], names: Collection[str], seed: int) -> dict[str, Tensor]:
        """What the modules' own initialisers give, if anything. They see no parameter, and involve no other rank."""
        if not names:
            return {}
        tensors = {name: tensor.detach().to("cpu", copy=name in names).contiguous() for name, tensor in values.items()}
        tensors.update({e.name: torch.empty(0, dtype=e.tensor.dtype, device="cpu") for e in self._inventory.parameters})
        homes = {name: Part(tensor.view(-1), 0) for name, tensor in tensors.items()}

        def gather(name: str, first: int, block: Tensor) -> None:
            block.fill_(float("nan") if block.is_floating_point() else 0)
            homes[name].read_into(first, block)

        try:
            left = Initialiser(self._inventory, homes, gather, seed).fill(set(names), None)
        except Exception:
            # Nobody asked for this run of the initialisers, so one that fails only leaves nothing to compare with.
            return {}
        return {name: tensors[name] for name in names if name not in left}
