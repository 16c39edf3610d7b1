"""Keeps a parameter and its `.grad` in the runtime's memory, with the meaning that they have under FSDP2."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef

from .._capture.backward import gradient_dtype
from .._native.calls import NativeCalls, move_memory
from .._support.device import tensor_over


@dataclass
class Reduction:
    """How one `fully_shard` call wants its gradients."""

    # Their sum over the ranks is divided by this.
    divisor: float
    # Both must be true for a backward to show its sum in `.grad`.
    syncs: bool = True
    all_reduces: bool = True


class Shard:
    """One parameter. `shape` is the one that programs declare."""

    def __init__(self, number: int, name: str, parameter: DTensor, reduction: Reduction) -> None:
        self.number, self.name, self.reduction = number, name, reduction
        # It is a DTensor that passes for an `nn.Parameter`.
        self.parameter: Any = parameter
        self.dtype, self.device = parameter.dtype, parameter._local_tensor.device
        self.shape = tuple(parameter.shape) or (parameter.device_mesh.shape[-1],)
        self._weights: Tensor | None = None
        self._sum: Tensor | None = None
        # Whether the gradient shard holds a sum over the ranks that has yet to be divided and shown.
        self._is_pending = False
        # The `.grad` that the pending sum includes, because it lies in the shard.
        self._included: Tensor | None = None
        # The storage through which the script may still see the gradient shard.
        self._shown: StorageWeakRef | None = None

    def adopt(self, calls: NativeCalls) -> None:
        """Moves the parameter's values into the runtime, unless they are there."""
        local = self.parameter._local_tensor
        if self._weights is not None and (local.data_ptr() == self._weights.data_ptr() or not local.numel()):
            return
        # A part without elements does not tell where it lies.
        self._weights, flat = (calls.trainer.part(self.number, self.dtype).view.to(self.device) for _ in range(2))
        home = flat.view(local.shape)
        with torch.no_grad():
            home.copy_(local)
        if local.numel() and local.is_contiguous() and local.untyped_storage().nbytes() == local.nbytes:
            # A state dict that was taken earlier stays an alias of the parameter.
            move_memory(local.untyped_storage(), home)
        else:
            self.parameter._local_tensor = home

    def _over_gradient(self, calls: NativeCalls, dtype: torch.dtype) -> Tensor:
        address = calls.gradient_address(self.number) if self._sum is None else self._sum.data_ptr()
        elements = self.parameter._local_tensor.numel()
        return tensor_over(address, elements, dtype, self.device, calls.trainer)

    def open_sum(self, calls: NativeCalls) -> bool:
        """Prepares the gradient shard for a reduction, and returns whether that has to add to it."""
        if self._is_pending:
            return True
        self._is_pending = True
        if self._sum is None:
            self._sum = self._over_gradient(calls, gradient_dtype(self.dtype))
        gradient = self.parameter.grad
        is_in_shard = isinstance(gradient, DTensor) and gradient._local_tensor.data_ptr() == self._sum.data_ptr()
        if is_in_shard and gradient.dtype == self._sum.dtype and self._syncs():
            # Meanwhile autograd may add to `.grad` itself, as from a penalty on the shard, and at the scale of a mean.
            self._included, self.parameter.grad = gradient, None
            self._sum.mul_(self.reduction.divisor)
            return True
        # The script may have kept an earlier gradient, and PyTorch would leave that as it is.
        shown = None if self._shown is None else torch.UntypedStorage._new_with_weak_ptr(self._shown.cdata)
        if shown is not None and shown.nbytes():
            move_memory(shown, self._sum.view(torch.uint8)[: shown.nbytes()].clone())
        self._shown = None
        return False

    def zero_sum(self) -> None:
        assert self._sum is not None
        self._sum.zero_()

    def drop_sum(self) -> None:
        self._is_pending, self._included = False, None

    def _syncs(self) -> bool:
        return self.reduction.syncs and self.reduction.all_reduces

    def is_due(self) -> bool:
        return self._is_pending and self._syncs()

    def _show(self, calls: NativeCalls) -> None:
        assert self._sum is not None
        parameter, included = self.parameter, self._included
        self._is_pending, self._included = False, None
        if included is not None:
            parameter.grad = included if parameter.grad is None else included.add_(parameter.grad)
            return
        mean = self._sum.view(parameter._local_tensor.shape)
        if parameter.grad is not None:
            if parameter.grad.placements != parameter.placements:
                parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
            parameter.grad._local_tensor.add_(mean)
            return
        local = self._over_gradient(calls, self.dtype).view(mean.shape)
        if self.dtype != mean.dtype:
            local.copy_(mean.to(self.dtype))
        self._shown = StorageWeakRef(local.untyped_storage())
        parameter.grad = DTensor(local, parameter._spec, requires_grad=False)


def show_gradients(shards: Iterable[Shard], calls: NativeCalls) -> list[Shard]:
    """Turns the sums that are due into means in `.grad`, and returns their shards."""
    due = [shard for shard in shards if shard.is_due()]
    # The host is about to read what the GPU has sent it.
    if any(shard.device != calls.trainer.device for shard in due):
        torch.cuda.current_stream(calls.trainer.device).synchronize()
    if divided := [shard for shard in due if shard.reduction.divisor != 1]:
        sums: Any = [shard._sum for shard in divided]
        torch._foreach_div_(sums, [shard.reduction.divisor for shard in divided])
    for shard in due:
        shard._show(calls)
    return due
