"""DTensors that are split as the runtime splits parameters: by rows, over the mesh's last dimension."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from .._support.trees import map_tensors

# The attribute that tells our parameters from the DTensors of others.
SPLIT = "_fsdpc_split"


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


def split_parameter(whole: Tensor, mesh: DeviceMesh, device: torch.device) -> nn.Parameter:
    """It has the same attributes and hooks, and stays on meta if that is where `whole` is."""
    parameter = nn.Parameter(split(whole, mesh, whole.device if whole.is_meta else device), whole.requires_grad)
    vars(parameter).update({**vars(whole), SPLIT: True})
    for hook in (whole._backward_hooks or {}).values() if whole.requires_grad else ():
        parameter.register_hook(hook)
    for hook in (whole._post_accumulate_grad_hooks or {}).values() if whole.requires_grad else ():
        parameter.register_post_accumulate_grad_hook(hook)
    return parameter


def copy_to_save(tensor: DTensor, is_writer: bool) -> Tensor:
    """Collective. The whole tensor on the CPU or, for a rank that will not write it, on meta."""
    with torch.no_grad():
        return tensor.full_tensor().detach().to("cpu" if is_writer else "meta", copy=True)


def copies_to_save(state: dict[str, Any], is_writer: bool) -> dict[str, Any]:
    """The same for all DTensors in a checkpoint."""
    whole: dict[str, Any] = map_tensors(lambda t: copy_to_save(t, is_writer) if isinstance(t, DTensor) else t, state)
    return whole
