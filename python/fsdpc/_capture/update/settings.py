"""The numbers in an optimizer's groups and attributes, under the flat names that a program gives them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.optim import Optimizer

from ...errors import CaptureError
from ..python_state.holders import MISSING, is_plain
from . import scalars
from .layout import Form
from .tensors import StandIn

# One group's, as `fsdp.optimizer` names them, and its "algorithm".
Settings = dict[str, Any]

ATTRIBUTE_PREFIX = "self."
# These choose among implementations, and change no result.
IMPLEMENTATION_OPTIONS = ("foreach", "fused", "capturable")
_ITEM_NAMES = {"betas": ("beta1", "beta2", "beta3"), "ns_coefficients": ("ns_a", "ns_b", "ns_c")}
_MAX_ITEMS = 8
# For PyTorch's optimizers: setting -> the bound below which it lies, from 0 on. Others need only be finite.
_BOUNDS = {
    **dict.fromkeys(("lr", "weight_decay", "eps", "momentum"), math.inf),
    "beta1": 1,
    "beta2": 1,
    "ns_steps": 100,
}
_FINITE = ("ns_a", "ns_b", "ns_c", "dampening")
_CHOICES = {"adjust_lr_fn": ("original", "match_rms_adamw", "spectral_unclamped")}


def is_numeric(value: Any) -> bool:
    """Whether it can be an input. A truth value is none, unless the step assigns it."""
    if type(value) is StandIn:
        return math.prod(value.window.shape) == 1
    if isinstance(value, torch.Tensor):
        return type(value) is torch.Tensor and value.numel() == 1 and not (value.is_meta or value.is_complex())
    return type(value) is not bool and scalars.is_scalar(value)


def can_count(value: Any) -> bool:
    return type(value) is bool or is_numeric(value)


def is_tuple_of_settings(value: Any) -> bool:
    return type(value) in (tuple, list) and 0 < len(value) <= _MAX_ITEMS and all(map(_is_item, value))


def _is_item(value: Any) -> bool:
    return value is None or is_numeric(value)


@dataclass(frozen=True, eq=False)
class Holder:
    """A group, or the attributes of an optimizer. With a `prefix`, they count among the first group's settings."""

    items: dict[Any, Any]
    optimizer: Optimizer
    group: int
    prefix: str = ""

    @property
    def is_group(self) -> bool:
        return self.items is not vars(self.optimizer)

    def settings(self, key: Any, value: Any) -> Iterator[tuple[Setting, Any]]:
        """Those that `value` has, or is, under this key."""
        if not is_tuple_of_settings(value):
            yield Setting(self, key, None, f"{self.prefix}{key}" + "_" * (key == "algorithm")), value
            return
        for index, item in enumerate(value):
            known = _ITEM_NAMES.get(key, ())
            name = known[index] if index < len(known) else f"{key}{index + 1}"
            yield Setting(self, key, index, self.prefix + name + "_" * (name in self.items)), item

    def all_settings(self) -> Iterator[tuple[Setting, Any]]:
        return (
            each for key, value in list(self.items.items()) if key != "params" for each in self.settings(key, value)
        )

    def describe(self, key: Any) -> str:
        return (
            f"the optimizer's {self.prefix.removeprefix(ATTRIBUTE_PREFIX)}{key}" if self.prefix else f"group[{key!r}]"
        )


@dataclass(frozen=True)
class Setting:
    holder: Holder
    key: Any
    index: int | None
    name: str

    def get(self) -> Any:
        value = self.holder.items.get(self.key, MISSING)
        return value if self.index is None or value is MISSING else value[self.index]

    def put(self, value: Any) -> None:
        """`MISSING` deletes."""
        items = self.holder.items
        if value is MISSING:
            items.pop(self.key, None)
        elif self.index is None:
            items[self.key] = value
        else:
            items[self.key] = type(items[self.key])(
                value if at == self.index else item for at, item in enumerate(items[self.key])
            )

    def load(self, value: Any) -> None:
        """Puts a value from a program, in the form of the present one."""
        present = self.get()
        if isinstance(present, torch.Tensor):
            value = torch.full_like(present, value)
        elif type(present) is int and type(value) is float and value.is_integer():
            value = int(value)
        self.put(value)


@dataclass(frozen=True)
class Counter:
    """A setting that the step assigns. If the first step creates it, it is `blank` until then: missing, or None."""

    setting: Setting
    form: Form
    is_late: bool
    blank: Any

    @property
    def flag(self) -> Setting:
        """The setting of a program that says whether a late one is there. No holder has it."""
        return Setting(self.setting.holder, self.setting.key, self.setting.index, f"{self.setting.name}.is_set")

    def fits(self) -> bool:
        """Whether a program can hold the present value. The script may have put one of another kind there."""
        value = self.setting.get()
        if not can_count(value):
            return self.is_late and value is self.blank
        return self.form.joined(replace(Form.of(value), on_device=False)) == self.form

    def numbers(self) -> dict[str, float]:
        value = self.setting.get()
        is_set = value is not MISSING and value is not None
        return {self.setting.name: float(value) if is_set else 0.0} | (
            {self.flag.name: float(is_set)} if self.is_late else {}
        )

    def load(self, numbers: Mapping[str, Any]) -> None:
        if self.setting.name in numbers:
            is_set = numbers.get(self.flag.name, True)
            self.setting.put(self.form.value(numbers[self.setting.name]) if is_set else self.blank)


def signature(value: Any) -> object:
    """It is the same for all values that one trace stands for."""
    if type(value) in (float, int):
        return type(value)
    if is_tuple_of_settings(value):
        return type(value), *map(signature, value)
    if is_numeric(value):
        return Form.of(value)
    return (type(value), value) if is_plain(value) else id(value)


def is_pytorchs(kind: type) -> bool:
    """Whether the class itself is an optimizer of PyTorch's or ours, whose step reads nothing but its groups."""
    return kind is not Optimizer and kind.__module__.startswith(("torch.optim", "fsdpc."))


def algorithm_of(optimizer: Optimizer, group: Mapping[str, Any]) -> str:
    is_decoupled = type(optimizer) is torch.optim.Adam and group.get("decoupled_weight_decay")
    return "adamw" if is_decoupled else type(optimizer).__name__.lower()


def check_group(optimizer: Optimizer, number: int, group: Mapping[str, Any]) -> None:
    """PyTorch checks settings only when an optimizer is made."""
    if group.get("differentiable"):
        raise CaptureError(
            f"{type(optimizer).__name__}'s option differentiable=True is not supported: "
            "nothing can differentiate through a compiled step"
        )
    has_bounds = any(map(is_pytorchs, type(optimizer).__mro__))
    for setting, value in Holder(dict(group), optimizer, number).all_settings():
        name, is_valid = setting.name, True
        if is_numeric(value):
            value = float(value)
            is_valid = not math.isnan(value)
            if has_bounds and name in (*_BOUNDS, *_FINITE):
                is_valid = 0 <= value < _BOUNDS[name] if name in _BOUNDS else math.isfinite(value)
        elif has_bounds and name in _CHOICES:
            is_valid = value is None or value in _CHOICES[name]
        if not is_valid and setting.key in getattr(optimizer, "defaults", ()):
            raise CaptureError(f"group {number} of the optimizer has {name}={value!r}")
