"""A trainer's weights, whole and in parts, under the model's own keys."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._model.inventory import Entry, Inventory
from .._model.shared_memory import View, following
from .._native.runtime import NativeTrainer, Part
from .._support.device import raw_bytes
from ..errors import CaptureError, StateError
from .meta.pager import BLOCK_ELEMENTS, Home
from .placement import Placement, is_dtensor, whole_of
from .quantized import QuantizedWeight
from .unstored_buffers import UnstoredBuffers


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


def fill(home: Home, whole: Tensor) -> None:
    if isinstance(home, QuantizedWeight):
        home.assign(whole)
    else:
        home.write(0, whole.detach().reshape(-1))


def stored_part(native: NativeTrainer, number: int, entry: Entry) -> Part:
    """That of a quantised parameter is one of its bytes."""
    return native.part(number, torch.uint8 if native.quantized_bytes(number) else entry.tensor.dtype)


def set_extra_state(inventory: Inventory, state: Mapping[str, object]) -> None:
    """Hands each module its own entry of `state`, if there is one and the module takes it."""
    for key, module in inventory.extra_state.items():
        if key in state and type(module).set_extra_state is not nn.Module.set_extra_state:
            with torch.no_grad():
                module.set_extra_state(state[key])


class Parts:
    """Reads across the ranks' parts of the tensors. `part_of` gives this rank's, by name. All calls are collective."""

    def __init__(
        self, native: NativeTrainer, inventory: Inventory, is_split: bool, part_of: Callable[[str], Part]
    ) -> None:
        self._native = native
        self._inventory = inventory
        self._part_of = part_of
        self._split = {entry.name for entry in inventory.parameters} if is_split and native.size > 1 else set()
        self._quantized = {
            entry.name: QuantizedWeight(native, number, entry, functools.partial(self._gather_stored, entry.name, 0))
            for number, entry in enumerate(inventory.parameters)
            if native.quantized_bytes(number)
        }

    def home_of(self, name: str) -> Home:
        """Where this rank writes the tensor's values."""
        return self._quantized.get(name) or self._part_of(name)

    def gather(self, name: str, first: int, values: Tensor) -> None:
        """Fills `values` with the tensor's elements from `first` on."""
        if name in self._quantized:
            values.copy_(self._quantized[name].values()[first:][: len(values)])
        else:
            self._gather_stored(name, first, values)

    def _gather_stored(self, name: str, first: int, values: Tensor) -> None:
        if name not in self._split:
            self._part_of(name).read_into(first, values)
            return
        self._native.agree("Trainer()", {"what init reads": f"'{name}' from element {first}"}, CaptureError)
        start, own = self._part_of(name).read(first, len(values))
        for message in self._native.exchange(start.to_bytes(8, "little") + raw_bytes(own)):
            if data := bytearray(message[8:]):
                sent = Part(torch.frombuffer(data, dtype=values.dtype), int.from_bytes(message[:8], "little"))
                sent.read_into(first, values)

    def follow(self, loaded: Collection[str]) -> None:
        """Passes what has been loaded on to the tensors that shared its memory in rank 0's model."""
        pairs = [(View(*one), View(*other)) for one, other in self._native.exchange_json(self._inventory.overlaps)[0]]
        for name, whole in following(pairs, loaded, self.whole).items():
            fill(self.home_of(name), whole)

    def whole(self, name: str) -> Tensor:
        """A flat copy on the CPU."""
        if name in self._quantized:
            return self._quantized[name].values()
        tensor = next(e.tensor for e in self._inventory.parameters + self._inventory.buffers if e.name == name)
        whole = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
        for first in range(0, len(whole), BLOCK_ELEMENTS):
            self.gather(name, first, whole[first:][:BLOCK_ELEMENTS])
        return whole


