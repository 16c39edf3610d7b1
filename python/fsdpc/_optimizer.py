"""Reads a `torch.optim` optimizer's groups and settings. The runtime does the arithmetic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from ._capture.inventory import Inventory
from .errors import CaptureError

Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer]

_REFUSED_OPTIONS = ("amsgrad", "maximize", "differentiable")


class OptimizerView:
    """A live view: schedulers and `add_param_group` act on the optimizer, and show here."""

    def __init__(self, optimizer: Optimizers, inventory: Inventory) -> None:
        self.optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        self._names = {id(entry.tensor): entry.name for entry in inventory.parameters}
        for each in self.optimizers:
            if type(each) is not torch.optim.AdamW:
                raise CaptureError(f"the optimizer {type(each).__name__} is not supported; use torch.optim.AdamW")
            if any(each.state.values()):
                raise CaptureError("the optimizer has already stepped, and its state would be lost; pass a new one")
        self.settings()

    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def group_of(self) -> dict[str, int]:
        """Parameter name -> the number of its group."""
        numbers: dict[str, int] = {}
        for number, group in enumerate(self.groups()):
            for parameter in group["params"]:
                name = self._names.get(id(parameter))
                if name is None:
                    raise CaptureError(
                        f"group {number} of the optimizer holds a tensor of shape "
                        f"{list(parameter.shape)} that is not a parameter of the model"
                    )
                if numbers.setdefault(name, number) != number:
                    raise CaptureError(f"'{name}' is in two optimizer groups, {numbers[name]} and {number}")
        return numbers

    def settings(self) -> list[dict[str, float]]:
        """Each group's hyperparameters, in the order that the runtime takes them."""
        return [_settings_of(number, group) for number, group in enumerate(self.groups())]

    def mark_stepped(self) -> None:
        """Keeps PyTorch's schedulers from warning that the optimizer never stepped."""
        for optimizer in self.optimizers:
            optimizer._opt_called = True  # type: ignore[attr-defined]


def _settings_of(number: int, group: dict[str, Any]) -> dict[str, float]:
    for option in _REFUSED_OPTIONS:
        if group.get(option):
            raise CaptureError(f"AdamW's option {option}=True is not supported")
    beta1, beta2 = group["betas"]
    given = {
        "lr": group["lr"],
        "beta1": beta1,
        "beta2": beta2,
        "eps": group["eps"],
        "weight_decay": group["weight_decay"],
    }
    settings = {name: float(value) for name, value in given.items()}
    for name, value in settings.items():
        if not 0 <= value < (1 if name.startswith("beta") else math.inf):
            raise CaptureError(f"group {number} of the optimizer has {name}={value}")
    return settings
