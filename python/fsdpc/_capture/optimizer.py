"""A live view of the optimizers' groups, and the handing over of their state."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .._model.inventory import Inventory
from ..errors import CaptureError, StateError, StepError
from .sharded_state import REMEDY, ShardedState
from .update.family import Family, Store
from .update.settings import check_group

Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer]


class OptimizerView:
    """A live view: schedulers and `add_param_group` act on the optimizer, and show here."""

    def __init__(self, optimizer: Optimizers, inventory: Inventory) -> None:
        self.optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        self._names = {id(entry.tensor): entry.name for entry in inventory.parameters if not entry.frozen_model}
        if not self.optimizers:
            raise CaptureError("the list of optimizers is empty")
        for each in self.optimizers:
            if not isinstance(each, torch.optim.Optimizer):
                raise CaptureError(f"an optimizer must be a torch.optim.Optimizer, not a {type(each).__name__}")
        for holder in (holder for family in self.families() for holder in family.groups):
            check_group(holder.optimizer, holder.group, holder.items)
        # Each dict of state: its optimizer, the attributes that hold it, and what they hold after the handing over.
        self._stores: list[tuple[torch.optim.Optimizer, Store, ShardedState]] = [
            (family.optimizer, store, ShardedState()) for family in self.families() for store in family.stores()
        ]

    def families(self) -> list[Family]:
        firsts = itertools.accumulate((len(each.param_groups) for each in self.optimizers), initial=0)
        return list(map(Family, self.optimizers, firsts))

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

    def _held(self, optimizer: torch.optim.Optimizer) -> Iterator[Any]:
        return (store[0][0][store[0][1]] for owner, store, _ in self._stores if owner is optimizer)

    def present_state(self, with_meta: bool = True) -> dict[str, list[dict[str, Any]]]:
        """What the optimizers hold themselves, by the parameter's name: a dict from each of its optimizer's stores."""
        found = {}
        for optimizer in self.optimizers:
            stores = [each for each in self._held(optimizer) if not isinstance(each, ShardedState)]
            for key in dict.fromkeys(key for store in stores for key, state in store.items() if not _is_blank(state)):
                if id(key) not in self._names:
                    what = "a tensor that is not a parameter of the model" if torch.is_tensor(key) else repr(key)
                    raise CaptureError(
                        f"{type(optimizer).__name__} has state under {what}; keep a number in the group or in an "
                        "attribute of the optimizer, and a tensor in the state of a parameter"
                    )
                states = [dict(store.get(key, {})) for store in stores]
                if with_meta or not any(getattr(each, "is_meta", False) for each in tree_leaves(states)):
                    found[self._names[id(key)]] = states
        return found

    def hand_over(self) -> None:
        """From now on the trainer has the state, and the optimizers' own state dicts would be empty."""

        def refuse(*_: object) -> None:
            raise StateError(
                "this optimizer's state is sharded; use trainer.optimizer_state_dict() "
                "and trainer.load_optimizer_state_dict()"
            )

        held = [state for optimizer in self.optimizers for state in self._held(optimizer)]
        has_state = any(held)
        for state in held:
            state.clear()
        for optimizer in (each for family in self.families() for each in family.members.values()):
            # A wrapper may not have called Optimizer's constructor.
            if "_optimizer_state_dict_pre_hooks" in vars(optimizer):
                optimizer.register_state_dict_pre_hook(refuse)
                optimizer.register_load_state_dict_pre_hook(refuse)
        self.mark_loaded(has_state)

    def mark_loaded(self, has_state: bool) -> None:
        """The trainer has been given new state, which stands for whatever the optimizers hold."""
        for optimizer, store, state in self._stores:
            state.fill(p for group in optimizer.param_groups if has_state for p in group["params"])
            for attributes, name in store:
                attributes[name] = state

    def check_state(self) -> None:
        """Refuses to go on after an assignment to `optimizer.state` that would matter in PyTorch."""
        for _, store, state in self._stores:
            if any(attributes[name] is not state and (state or attributes[name]) for attributes, name in store):
                raise StepError(f"optimizer.state was replaced, but the trainer holds that state; {REMEDY}")

    def mark_stepped(self) -> None:
        """Keeps PyTorch's schedulers from warning that the optimizer never stepped."""
        self.mark_loaded(has_state=True)
        inner = (attributes for _, store, _ in self._stores for attributes, _ in store)
        for attributes in (*map(vars, self.optimizers), *inner):
            attributes["_opt_called"] = True


def _is_blank(state: object) -> bool:
    return isinstance(state, dict) and not state