class Weights:
    def __init__(
        self, native: NativeTrainer, inventory: Inventory, placement: Placement, unstored: UnstoredBuffers
    ) -> None:
        self.unstored = unstored
        self._native = native
        self._inventory = inventory
        self._placement = placement
        self._parameter_numbers = {entry.name: number for number, entry in enumerate(inventory.parameters)}

    def share_buffers(self) -> None:
        """The runtime works on the model's own buffers, so neither side has stale ones."""
        self._inventory.refresh_buffers()
        if lost := next((entry.name for entry in self._inventory.buffers if entry.tensor.is_meta), None):
            raise StateError(f"the buffer '{lost}' is on meta, and so has no values")
        for entry in self._inventory.buffers:
            self._inventory.replace_buffer(entry, entry.tensor.to(self._native.device))
            if not entry.tensor.is_contiguous():
                entry.tensor.data = entry.tensor.contiguous()
        self._native.share_buffers({entry.name: entry.tensor for entry in self._inventory.buffers})

    def _entries(self) -> dict[str, Entry]:
        """By each key of the state dict that is a tensor's, in its order."""
        by_key = {key: entry for entry in self._inventory.saved() for key in entry.names}
        return {key: by_key[key] for key in self._inventory.state_keys if key in by_key}

    def extra_state(self) -> dict[str, Any]:
        """This rank's, by key."""
        return {key: module.get_extra_state() for key, module in self._inventory.extra_state.items()}

    def _in_order(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return {key: state[key] for key in self._inventory.state_keys if key in state}

    def _part(self, entry: Entry) -> Part:
        """It is not kept: the runtime distrusts its rounded weights for as long as a part is alive."""
        if entry.name in self._parameter_numbers:
            return stored_part(self._native, self._parameter_numbers[entry.name], entry)
        return Part(entry.tensor.detach().view(-1), 0)

    def _stored_shape(self, entry: Entry) -> torch.Size:
        """A quantised parameter is stored as a vector of bytes."""
        number = self._parameter_numbers.get(entry.name)
        size = 0 if number is None else self._native.quantized_bytes(number)
        return torch.Size([size]) if size else entry.tensor.shape

    def _is_to_be_quantized(self, entry: Entry, value: Tensor) -> bool:
        return self._stored_shape(entry) != entry.tensor.shape and value.dtype != torch.uint8

    def parts(self) -> Parts:
        entries = {entry.name: entry for entry in self._inventory.parameters + self._inventory.buffers}
        return Parts(self._native, self._inventory, self._placement.is_split, lambda name: self._part(entries[name]))

    def gather(self, rank0_only: bool, trainable_only: bool) -> dict[str, Any]:
        with self._native.together("state_dict"):
            self.share_buffers()
            is_wanted = not rank0_only or self._native.rank == 0
            entries = self._entries() if is_wanted else {}
            extra = copy.deepcopy(self.extra_state()) if is_wanted and not trainable_only else {}
            entries = {key: e for key, e in entries.items() if e.tensor.requires_grad or not trainable_only}
            wholes = {e.name: torch.empty(e.tensor.shape, dtype=e.tensor.dtype, device="cpu") for e in entries.values()}
        self._native.get_weights(wholes)
        return self._in_order({key: wholes[entry.name] for key, entry in entries.items()} | extra)

    def live_views(self) -> dict[str, Any]:
        self.share_buffers()
        views = {}
        for key, entry in self._entries().items():
            part, shape = self._part(entry).view, self._stored_shape(entry)
            is_parameter = entry.name in self._parameter_numbers
            if is_parameter and self._placement.is_per_param:
                views[key] = self._placement.as_dtensor(part, shape)
            else:
                views[key] = part.view(-1 if is_parameter and self._placement.is_split else shape)
        return self._in_order(views | self.extra_state())

    def layout(self) -> dict[str, Shard]:
        self.share_buffers()
        parts = {key: (self._stored_shape(entry), self._part(entry)) for key, entry in self._entries().items()}
        return {key: Shard(shape, part.first_element, len(part.view)) for key, (shape, part) in parts.items()}

    def load(self, state: Mapping[str, Any], strict: bool) -> IncompatibleKeys:
        with self._native.together("load_state_dict"):
            self.share_buffers()
            entries = self._entries()
            # Files leave out all but one name of a tied tensor.
            missing = [key for key, entry in entries.items() if not any(name in state for name in entry.names)]
            missing += [key for key in self._inventory.extra_state if key not in state]
            unexpected = [key for key in state if key not in entries and key not in self._inventory.extra_state]
            given = {key: entry for key, entry in entries.items() if key in state}
            problems = [f"'{key}' {why}" for key, entry in given.items() if (why := self._problem(entry, state[key]))]
            if strict:
                problems += [f"'{key}' is missing" for key in missing]
                problems += [f"{key!r} is not in the model" for key in unexpected]
            refuse("the state dict", problems)
            repairs = self.unstored.before_load(None)
        kinds = [(key, is_dtensor(state[key]), self._is_to_be_quantized(e, state[key])) for key, e in given.items()]
        self._native.require_same("the keys of the state dict to load", kinds)
        parts = self.parts()
        for key, entry in given.items():
            if self._is_to_be_quantized(entry, state[key]):
                self._load_quantized(parts, entry, whole_of(state[key]))
                continue
            value, part = self._placement.part_or_whole_of(state[key]), self._part(entry)
            # With as many elements as the part, it is that part, or the part is the whole.
            part.write(part.first_element if value.numel() == len(part.view) else 0, value.detach().reshape(-1))
        self.finish_load("load_state_dict", {entry.name for entry in given.values()}, repairs, state)
        return IncompatibleKeys(missing, unexpected)

    def _load_quantized(self, parts: Parts, entry: Entry, value: Tensor) -> None:
        """The weight's own values, as `state_dict` gives them, would change a little if they were quantised again."""
        present = parts.whole(entry.name)
        with self._native.together("load_state_dict"):
            if not torch.equal(present, value.detach().to(present).reshape(-1)):
                fill(parts.home_of(entry.name), value)

    def extra_state_problems(self, state: Collection[str]) -> list[str]:
        own = self._inventory.extra_state
        return [f"'{key}' is missing" for key in own if key not in state] + [
            f"'{key}' is not in the model" for key in state if key not in own
        ]

    def finish_load(
        self, call: str, loaded: Collection[str] | None, repairs: Mapping[str, Tensor], extra: Mapping[str, object]
    ) -> None:
        """Collective, once the tensors in `loaded`, or all that are saved, have their new values.

        As in PyTorch, a module gets its extra state after its tensors, so that it can compute from them.
        """
        inventory = self._inventory
        self.parts().follow({entry.name for entry in inventory.saved()} if loaded is None else loaded)
        with self._native.together(call):
            self.unstored.repair({entry.name: entry.tensor for entry in inventory.buffers}, repairs)
            set_extra_state(inventory, extra)

    def _problem(self, entry: Entry, value: Tensor) -> str | None:
        if problem := value_problem(value):
            return problem
        if self._is_to_be_quantized(entry, value):
            fits = value.shape == (shape := entry.tensor.shape)
        elif is_dtensor(value):
            shape = self._stored_shape(entry)
            fits = value.shape in (shape, shape or (1,))
        else:
            shape = self._stored_shape(entry)
            is_flat_part = self._placement.is_split and not self._placement.is_per_param
            fits = value.shape == shape or (
                is_flat_part and entry.name in self._parameter_numbers and value.shape == self._part(entry).view.shape
            )
        return None if fits else f"has the shape {list(value.shape)}, but the model's is {list(shape)}"
