"""A trainer's weights, whole and in parts, under the model's own keys."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ._capture.inventory import Entry, Inventory
from ._placement import Placement, is_dtensor
from ._runtime import NativeTrainer, Part
from .errors import StateError


@dataclass(frozen=True)
class Shard:
    """A rank's part of a tensor: `numel` elements from `offset` on, counted in the flattened original."""

    shape: torch.Size
    offset: int
    numel: int


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def refuse(what: str, problems: list[str]) -> None:
    if problems:
        raise StateError("\n  ".join([f"{what} does not fit:", *problems]))


def value_problem(value: object) -> str | None:
    """Why `value` cannot be copied from, if it cannot."""
    if not isinstance(value, Tensor):
        return f"is a {type(value).__name__}, not a tensor"
    return "has no dense values" if value.is_meta or value.layout != torch.strided else None


def fill(part: Part, whole: Tensor) -> None:
    part.view.copy_(whole.detach().reshape(-1)[part.first_element :][: len(part.view)])


class Weights:
    def __init__(self, native: NativeTrainer, inventory: Inventory, placement: Placement) -> None:
        self._native = native
        self._inventory = inventory
        self._placement = placement
        self._parameter_parts = {e.name: native.part(n, e.tensor.dtype) for n, e in enumerate(inventory.parameters)}

    def share_buffers(self) -> None:
        """The runtime works on the model's own buffers, so neither side has stale ones."""
        self._inventory.refresh_buffers()
        if lost := next((entry.name for entry in self._inventory.buffers if entry.tensor.is_meta), None):
            raise StateError(f"the buffer '{lost}' is on meta, and so has no values")
        for entry in self._inventory.buffers:
            self._inventory.replace_buffer(entry, entry.tensor.to(self._native.device))
        self._native.share_buffers({entry.name: entry.tensor for entry in self._inventory.buffers})

    def _entries(self) -> dict[str, Entry]:
        """By each key of the state dict, in its order."""
        by_key = {key: entry for entry in self._inventory.saved() for key in entry.names}
        return {key: by_key[key] for key in self._inventory.state_keys}

    def _part(self, entry: Entry) -> Part:
        return self._parameter_parts.get(entry.name) or Part(entry.tensor.detach().view(-1), 0)

    def gather(self, rank0_only: bool, trainable_only: bool) -> dict[str, Tensor]:
        with self._native.together("state_dict"):
            self.share_buffers()
            entries = {} if rank0_only and self._native.rank != 0 else self._entries()
            entries = {key: e for key, e in entries.items() if e.tensor.requires_grad or not trainable_only}
            wholes = {e.name: torch.empty(e.tensor.shape, dtype=e.tensor.dtype, device="cpu") for e in entries.values()}
        self._native.get_weights(wholes)
        return {key: wholes[entry.name] for key, entry in entries.items()}

    def live_views(self) -> dict[str, Tensor]:
        self.share_buffers()
        views = {}
        for key, entry in self._entries().items():
            part, shape = self._part(entry).view, entry.tensor.shape
            is_parameter = entry.name in self._parameter_parts
            if is_parameter and self._placement.is_per_param:
                views[key] = self._placement.as_dtensor(part, shape)
            else:
                views[key] = part.view(-1 if is_parameter and self._placement.is_split else shape)
        return views

    def layout(self) -> dict[str, Shard]:
        self.share_buffers()
        parts = {key: (entry.tensor.shape, self._part(entry)) for key, entry in self._entries().items()}
        return {key: Shard(shape, part.first_element, len(part.view)) for key, (shape, part) in parts.items()}

    def load(self, state: Mapping[str, Tensor], strict: bool) -> IncompatibleKeys:
        with self._native.together("load_state_dict"):
            self.share_buffers()
            entries = self._entries()
            # Files leave out all but one name of a tied tensor.
            missing = [key for key, entry in entries.items() if not any(name in state for name in entry.names)]
            unexpected = [key for key in state if key not in entries]
            given = {key: entry for key, entry in entries.items() if key in state}
            problems = [f"'{key}' {why}" for key, entry in given.items() if (why := self._problem(entry, state[key]))]
            if strict:
                problems += [f"'{key}' is missing" for key in missing]
                problems += [f"{key!r} is not in the model" for key in unexpected]
            refuse("the state dict", problems)
        self._native.require_same("the keys of the state dict to load", [(k, is_dtensor(state[k])) for k in given])
        for key, entry in given.items():
            value, part = self._placement.part_or_whole_of(state[key]), self._part(entry)
            # With as many elements as the part, it is that part, or the part is the whole.
            fill(Part(part.view, 0) if value.numel() == len(part.view) else part, value)
        return IncompatibleKeys(missing, unexpected)

    def _problem(self, entry: Entry, value: Tensor) -> str | None:
        if problem := value_problem(value):
            return problem
        shape = entry.tensor.shape
        if is_dtensor(value):
            fits = value.shape in (shape, shape or (1,))
        else:
            is_flat_part = self._placement.is_split and not self._placement.is_per_param
            fits = value.shape == shape or (
                is_flat_part and entry.name in self._parameter_parts and value.shape == self._part(entry).view.shape
            )
        return None if fits else f"has the shape {list(value.shape)}, but the model's is {list(shape)}"
