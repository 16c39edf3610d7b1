"""Runs an initialiser over a model whose tensors are paged."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..._capture.sandbox import Sandbox
from ..._model.adapters import Start
from ..._model.hugging_face import is_pretrained_model
from ..._model.inventory import Entry, Inventory
from ...errors import CaptureError
from .pager import Gather, Home, Paged, Pager, RawAccess

# True stands for each module's own.
Init = Callable[[Any], object] | Literal[True]

_MAX_NAMES_SHOWN = 12


def listed(names: Collection[str]) -> str:
    rest = len(names) - _MAX_NAMES_SHOWN
    return ", ".join(f"'{name}'" for name in list(names)[:_MAX_NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


def check_init(init: object) -> None:
    if init is not None and init is not True and not callable(init):
        raise TypeError(f"init must be None, True or a function of a module, not a {type(init).__name__}")


def _children_first(module: nn.Module, owner: Any, seen: set[nn.Module]) -> Iterator[tuple[nn.Module, Any]]:
    """In the order of `Module.apply`, each module with the Hugging Face model that it is part of, if any."""
    if module in seen:
        return
    seen.add(module)
    owner = module if is_pretrained_model(module) else owner
    for child in module.children():
        yield from _children_first(child, owner, seen)
    yield module, owner


def _own_initialiser(module: Any, owner: Any) -> None:
    """By the conventions of Hugging Face models, of PyTorch and of timm."""
    if owner is not None:
        owner._init_weights(module)
    else:
        for name in ("reset_parameters", "_reset_parameters", "init_non_persistent_buffers"):
            if hasattr(type(module), name):
                getattr(module, name)()


def fresh_adapters(inventory: Inventory) -> set[str]:
    """The tensors of adapters that can be given PEFT's first values without any of the base model's."""
    starts = (s for s in inventory.adapters if s.compute and not s.bases and not s.is_for_inference)
    return {name for start in starts for name in start.tensors}


def refuse_adapter(start: Start, why: str) -> CaptureError:
    return CaptureError(
        f"the adapter's {listed(start.tensors)} ({start.method}) cannot start where PEFT would start it: {why}. On "
        "rank 0, load the base with from_pretrained before PEFT adds the adapter, and pass no weights="
    )


class Initialiser:
    """`homes` has this process's part of every tensor, and `gather` fetches any elements of one."""

    def __init__(self, inventory: Inventory, homes: Mapping[str, Home], gather: Gather, seed: int) -> None:
        self._inventory = inventory
        self._homes = homes
        self._gather = gather
        self._seed = seed
        self.digests: dict[str, int] = {}

    def fill(self, lacking: Collection[str], init: Init | None, new: Collection[str] = ()) -> set[str]:
        """Gives values to the tensors named in `lacking`, and to no others. Returns those that still have none.

        The model's own initialisers fill what `init` leaves of those in `new`, of adapters, and of the buffers
        outside the state dict. What PEFT computes from other tensors comes last, whatever `init` is.
        """
        inventory = self._inventory
        for one, other in inventory.overlaps:
            if one.name in lacking or other.name in lacking:
                raise CaptureError(
                    f"'{one.name}' and '{other.name}' share memory on meta, and an initialiser would part them; keep "
                    "one of them and take the view in forward, or build the model with values on rank 0"
                )
        derived = [start for start in inventory.adapters if start.bases and start.compute]
        derived_names = {name for start in derived for name in start.tensors}.intersection(lacking)
        left = set(lacking) - derived_names
        if callable(init):
            left = self._run(left, lambda module, _: init(module), self._seed, is_users=True)

        unstored = left - {entry.name for entry in inventory.stored()}
        own = set(left) if init is True else unstored | left.intersection(new)
        own -= {name for start in inventory.adapters for name in start.tensors}
        left = left - own | self._run(own, _own_initialiser, self._seed)

        wanted = set(left) if init is True else left & fresh_adapters(inventory)
        left = left - wanted | self._compute([start for start in inventory.adapters if not start.bases], wanted)
        for start in inventory.adapters:
            if start.compute is None and not left.isdisjoint(start.tensors):
                raise refuse_adapter(start, "it is on meta, and its initialiser cannot be run there")
        return left | self._compute([start for start in derived if left.isdisjoint(start.bases)], derived_names)

    def _compute(self, starts: Sequence[Start], lacking: Collection[str]) -> set[str]:
        by_module: dict[nn.Module, list[Callable[[], object]]] = {}
        for start in starts:
            if start.compute and any(name in lacking for name in start.tensors):
                by_module.setdefault(start.module, []).append(start.compute)
        # With the seed itself, an adapter would repeat the draws of the base model.
        return self._run(lacking, lambda module, _: [each() for each in by_module.get(module, ())], self._seed ^ 1)

    def _run(
        self, lacking: Collection[str], visit: Callable[[nn.Module, Any], object], seed: int, is_users: bool = False
    ) -> set[str]:
        """A function of the user's may do more than fill tensors. The rest of that stays, or is refused."""
        if not lacking:
            return set()
        inventory = self._inventory
        entries = inventory.parameters + inventory.buffers
        paged = {e.name: Paged(e.name, e.tensor.shape, self._homes[e.name], e.name in lacking) for e in entries}
        stand_ins = {id(e.tensor): _stand_in(e, paged[e.name]) for e in entries}
        owned: dict[nn.Module, list[tuple[Entry, str]]] = {}
        for entry in entries:
            for module, key in inventory.places_of(entry):
                owned.setdefault(module, []).append((entry, key))

        starts = {each.flat.untyped_storage().data_ptr(): each.name for each in paged.values()}

        def refuse_alias(name: str, value: object) -> None:
            if not is_users or not isinstance(value, Tensor) or value.layout != torch.strided or not value.numel():
                return
            if (other := starts.get(value.untyped_storage().data_ptr(), name)) != name:
                raise CaptureError(f"init ties '{name}' to '{other}'; tie them beforehand, or assign a .clone()")

        def adopt_assignments(module: nn.Module) -> None:
            for entry, key in owned.get(module, ()):
                refuse_alias(entry.name, getattr(module, key))
                _adopt(module, key, entry, stand_ins[id(entry.tensor)], paged[entry.name])

        pager, seen = Pager(list(paged.values()), self._gather), set[nn.Module]()
        order = [pair for model in inventory.models.values() for pair in _children_first(model, None, seen)]
        with (
            Sandbox(inventory.modules(), stand_ins) as sandbox,
            torch.random.fork_rng(devices=[]),
            torch.no_grad(),
            torch.device("cpu"),
        ):
            torch.default_generator.manual_seed(seed)
            with pager:
                for module, owner in order:
                    # A model with nothing to fill, or such a part of one, costs no time.
                    if not any(entry.name in lacking for part in module.modules() for entry, _ in owned.get(part, ())):
                        continue
                    with RawAccess(pager):
                        visit(module, owner)
                    for part in module.modules():
                        adopt_assignments(part)
                    pager.end_call()
            pager.flush()
            if is_users:
                _refuse_new_tensors(inventory, {(module, key) for module in owned for _, key in owned[module]})
                for name, value in sandbox.changes():
                    refuse_alias(name, value)
                sandbox.keep_changes()
                for entry in inventory.parameters:
                    entry.tensor.requires_grad_(stand_ins[id(entry.tensor)].requires_grad)
        self.digests.update(pager.digests)
        return {name for name in lacking if not paged[name].has_values}


