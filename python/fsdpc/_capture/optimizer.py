"""Reads a `torch.optim` optimizer's groups and settings. The runtime does the arithmetic."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._model.inventory import Inventory
from ..errors import CaptureError, StateError, StepError
from .settings import Settings, check_optimizer, settings_of
from .sharded_state import REMEDY, ShardedState

Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer]


class OptimizerView:
    """A live view: schedulers and `add_param_group` act on the optimizer, and show here."""

    def __init__(self, optimizer: Optimizers, inventory: Inventory) -> None:
        self.optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        self._names = {id(entry.tensor): entry.name for entry in inventory.parameters if not entry.frozen_model}
        self._states = [ShardedState() for _ in self.optimizers]
        if not self.optimizers:
            raise CaptureError("the list of optimizers is empty")
        for each in self.optimizers:
            check_optimizer(each)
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

    def members(self) -> list[list[str]]:
        """The names of each group's parameters."""
        group_of = self.group_of()
        return [[name for name in group_of if group_of[name] == number] for number in range(len(self.groups()))]

    def described_groups(self) -> list[dict[str, Any]]:
        """Copies of the groups, with names in place of the parameters."""
        pairs = zip(self.groups(), self.members(), strict=True)
        return [copy.deepcopy({**group, "params": names}) for group, names in pairs]

    def update_groups(self, described: Sequence[Mapping[str, Any]]) -> None:
        for group, new in zip(self.groups(), described, strict=True):
            group.update({key: copy.deepcopy(value) for key, value in new.items() if key != "params"})

    def present_state(self) -> dict[str, dict[str, Any]]:
        """What the optimizers hold from steps that they took themselves, by the parameter's name."""
        return {self._names[id(p)]: state for each in self.optimizers for p, state in each.state.items() if state}

    def hand_over(self) -> None:
        """From now on the trainer has the state, and the optimizers' own state dicts would be empty."""

        def refuse(*_: object) -> None:
            raise StateError(
                "this optimizer's state is sharded; use trainer.optimizer_state_dict() "
                "and trainer.load_optimizer_state_dict()"
            )

        has_state = any(optimizer.state for optimizer in self.optimizers)
        for optimizer in self.optimizers:
            optimizer.state.clear()
            optimizer.register_state_dict_pre_hook(refuse)
            optimizer.register_load_state_dict_pre_hook(refuse)
        self.mark_loaded(has_state)

    def mark_loaded(self, has_state: bool) -> None:
        """The trainer has been given new state, which stands for whatever the optimizers hold."""
        for optimizer, state in zip(self.optimizers, self._states, strict=True):
            state.fill(p for group in optimizer.param_groups if has_state for p in group["params"])
            vars(optimizer)["state"] = state

    def check_state(self) -> None:
        """Refuses to go on after a new hook, or an assignment to `optimizer.state`, that would matter in PyTorch."""
        for optimizer, state in zip(self.optimizers, self._states, strict=True):
            check_optimizer(optimizer)
            if optimizer.state is not state and (state or optimizer.state):
                raise StepError(f"optimizer.state was replaced, but the trainer holds that state; {REMEDY}")

    def settings(self, changes: Sequence[Mapping[str, Any]] = ()) -> list[Settings]:
        """Each group's hyperparameters, or what they would be with a mapping of `changes` for each."""
        pairs = [(optimizer, group) for optimizer in self.optimizers for group in optimizer.param_groups]
        return [settings_of(o, n, {**group, **changes[n]} if changes else group) for n, (o, group) in enumerate(pairs)]

    def mark_stepped(self) -> None:
        """Keeps PyTorch's schedulers from warning that the optimizer never stepped."""
        self.mark_loaded(has_state=True)
        for optimizer in self.optimizers:
            optimizer._opt_called = True  # type: ignore[attr-defined]
