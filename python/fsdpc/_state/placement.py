"""How a rank's parts appear to PyTorch's distributed tensors."""

from __future__ import annotations

import functools
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, distributed

from .._native.runtime import NativeTrainer
from .process_group import process_group

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def is_dtensor(tensor: object) -> bool:
    # Importing the module takes a second, and a process that has not done so has no DTensor.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def whole_of(tensor: Any) -> Tensor:
    """For a DTensor, this is a collective."""
    whole: Tensor = tensor.full_tensor() if is_dtensor(tensor) else tensor
    return whole


@dataclass(frozen=True)
class Placement:
    native: NativeTrainer
    shards: int
    # Whether a rank holds a part of the weights, and does not keep them whole.
    is_split: bool
    is_per_param: bool
    device_type: str
    shares_gpus: bool

    @functools.cached_property
    def _mesh(self) -> DeviceMesh:
        from torch.distributed.device_mesh import init_device_mesh

        size = self.native.size
        has_nccl = self.device_type == "cuda" and not self.shares_gpus
        with process_group(self.native, "cpu:gloo,cuda:nccl" if has_nccl else "gloo"):
            if self.is_split and self.shards < size:
                shape = size // self.shards, self.shards
                return init_device_mesh(self.device_type, shape, mesh_dim_names=("replicate", "shard"))
            return init_device_mesh(self.device_type, (size,))

    @property
    def _placements(self) -> tuple[Any, ...]:
        from torch.distributed.tensor import Replicate, Shard

        return (*[Replicate()] * (self._mesh.ndim - 1), Shard(0) if self.is_split else Replicate())

    def part_or_whole_of(self, tensor: Any) -> Tensor:
        """A DTensor that is split as ours are gives this rank's part, and any other is gathered."""
        if (
            is_dtensor(tensor)
            and self.is_per_param
            and tensor.device_mesh == self._mesh
            and tensor.placements == self._placements
        ):
            part: Tensor = tensor.to_local()
            return part
        return whole_of(tensor)

    def as_dtensor(self, part: Tensor, shape: torch.Size) -> Tensor:
        """`part` is this rank's rows of a tensor of `shape`, flattened. A split scalar gets the shape [1]."""
        from torch.distributed.tensor import DTensor

        mesh, placements = self._mesh, self._placements
        if not self.is_split:
            return DTensor.from_local(part.view(shape), mesh, placements)
        whole = torch.empty(shape or (1,), device="meta")
        per_rank, index = -(-len(whole) // self.shards), distributed.get_rank() % self.shards
        rows = part.view(whole[index * per_rank : (index + 1) * per_rank].shape)
        return DTensor.from_local(rows, mesh, placements, shape=whole.shape, stride=whole.stride())
