"""Refuses a model whose parameters are no longer those that a trainer has sharded."""

from __future__ import annotations

from ..._model.inventory import Entry, Inventory
from ...errors import CaptureError


def _holder_of(inventory: Inventory, entry: Entry, path: str, table: str) -> object:
    parent, _, key = path.rpartition(".")
    module = inventory.models[entry.frozen_model]
    try:
        return getattr(module.get_submodule(parent), table).get(key)
    except AttributeError:
        return None


def check_structure(inventory: Inventory) -> None:
    remedy = (
        "put the old one back, and change values with trainer.load_state_dict(); "
        "for another architecture, make a new model and a new Trainer from trainer.state_dict()"
    )
    for entry in inventory.parameters:
        for path in entry.paths:
            if _holder_of(inventory, entry, path, "_parameters") is not entry.tensor:
                name = f"{entry.frozen_model}/{path}".removeprefix("/")
                raise CaptureError(f"the parameter '{name}' was replaced or removed after Trainer(); {remedy}")
    for entry in inventory.buffers:
        if _holder_of(inventory, entry, entry.paths[0], "_buffers") is None:
            raise CaptureError(f"the buffer '{entry.name}' was removed after Trainer(); {remedy}")
    known = {place for entry in inventory.buffers for place in inventory.places_of(entry)}
    for path, module in inventory.model.named_modules():
        for key, buffer in module._buffers.items():
            if buffer is not None and key not in module._non_persistent_buffers_set and (module, key) not in known:
                raise CaptureError(
                    f"the buffer '{path}{'.' * bool(path)}{key}' got its tensor after Trainer(), so no "
                    "checkpoint would hold it; register it with a tensor beforehand, or with persistent=False"
                )
