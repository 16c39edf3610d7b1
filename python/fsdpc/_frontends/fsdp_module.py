"""The methods that `fully_shard` gives a module."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, NoReturn, cast

from torch import nn
from torch.distributed import fsdp

from .._sharded.unit import Unit, unit_of, units_in

# These tune FSDP2's streams, buffers and prefetching, which the compiler schedules itself. None changes a result.
_HINTS = [
    "set_allocate_memory_from_process_group_for_comm",
    "set_force_sum_reduction_for_comms",
    "set_is_last_backward",
    "set_keep_unsharded_storage",
    "set_modules_to_backward_prefetch",
    "set_modules_to_forward_prefetch",
    "set_post_optim_event",
    "set_reduce_scatter_max_input_buffers",
    "set_reduce_scatter_unused_params",
    "set_reshard_after_backward",
    "set_separate_reduce_scatter_group",
    "set_symm_mem_for_comm",
    "set_unshard_in_backward",
    "set_unshard_in_current_stream",
    "_set_unshard_async_op",
]


class _Handle(fsdp.UnshardHandle):
    """The parameters are there by the time that the script gets it."""


class FSDPModule(fsdp.FSDPModule):
    """A subclass of FSDP2's, so that scripts and libraries recognise a sharded module."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # A slice of a sharded `nn.Sequential` is a plain one.
        return cls.__mro__[cls.__mro__.index(fsdp.FSDPModule) + 1](*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        unit = self._get_fsdp_state()
        return unit.session.call(unit, self, super().__call__, args, kwargs)  # type: ignore[misc]

    def __deepcopy__(self, memo: object) -> NoReturn:
        raise TypeError("a sharded module cannot be copied; copy it before fully_shard, or use its state dict")

    def _get_fsdp_state(self) -> Any:
        return unit_of(cast(nn.Module, self))

    def _units(self, recurse: bool) -> Iterable[Unit]:
        return units_in(cast(nn.Module, self)) if recurse else [self._get_fsdp_state()]

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.reshard()
        return super(fsdp.FSDPModule, self)._apply(*args, **kwargs)  # type: ignore[misc]

    def unshard(self, async_op: bool = False) -> fsdp.UnshardHandle | None:
        """Collective. Gives the module its own whole parameters, until it reshards or the next backward ends."""
        unit = self._get_fsdp_state()
        unit.session.unshard(unit)
        return _Handle() if async_op else None

    def reshard(self) -> None:
        unit = self._get_fsdp_state()
        unit.session.reshard(unit)

    def reset_iter_state(self) -> None:
        """What a failed forward or backward has left is cleared by the next call in any case."""
        for unit in self._units(recurse=True):
            unit.session.reshard(unit)

    def set_requires_gradient_sync(self, requires_gradient_sync: bool, *, recurse: bool = True) -> None:
        """While it is off, gradients add up out of sight. They are reduced all the same, and so stay sharded."""
        for unit in self._units(recurse):
            unit.reduction.syncs, unit.reduction.all_reduces = requires_gradient_sync, True

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        for unit in self._units(recurse):
            unit.reduction.all_reduces = requires_all_reduce or unit.mesh.ndim == 1

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        if not isinstance(reshard_after_forward, bool):
            raise ValueError(f"reshard_after_forward must be True or False, not {reshard_after_forward!r}")
        for unit in self._units(recurse):
            unit.reshards_after_forward = reshard_after_forward

    def set_gradient_divide_factor(self, factor: float, *, recurse: bool = False) -> None:
        for unit in self._units(recurse):
            unit.reduction.divisor = factor

    def set_reduce_scatter_divide_factor(self, factor: float) -> None:
        self.set_gradient_divide_factor(factor)


def _ignored(self: object, *args: object, **kwargs: object) -> None:
    """It has no effect on a compiled model."""


def _refused(name: str, self: object, *args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(f"fsdpc has no {name}: it schedules and runs the collectives itself; leave the call out")


for _name in vars(fsdp.FSDPModule):
    if _name in _HINTS:
        setattr(FSDPModule, _name, _ignored)
    elif not _name.startswith("_") and _name not in vars(FSDPModule):
        setattr(FSDPModule, _name, functools.partialmethod(functools.partial(_refused, _name)))


@functools.cache
def sharded_class(original: type) -> type:
    """It keeps the original's name and module, by which libraries look classes up and name them in files."""
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    return type(original.__name__, (FSDPModule, original), names)
