"""Lets a script call any part of a sharded model, such as its backbone, or its head for a loss in chunks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from .unit import Unit, unit_of


def _interceptor(unit: Unit, module: nn.Module, forward: Callable[..., Any], is_region: bool) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        whole = None if is_region or unit.tree is None else unit.tree.wholes[unit]
        if whole is not None and whole.is_in_modules:
            return forward(*args, **kwargs)
        return unit.session.call(unit, module, forward, args, kwargs, is_region)

    vars(call)["_fsdpc_inner"] = forward
    return call


def intercept(unit: Unit) -> None:
    """Has the session get the calls of the unit's submodules that have parameters or hold other units.

    `Module.compile` uses the same slot, which PyTorch leaves out of copies and pickles. What it has put there stays
    in use.
    """
    owners = {module for module, _ in unit.places}
    pending = [child for module in unit.modules for child in module.children()]
    while pending:
        module = pending.pop()
        if unit_of(module) is not None:
            continue
        pending += module.children()
        is_region = module in unit.regions or any(unit_of(each) is not None for each in module.modules())
        if is_region or not owners.isdisjoint(module.modules()):
            present = module._compiled_call_impl or module._call_impl
            module._compiled_call_impl = _interceptor(
                unit, module, getattr(present, "_fsdpc_inner", present), is_region
            )


def stop_intercepting(module: nn.Module) -> None:
    if inner := getattr(module._compiled_call_impl, "_fsdpc_inner", None):
        module._compiled_call_impl = None if inner == module._call_impl else inner
