"""Shards a model for a framework that would otherwise wrap it in DDP, and keeps DDP's checkpoints."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from .._compile.options import mesh_text
from .._model.released import ReplacedParameter, release, restore
from .._sharded.interception import intercept
from .._sharded.mixing import shards_as_wholes
from .._sharded.optimizers import replace_parameters, split_state
from .._sharded.tensors import copy_to_save, split_parameter
from .._sharded.unit import Options, Unit, unit_of, units_in
from .._state.process_group import ensure_process_group
from ..errors import CaptureError
from .fully_shard import fully_shard, undo_fully_shard

_PASSED_ON = ("compile", "mesh", "mp_policy", "reshard_after_forward")
_LISTS = (nn.ModuleList, nn.Sequential)


def check_options(options: Mapping[str, Any]) -> None:
    Options.checked({name: value for name, value in options.items() if name not in _PASSED_ON}, _PASSED_ON)


def _has_layers(module: nn.Module) -> bool:
    return any(True for child in module.children() for _ in child.parameters())


def _blocks_in(module: nn.Module, names: frozenset[str]) -> Iterator[nn.Module]:
    """Those of the classes that transformers names, and elsewhere the outermost members of lists that have layers."""
    names |= frozenset(getattr(module, "_no_split_modules", None) or ())
    for child in module.children():
        is_member = isinstance(module, _LISTS) and not isinstance(child, nn.ModuleList | nn.ModuleDict)
        if type(child).__name__ in names or (is_member and not names and _has_layers(child)):
            yield child
        else:
            yield from _blocks_in(child, names)


class ShardedModel:
    """Collective. All ranks start from rank 0's weights and buffers. `options` are those of `fully_shard`."""

    def __init__(self, model: nn.Module, device: torch.device, options: Mapping[str, Any]) -> None:
        if any(isinstance(each, DTensor) for each in model.parameters()):
            raise CaptureError("the model is sharded already; leave out its other sharding")
        if missing := [name for name, each in (*model.named_parameters(), *model.named_buffers()) if each.is_meta]:
            raise CaptureError(f"'{missing[0]}' is on meta; load the model's weights first")
        ensure_process_group(device)
        self.model = model
        given, ranks = options.get("mesh"), distributed.get_world_size()
        self.mesh: DeviceMesh = given if isinstance(given, DeviceMesh) else init_device_mesh(device.type, (ranks,))
        axes = mesh_text(None if given is self.mesh else given, ranks)
        if self.mesh.size() != ranks:
            raise ValueError("the mesh must have all ranks, since the framework deals its batches to all")
        self._device = device
        # Quantised weights have classes of their own, and stay whole.
        whole = {each for each in model.parameters() if type(each) is not nn.Parameter and not each.requires_grad}
        self._optimizers: list[torch.optim.Optimizer] = []
        self._buffer_homes = {name: each.device for name, each in model.named_buffers()}
        for name, each in model.named_parameters():
            if type(each) is not nn.Parameter and each not in whole:
                raise CaptureError(f"the parameter '{name}' is a {type(each).__name__}, which cannot be sharded")
        # By each parameter that the model had.
        self._shards: dict[Tensor, Any] = {each: self._shard(each) for each in model.parameters() if each not in whole}
        self._replace(self._shards)
        self.share_buffers()
        for module in (*dict.fromkeys(_blocks_in(model, frozenset())), model):
            fully_shard(module, **{**options, "mesh": self.mesh, "ignored_params": whole})
        self.root: Unit = unit_of(model)  # type: ignore[assignment]
        self.root.options = dataclasses.replace(self.root.options, mesh=axes)
        for unit in units_in(model):
            unit.keeps_writes = True
        # It is left open if the model stays sharded.
        self._mixing = contextlib.ExitStack()
        self._mixing.enter_context(shards_as_wholes(self.root))

    @torch.no_grad()
    def share_buffers(self) -> None:
        """Collective. All ranks get rank 0's."""
        for buffer in self.model.buffers():
            buffer.data.copy_(self._of_rank_zero(buffer))

    def _of_rank_zero(self, tensor: Tensor) -> Tensor:
        copy = tensor.detach().to(self._device, memory_format=torch.contiguous_format, copy=True)
        distributed.broadcast(copy.reshape(-1).view(torch.uint8), 0)
        return copy

    def _shard(self, parameter: nn.Parameter) -> Tensor:
        home, parameter.data = parameter.device, self._of_rank_zero(parameter)
        shard = split_parameter(parameter, self.mesh, self._device)
        release(parameter, home, ReplacedParameter)
        return shard

    def _replace(self, new: Mapping[Any, Tensor]) -> None:
        for module in self.model.modules():
            for key in [key for key, each in module._parameters.items() if each in new]:
                setattr(module, key, new[module._parameters[key]])
        for optimizer in self._optimizers:
            replace_parameters(optimizer, new)

    def take_on(self, optimizer: torch.optim.Optimizer) -> None:
        """Gives an optimizer the shards in the place of the parameters that the model had."""
        self._optimizers.append(optimizer)
        replace_parameters(optimizer, self._shards)
        split_state(optimizer)

    def compile_children(self) -> None:
        """For a root whose methods call its submodules, and which is never called itself."""
        self.root.regions = {child for child in self.model.children() if _has_layers(child)}
        intercept(self.root)

    def _reshard(self) -> None:
        for unit in units_in(self.model):
            unit.session.reshard(unit)

    def unshard_for_good(self) -> None:
        """Collective. The model is a plain one again, on the devices that it came from."""
        self.root.session.wait_for_ranks(self.root)
        self._mixing.close()
        self.share_buffers()
        undo_fully_shard(self.model)
        self.model.zero_grad()
        # The runtime's own memory is freed before the whole weights come.
        for shard in self._shards.values():
            shard._local_tensor = shard._local_tensor.clone()
        gc.collect()
        for parameter, shard in self._shards.items():
            restore(parameter, shard.detach().full_tensor().to(parameter.device, copy=True))
            parameter.requires_grad = shard.requires_grad
        self._replace({shard: parameter for parameter, shard in self._shards.items()})
        self._shards = {}
        for name, buffer in self.model.named_buffers():
            buffer.data = buffer.to(self._buffer_homes.get(name, buffer.device))

    @contextlib.contextmanager
    def whole_for_saving(self, is_writer: bool) -> Iterator[None]:
        """Collective. In the block, a rank that writes has plain parameters on the CPU, and the others on meta."""
        self.root.session.wait_for_ranks(self.root)
        self._reshard()
        copies: dict[Any, nn.Parameter] = {
            each: nn.Parameter(copy_to_save(each, is_writer), each.requires_grad)
            for each in self.model.parameters()
            if isinstance(each, DTensor)
        }
        with contextlib.ExitStack() as stack:
            for module in self.model.modules():
                own = {key: copies[each] for key, each in module._parameters.items() if each in copies}
                stack.enter_context(mock.patch.dict(module._parameters, own))
            yield
