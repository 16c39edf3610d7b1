"""DTensors that are split as the runtime splits parameters: by rows, over the mesh's last dimension."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta


def placements_on(mesh: DeviceMesh, dims: int) -> tuple[Placement, ...]:
    """Every rank holds a scalar."""
    return *[Replicate()] * (mesh.ndim - 1), Shard(0) if dims else Replicate()


def rows_of(whole: Tensor, mesh: DeviceMesh) -> Tensor:
    """A view of this rank's part."""
    if not whole.dim():
        return whole
    per_rank, index = -(-len(whole) // mesh.shape[-1]), mesh.get_local_rank(mesh.ndim - 1)
    return whole[index * per_rank : (index + 1) * per_rank]


def split(whole: Tensor, mesh: DeviceMesh, device: torch.device) -> DTensor:
    """A copy of this rank's part of a tensor that all ranks have. No other rank is involved."""
    local = rows_of(whole.detach(), mesh).to(device, memory_format=torch.contiguous_format, copy=True)
    meta = TensorMeta(whole.shape, torch.empty(whole.shape, device="meta").stride(), whole.dtype)
    return DTensor(local, DTensorSpec(mesh, placements_on(mesh, whole.dim()), tensor_meta=meta), requires_grad=False)


def move_memory(storage: torch.UntypedStorage, target: Tensor) -> None:
    """Has every tensor over `storage` lie in the memory of `target`, which is of the same size and is used up."""
    storage._swap_data_ptr_(target.untyped_storage())  # type: ignore[attr-defined]
