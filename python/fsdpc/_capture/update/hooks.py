"""Step hooks. One that uses weights, gradients or state is traced with `step()`; any other really runs."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..._model.inventory import Inventory
from ..._model.released import METADATA
from ...errors import CaptureError, StateError
from ..recorder import in_schema_order
from ..sharded_state import ShardedState
from .family import Family
from .settings import is_numeric
from .watch import StepWatch, muted

Hook = Callable[..., Any]
_GLOBALS = vars(sys.modules["torch.optim.optimizer"])


def tables_of(optimizers: Collection[Optimizer]) -> list[tuple[dict[int, Hook], bool]]:
    """The dicts of hooks, each with whether they run before the step."""
    return [
        (table, when == "pre")
        for when in ("pre", "post")
        for table in (
            _GLOBALS[f"_global_optimizer_{when}_hooks"],
            *(vars(each).get(f"_optimizer_step_{when}_hooks", {}) for each in optimizers),
        )
    ]


def name_of(hook: Hook) -> str:
    code = getattr(hook, "__code__", None)
    place = f" ({code.co_filename}:{code.co_firstlineno})" if code else ""
    return f"the step hook {getattr(hook, '__qualname__', type(hook).__name__)}{place}"


@dataclass(frozen=True)
class HookCall:
    """Of a hook that really runs. It is outermost if no traced work precedes a pre-hook, or follows a post-hook."""

    hook: Hook
    optimizer: Optimizer
    is_pre: bool
    is_outermost: bool


class _Untouchable(TorchFunctionMode):
    """Calls `refuse` at any use of the parameters' values or gradients."""

    def __init__(self, inventory: Inventory, refuse: Callable[[], NoReturn]) -> None:
        super().__init__()
        self._inventory, self._refuse = inventory, refuse

    @functools.cached_property
    def _parameters(self) -> set[int]:
        return {id(entry.tensor) for entry in self._inventory.parameters}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name = getattr(
            getattr(func, "__self__", None) if func.__name__ in ("__get__", "__set__") else func, "__name__", ""
        )
        if (name == "grad" or name not in METADATA) and not self._parameters.isdisjoint(
            map(id, tree_leaves((args, kwargs)))
        ):
            self._refuse()
        return func(*args, **(kwargs or {}))


class _Undoing(TorchDispatchMode):
    """Gives the tensors that the block writes their old values back."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._saved: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(
        self, func: OpOverload, types: Sequence[type], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        pairs = zip(in_schema_order(func, args, kwargs or {}), func._schema.arguments, strict=True)
        written = tree_leaves([value for value, argument in pairs if argument.is_write])
        self._saved += [(each.detach(), each.clone()) for each in written if isinstance(each, Tensor)]
        return func(*args, **(kwargs or {}))

    def undo(self) -> None:
        for tensor, values in reversed(self._saved):
            with contextlib.suppress(RuntimeError):
                tensor.copy_(values)


class _Touched(BaseException):
    """It passes any `except Exception` in the hook."""


def _touched(*_: object) -> NoReturn:
    raise _Touched


class _UntouchableState(ShardedState):
    __getitem__ = __contains__ = __iter__ = __len__ = __setitem__ = __delitem__ = _touched


def numbers_of(family: Family) -> list[tuple[str, float]]:
    settings = (each for holder in family.groups + family.attributes for each in holder.all_settings())
    return [(setting.name, float(value)) for setting, value in settings if is_numeric(value)]


def _rehearse(hook: Hook, optimizer: Optimizer, family: Family, inventory: Inventory) -> str:
    """Runs it, and undoes that. Returns what it works on: "tensors", "settings" or "python"."""
    places = [(items, name, items[name]) for store in family.stores() for items, name in store]
    groups = [(holder.items, dict(holder.items)) for holder in family.groups]
    watch, undoing, before = StepWatch(inventory), _Undoing(), numbers_of(family)
    for items, name, _ in places:
        items[name] = _UntouchableState()
    try:
        watch.add(hook, optimizer)
        with torch.random.fork_rng(devices=[]), watch.restoring(), muted():
            # A hook that fails will do so again when it really runs.
            with contextlib.suppress(Exception), watch.following(), _Untouchable(inventory, _touched), undoing:
                hook(optimizer, (optimizer,), {})
            return "python" if numbers_of(family) == before else "settings"
    except _Touched:
        return "tensors"
    finally:
        undoing.undo()
        for items, name, state in places:
            items[name] = state
        for group, saved in groups:
            group.clear()
            group.update(saved)


class Hooks:
    """For an export, which runs no Python, all hooks are traced."""

    def __init__(self, inventory: Inventory, is_export: bool) -> None:
        self._inventory, self._is_export = inventory, is_export
        # By the ids of a hook and an optimizer: both, and whether it is traced.
        self._known: dict[tuple[int, int], tuple[Hook, Optimizer, bool]] = {}

    def classify(self, families: Sequence[Family]) -> list[Hook]:
        """Returns those that are traced."""
        traced = []
        for family, optimizer in ((outer, each) for outer in families for each in outer.members.values()):
            for hook in (hook for table, _ in tables_of([optimizer]) for hook in list(table.values())):
                if (key := (id(hook), id(optimizer))) not in self._known:
                    work = _rehearse(hook, optimizer, family, self._inventory)
                    if self._is_export and work == "python":
                        raise CaptureError(
                            f"{name_of(hook)} does only Python work, which an executable would never run; "
                            "remove it for the export"
                        )
                    self._known[key] = hook, optimizer, self._is_export or work == "tensors"
                traced += [hook] * self._known[key][2]
        return traced

    @contextlib.contextmanager
    def diverting(self, families: Sequence[Family], note: Callable[[Hook, Optimizer, bool], None]) -> Iterator[None]:
        """In the block, `note` is called in place of each hook that is not traced."""

        def divert(hook: Hook, is_pre: bool, optimizer: Optimizer, *arguments: Any) -> Any:
            is_traced = self._known.get((id(hook), id(optimizer)), (None, None, True))[2]
            return hook(optimizer, *arguments) if is_traced else note(hook, optimizer, is_pre)

        optimizers = {id(each): each for family in families for each in family.members.values()}
        tables = [(table, dict(table), is_pre) for table, is_pre in tables_of(optimizers.values())]
        for table, hooks, is_pre in tables:
            table.update({key: functools.partial(divert, hook, is_pre) for key, hook in hooks.items()})
        try:
            yield
        finally:
            for table, hooks, _ in tables:
                table.clear()
                table.update(hooks)

    def run(self, call: HookCall) -> None:
        def refuse() -> NoReturn:
            raise CaptureError(
                f"{name_of(call.hook)} uses weights, gradients or state only in some steps, so it was not traced; "
                "count the steps in the optimizer's group, and leave all other Python work to a second hook"
            )

        try:
            with _Untouchable(self._inventory, refuse):
                result = call.hook(call.optimizer, (call.optimizer,), {})
        except StateError:
            refuse()
        if call.is_pre and result is not None and (tuple(result[0]), result[1]) != ((call.optimizer,), {}):
            raise CaptureError(f"{name_of(call.hook)} changes the arguments of step(), which takes none here")
