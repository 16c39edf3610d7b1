"""An optimizer together with those that it wraps."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch.optim import Optimizer

from ..python_state.holders import is_plain
from .settings import ATTRIBUTE_PREFIX, Holder, is_pytorchs

# The attributes that hold one dict of state: an optimizer's `__dict__`, and a name.
Store = list[tuple[dict[str, Any], str]]


def _nested(optimizer: Optimizer) -> Iterator[tuple[str, Optimizer]]:
    for name, value in vars(optimizer).items():
        if isinstance(value, Optimizer):
            yield name, value
        elif type(value) in (list, tuple, dict) and name != "state":
            is_named = isinstance(value, dict) and all(map(is_plain, value))
            items = value.items() if is_named else enumerate(value.values() if isinstance(value, dict) else value)
            yield from ((f"{name}.{at}", each) for at, each in items if isinstance(each, Optimizer))


def _module_of(function: object) -> str:
    """Unlike `__module__`, it is not copied by `functools.wraps`."""
    return str(getattr(function, "__globals__", {}).get("__name__"))


def step_of(optimizer: Optimizer) -> Callable[..., Any]:
    """The function that `optimizer.step` calls, without the wrapper with which a scheduler notes calls."""
    step = vars(optimizer).get("step")
    if getattr(step, "_wrapped_by_lr_sched", False) and _module_of(step) == "torch.optim.lr_scheduler":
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
        # With those of inner optimizers that the outer one does not share.
        found = {id(each.items): each for each in self.groups}
        for prefix, each in list(self.members.items())[1:]:
            for at, group in enumerate(getattr(each, "param_groups", ())):
                found.setdefault(id(group), Holder(group, each, first_group, f"{prefix}param_groups.{at}."))
        self.all_groups = list(found.values())
        self.holders = self.all_groups + self.attributes

    def stores(self) -> list[Store]:
        states = {id(each.items["state"]) for each in self.attributes if "state" in each.items}
        found: dict[int, Store] = {}
        for holder in self.attributes:
            for name, value in holder.items.items():
                if id(value) in states:
                    found.setdefault(id(value), []).append((holder.items, name))
        return list(found.values())

    def is_pytorchs(self) -> bool:
        """Whether no code of the user's takes part in the step, as a subclass, a wrapper or a replaced method does."""
        kind, steps = type(self.optimizer), [step_of(self.optimizer)]
        while hasattr(steps[-1], "__wrapped__"):
            steps.append(steps[-1].__wrapped__)
        is_patched = any(key != "step" and callable(getattr(kind, key, None)) for key in vars(self.optimizer))
        are_own = all(_module_of(each).startswith(("torch.", "fsdpc.")) for each in steps)
        return is_pytorchs(kind) and are_own and not is_patched

    def has_own_zero_grad(self) -> bool:
        return getattr(self.optimizer.zero_grad, "__func__", None) is not Optimizer.zero_grad

    def step(self) -> object:
        step = step_of(self.optimizer)
        return step() if step is vars(self.optimizer).get("step") else step(self.optimizer)
