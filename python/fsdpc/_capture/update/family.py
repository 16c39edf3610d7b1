"""An optimizer together with those that it wraps."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch.optim import Optimizer

from .settings import ATTRIBUTE_PREFIX, Holder, is_pytorchs

# The attributes that hold one dict of state: an optimizer's `__dict__`, and a name.
Store = list[tuple[dict[str, Any], str]]


def _nested(optimizer: Optimizer) -> Iterator[tuple[str, Optimizer]]:
    for name, value in vars(optimizer).items():
        if isinstance(value, Optimizer):
            yield name, value
        elif type(value) in (list, tuple, dict) and name != "state":
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{name}.{at}", each) for at, each in items if isinstance(each, Optimizer))


def step_of(optimizer: Optimizer) -> Callable[..., Any]:
    """The function that `optimizer.step` calls, without the wrapper with which a scheduler notes calls."""
    step = vars(optimizer).get("step")
    if getattr(step, "_wrapped_by_lr_sched", False):
        wrapped: Callable[..., Any] = step.__wrapped__  # type: ignore[union-attr]
        return wrapped
    return type(optimizer).step if step is None else step


class Family:
    """As it is now. `first_group` numbers its groups among all optimizers'."""

    def __init__(self, optimizer: Optimizer, first_group: int) -> None:
        self.optimizer = optimizer
        # By the prefix of their attributes' names.
        self.members = {ATTRIBUTE_PREFIX: optimizer}
        pending = list(self.members.items())
        while pending:
            prefix, outer = pending.pop(0)
            for name, inner in _nested(outer):
                if all(inner is not each for each in self.members.values()):
                    pending.append((f"{prefix}{name}.", inner))
                    self.members[f"{prefix}{name}."] = inner
        self.groups = [Holder(group, optimizer, first_group + at) for at, group in enumerate(optimizer.param_groups)]
        self.attributes = [Holder(vars(each), each, first_group, prefix) for prefix, each in self.members.items()]

    def stores(self) -> list[Store]:
        states = {id(each.items["state"]) for each in self.attributes if "state" in each.items}
        found: dict[int, Store] = {}
        for holder in self.attributes:
            for name, value in holder.items.items():
                if id(value) in states:
                    found.setdefault(id(value), []).append((holder.items, name))
        return list(found.values())

    def is_pytorchs(self) -> bool:
        step = step_of(self.optimizer)
        return is_pytorchs(type(self.optimizer)) and getattr(step, "__module__", "").startswith(("torch.", "fsdpc."))

    def step(self) -> object:
        step = step_of(self.optimizer)
        return step() if step is vars(self.optimizer).get("step") else step(self.optimizer)
