"""Runs an initialiser over a model whose tensors are paged."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .._capture.hugging_face import is_pretrained_model
from .._capture.inventory import Entry, Inventory
from .._capture.sandbox import Sandbox
from .._runtime import Part
from ..errors import CaptureError
from .pager import Gather, Paged, Pager

# True stands for each module's own.
Init = Callable[[Any], object] | Literal[True]

_MOST_NAMES_SHOWN = 12


def listed(names: Collection[str]) -> str:
    rest = len(names) - _MOST_NAMES_SHOWN
    return ", ".join(f"'{name}'" for name in list(names)[:_MOST_NAMES_SHOWN]) + (
        f" and {rest} more" if rest > 0 else ""
    )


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


def _own_initialiser(module: Any, owner: Any, adapters: Mapping[str, Any]) -> None:
    """By the conventions of PEFT, of Hugging Face models, of PyTorch and of timm."""
    if hasattr(type(module), "reset_lora_parameters"):
        for adapter in (*module.lora_A, *module.lora_embedding_A):
            kind = getattr(adapters.get(adapter), "init_lora_weights", True)
            if kind not in (True, "gaussian"):
                raise CaptureError(f"init=True does not support PEFT's init_lora_weights={kind!r}; pass a function")
            module.reset_lora_parameters(adapter, kind)
    elif owner is not None:
        owner._init_weights(module)
    else:
        for name in ("reset_parameters", "_reset_parameters", "init_non_persistent_buffers"):
            if hasattr(type(module), name):
                getattr(module, name)()


class Initialiser:
    """`homes` has this process's part of every tensor, and `gather` fetches any elements of one."""

    def __init__(self, inventory: Inventory, homes: Mapping[str, Part], gather: Gather, seed: int) -> None:
        self._inventory = inventory
        self._homes = homes
        self._gather = gather
        self._seed = seed
        self.digests: dict[str, int] = {}

    def fill(self, lacking: Collection[str], init: Init | None) -> set[str]:
        """Gives values to the tensors named in `lacking`, and to no others. Returns those that still have none.

        No file holds a buffer outside the state dict, so the model's own initialiser fills those that `init` leaves.
        """
        left = self._run(lacking, init) if init is not None and lacking else set(lacking)
        unstored = left - {entry.name for entry in self._inventory.stored()}
        return left - unstored | self._run(unstored, True) if unstored and init is not True else left

    def _run(self, lacking: Collection[str], init: Init) -> set[str]:
        inventory = self._inventory
        entries = inventory.parameters + inventory.buffers
        paged = {e.name: Paged(e.name, e.tensor.shape, self._homes[e.name], e.name in lacking) for e in entries}
        stand_ins = {id(e.tensor): _stand_in(e, paged[e.name]) for e in entries}
        owned: dict[nn.Module, list[tuple[Entry, str]]] = {}
        for entry in entries:
            for module, key in inventory.places_of(entry):
                owned.setdefault(module, []).append((entry, key))

        def adopt_assignments(module: nn.Module) -> None:
            for entry, key in owned.get(module, ()):
                _adopt(module, key, entry, stand_ins[id(entry.tensor)], paged[entry.name])

        adapters = {
            name: config for _, m in inventory.modules() for name, config in vars(m).get("peft_config", {}).items()
        }
        pager, seen = Pager(list(paged.values()), self._gather), set[nn.Module]()
        order = [pair for model in inventory.models.values() for pair in _children_first(model, None, seen)]
        with (
            Sandbox(inventory.modules(), stand_ins),
            torch.random.fork_rng(devices=[]),
            torch.no_grad(),
            torch.device("cpu"),
        ):
            torch.default_generator.manual_seed(self._seed)
            with pager:
                for module, owner in order:
                    # A model with nothing to fill, or such a part of one, costs no time.
                    if not any(entry.name in lacking for part in module.modules() for entry, _ in owned.get(part, ())):
                        continue
                    _own_initialiser(module, owner, adapters) if init is True else init(module)
                    for part in module.modules():
                        adopt_assignments(part)
                    pager.drop_unwanted_writes()
            pager.flush()
        self.digests.update(pager.digests)
        return {name for name in lacking if not paged[name].has_values}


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
    setattr(module, key, stand_in)
