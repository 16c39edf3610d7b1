"""A unit's whole parameters, for the times when it runs in PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .._native.calls import NativeCalls, Whole
from .shards import Shard
from .tensors import rows_of
from .turns import Subject
from .unit import Place, Unit

_FREED = "this whole parameter has been resharded; take it from its module after unshard(), or inside forward"
# Older releases of PyTorch cannot take such a message back, and crash on the missing memory, as under FSDP2.
_CAN_FORBID_ACCESS = hasattr(torch._C, "_clear_storage_data_ptr_access_error_msg")


def _allocate(tensor: Tensor) -> None:
    storage = tensor.untyped_storage()
    if _CAN_FORBID_ACCESS:
        torch._C._clear_storage_data_ptr_access_error_msg(storage._cdata)
    if storage.nbytes() != tensor.nbytes:
        storage.resize_(tensor.nbytes)


def _free(tensor: Tensor) -> None:
    storage = tensor.untyped_storage()
    if storage.nbytes():
        storage.resize_(0)
        if _CAN_FORBID_ACCESS:
            torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, _FREED)


@dataclass(frozen=True)
class _Member:
    shard: Shard
    places: list[Place]
    # In the shard's declared shape. It has no memory while the unit is sharded.
    memory: Tensor
    # What the module gets, over that memory.
    leaf: nn.Parameter


class WholeParameters:
    """They keep their storages, which only shrink and grow, so that what autograd has saved is valid again in backward.

    `on_gradient` is called when one of them has got a gradient. The caller has the ranks agree on each collective.
    """

    def __init__(
        self,
        unit: Unit,
        subject: Subject,
        shards: Mapping[Place, Shard],
        calls: NativeCalls,
        on_gradient: Callable[[], None],
    ) -> None:
        self.unit, self.subject, self._calls = unit, subject, calls
        places: dict[Shard, list[Place]] = {}
        for place in unit.places:
            places.setdefault(shards[place], []).append(place)
        self._members = [self._member(shard, own, on_gradient) for shard, own in places.items()]
        self.has_values = False
        self.is_in_modules = False
        # It is set once a backward has been differentiated, since nothing tells when that graph will read them.
        self.keeps_memory = False
        self._ticket: int | None = None
        # Each `requires_grad` as it was put into the modules.
        self._flags: list[bool] = []
        # The calls that are running with them, and whether the script has asked for them itself.
        self.users = 0
        self.is_pinned = False
        # By whether it is in backward: what was gathered next, the last time.
        self.successors: dict[bool, WholeParameters] = {}

    def _member(self, shard: Shard, places: list[Place], on_gradient: Callable[[], None]) -> _Member:
        dtype = self.unit.places[places[0]] or shard.dtype
        memory = torch.empty(shard.shape, dtype=dtype, device=self._calls.trainer.device)
        leaf = nn.Parameter(memory if shard.parameter.dim() else memory[0], requires_grad=dtype.is_floating_point)
        if leaf.requires_grad:
            leaf.register_post_accumulate_grad_hook(lambda _: on_gradient())
        _free(memory)
        return _Member(shard, places, memory, leaf)

    def __bool__(self) -> bool:
        return bool(self._members)

    def leaves(self) -> dict[int, Shard]:
        """By the id of a whole parameter."""
        return {id(member.leaf): member.shard for member in self._members}

    def start_gather(self) -> None:
        for member in self._members:
            _allocate(member.memory)
        self._ticket = self._calls.gather([Whole(m.shard.number, m.memory.dtype, m.memory) for m in self._members])
        self.has_values = True

    def help_gather(self) -> None:
        self._calls.wait(self._calls.gather([Whole(m.shard.number, m.memory.dtype, None) for m in self._members]))

    def _wait(self) -> None:
        ticket, self._ticket = self._ticket, None
        if ticket is not None:
            self._calls.wait(ticket)

    def is_unused(self) -> bool:
        """Whether it has been prefetched, and nothing has waited for it."""
        return self._ticket is not None

    def put_in(self) -> None:
        self._wait()
        self._flags = [member.shard.parameter.requires_grad for member in self._members]
        for member, flag in zip(self._members, self._flags, strict=True):
            # Scripts and libraries mark parameters with attributes of their own.
            vars(member.leaf).update(vars(member.shard.parameter))
            member.leaf.requires_grad = flag
            if flag and member.leaf._backward_hooks is not member.shard.parameter._backward_hooks:
                member.leaf._backward_hooks = member.shard.parameter._backward_hooks
            for module, key in member.places:
                module._parameters[key] = member.leaf
        self.is_in_modules = True

    def take_out(self) -> None:
        """The modules get their shards back, and the whole parameters keep their values."""
        for member, flag in zip(self._members, self._flags, strict=True) if self.is_in_modules else ():
            if member.leaf.requires_grad != flag:
                member.shard.parameter.requires_grad = not flag
            for module, key in member.places:
                if module._parameters.get(key) is member.leaf:
                    module._parameters[key] = member.shard.parameter
        self.is_in_modules = False

    @torch.no_grad()
    def write_back(self) -> None:
        """Copies this rank's rows into the shards, which nothing else may have changed since the gather."""
        for member in self._members:
            local, rows = member.shard.parameter._local_tensor.data, rows_of(member.leaf.data, self.unit.mesh)
            local.copy_(rows if rows.dtype == local.dtype else torch.where(rows == local.to(rows.dtype), local, rows))

    def release(self) -> None:
        self._wait()
        self.take_out()
        for member in self._members if self.has_values and not self.keeps_memory else ():
            _free(member.memory)
        self.has_values = self.is_pinned = False

    def with_gradients(self) -> list[int]:
        return [number for number, member in enumerate(self._members) if member.leaf.grad is not None]

    def drop_gradients(self) -> None:
        for member in self._members:
            member.leaf.grad = None

    def start_reduce(self, numbers: Sequence[int], is_idle: bool) -> tuple[int, list[Whole]]:
        """Of the members with these numbers. It returns the ticket, and what has to stay alive until that is done."""
        wholes = []
        for member in (self._members[number] for number in numbers):
            gradient = None if is_idle else member.leaf.grad
            if gradient is not None:
                gradient, member.leaf.grad = gradient.detach().to_dense().expand(member.shard.shape).contiguous(), None
            dtype = member.shard.dtype if gradient is None else gradient.dtype
            wholes.append(Whole(member.shard.number, dtype, gradient, member.shard.open_sum(self._calls)))
        return self._calls.reduce(wholes), wholes