def _refuse_new_tensors(inventory: Inventory, known: Collection[tuple[nn.Module, str]]) -> None:
    for path, module in inventory.modules():
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and (module, key) not in known:
                raise CaptureError(f"init adds '{path}{'.' * bool(path)}{key}' to the model; register it beforehand")


def _stand_in(entry: Entry, paged: Paged) -> Tensor:
    whole = paged.flat.view(paged.shape)
    return nn.Parameter(whole, entry.tensor.requires_grad) if isinstance(entry.tensor, nn.Parameter) else whole


def _adopt(module: nn.Module, key: str, entry: Entry, stand_in: Tensor, paged: Paged) -> None:
    """Takes the values of a tensor that was assigned in place of the stand-in, or as its `data`."""
    now, whole = getattr(module, key), paged.flat.view(paged.shape)
    if now is stand_in and (now.data_ptr(), now.shape, now.stride()) == (whole.data_ptr(), whole.shape, whole.stride()):
        return
    if not isinstance(now, Tensor) or now.shape != paged.shape:
        raise CaptureError(f"init replaces '{entry.name}' with something that has not its shape, {list(paged.shape)}")
    if not now.is_meta:
        whole.copy_(now.clone() if now.untyped_storage().data_ptr() == whole.data_ptr() else now)
    stand_in.data = whole
    if isinstance(now, nn.Parameter):
        stand_in.requires_grad_(now.requires_grad)
    setattr(module, key, stand_in)
