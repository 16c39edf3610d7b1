"""`fsdpc.fully_shard`: FSDP2's interface, with compiled forward and backward behind it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy
from torch.distributed.tensor import DTensor, Shard
from torch.utils.weak import WeakIdKeyDictionary

from .._compile.options import Mesh, mesh_text
from .._sharded.interception import intercept, stop_intercepting
from .._sharded.session import session_of
from .._sharded.shards import Reduction
from .._sharded.tensors import SPLIT, split, split_parameter
from .._sharded.unit import IGNORED, UNIT, Options, Place, Unit, units_in
from .fsdp_module import sharded_class

Modules = TypeVar("Modules", nn.Module, list[nn.Module])

# transformers keeps the ranks' `generate` in step for a module with the first, and Dynamo then wants the second.
_MARKS = ("_is_fsdp_managed_module", "_fsdp_use_orig_params")
# By a parameter, the shard that has taken its place. A later call finds a tied parameter here.
_replacements = WeakIdKeyDictionary()


def _checked_modules(module: object) -> list[nn.Module]:
    modules: list[Any] = list(module) if isinstance(module, list | tuple) else [module]
    if not modules or not all(isinstance(each, nn.Module) for each in modules):
        raise TypeError(f"fully_shard takes a module or a list of modules, not {module!r}")
    for each in modules:
        if isinstance(each, nn.ModuleList | nn.ModuleDict) and type(each).forward is nn.Module.forward:
            raise ValueError(f"a {type(each).__name__} has no forward; call fully_shard on the modules in it")
        if isinstance(each, distributed.fsdp.FSDPModule):
            raise ValueError(f"this {type(each).__name__} is sharded already")
    inner = {below for each in modules for below in each.modules() if below is not each}
    return [each for each in dict.fromkeys(modules) if each not in inner]


def _checked_mesh(mesh: DeviceMesh | None) -> DeviceMesh:
    if mesh is None:
        if not distributed.is_initialized():
            distributed.init_process_group()
        return init_device_mesh("cuda" if torch.cuda.is_available() else "cpu", (distributed.get_world_size(),))
    if mesh.ndim not in (1, 2) or mesh.device_type not in ("cpu", "cuda"):
        raise ValueError(f"fully_shard takes a 1-D or 2-D mesh of CPUs or CUDA GPUs, not {mesh}")
    return mesh


def _own_modules(modules: Sequence[nn.Module]) -> Iterator[nn.Module]:
    """These and their submodules, but for those of earlier calls."""
    seen, pending = set(), list(reversed(modules))
    while pending:
        module = pending.pop()
        if module not in seen and not isinstance(module, distributed.fsdp.FSDPModule):
            seen.add(module)
            pending += reversed(list(module.children()))
            yield module


def _check_parameter(name: str, parameter: Tensor, placement_fn: Callable[[Any], Any] | None) -> None:
    if isinstance(parameter, DTensor) and vars(parameter).get(SPLIT):
        return
    if isinstance(parameter, DTensor):
        raise NotImplementedError(
            f"the parameter '{name}' is a DTensor already; for tensor parallelism, pass a plain model, and "
            "mesh={'tensor': N}"
        )
    if type(parameter) is not nn.Parameter or parameter.layout != torch.strided:
        raise NotImplementedError(f"the parameter '{name}' is a {type(parameter).__name__}; name it in ignored_params")
    if parameter.requires_grad and parameter.is_complex():
        raise NotImplementedError(f"the parameter '{name}' is complex; keep it as real numbers, with view_as_real")
    if placement_fn is not None and not isinstance(placement_fn(parameter), Shard | None):
        raise NotImplementedError(f"shard_placement_fn gives '{name}' a mesh of its own, which is not supported")


def _dtype_under(policy: MixedPrecisionPolicy, parameter: Tensor) -> torch.dtype | None:
    override = getattr(policy, "param_dtype_override_fn", None)
    return ((override and override(parameter)) or policy.param_dtype) if parameter.is_floating_point() else None


def _shard_of(parameter: Tensor, mesh: DeviceMesh, device: torch.device) -> Any:
    if isinstance(parameter, DTensor):
        return parameter
    if parameter not in _replacements or _replacements[parameter].device_mesh != mesh:
        _replacements[parameter] = split_parameter(parameter, mesh, device)
    return _replacements[parameter]


def _add_state_dict_hooks(module: nn.Module, unit: Unit) -> None:
    def before_save(*_: object) -> None:
        unit.session.reshard(unit)

    def before_load(own: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        """A whole tensor is taken as well as a DTensor."""
        unit.session.reshard(unit)
        if unit.offloads:
            torch.cuda.current_stream(unit.device).synchronize()
        for key, parameter in own._parameters.items():
            given = state.get(prefix + key)
            if isinstance(parameter, DTensor) and isinstance(given, Tensor) and not isinstance(given, DTensor):
                state[prefix + key] = split(given, unit.mesh, unit.shard_device)

    unit.hooks += (
        module.register_state_dict_pre_hook(before_save),
        module.register_load_state_dict_pre_hook(before_load),
    )


def fully_shard(
    module: Modules,
    *,
    mesh: DeviceMesh | Mesh | None = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: Callable[[nn.Parameter], Any] | None = None,
    mp_policy: MixedPrecisionPolicy = MixedPrecisionPolicy(),  # noqa: B008
    offload_policy: OffloadPolicy = OffloadPolicy(),  # noqa: B008
    ignored_params: Collection[nn.Parameter] | None = None,
    dp_mesh_dims: None = None,
    compile: bool = True,
    **options: Any,
) -> Modules:
    """Shards a module's parameters in place, as `torch.distributed.fsdp.fully_shard` does, and returns the module.

    Call it on the blocks and then on the root, before making the optimizer. The first call of the model compiles it.

    Args:
        mesh: 1-D, or 2-D to replicate over the first dimension. By default, all ranks. For the root it may also
            be the axes, as for `Trainer`. The parameters are then split over all ranks.
        reshard_after_forward: For a module that runs in PyTorch; a number counts as true. A compiled backward always
            gathers again.
        shard_placement_fn: It is accepted, but parameters are always split along dimension 0.
        mp_policy: FSDP2's. Gradients are reduced in at least float32, whatever `reduce_dtype` is.
        offload_policy: With `CPUOffloadPolicy` on a GPU, the shards and their gradients lie in pinned memory of the
            host, where the optimizer then runs.
        ignored_params: These are neither sharded, moved nor reduced.
        dp_mesh_dims: It is not supported.
        compile: If false, the module and all in it run in PyTorch, without a warning.
        options: For the root: `bucket_bytes`, `compiler_flags`, `gemm`, `share_gpus`, `stress` and `timeout`, as for
            `Trainer`.
    """
    modules, checked = _checked_modules(module), Options.checked(options)
    axes, mesh = (None, _checked_mesh(mesh)) if isinstance(mesh, DeviceMesh) else (mesh, _checked_mesh(None))
    checked = dataclasses.replace(checked, mesh=mesh_text(axes, mesh.size()))
    device = torch.device("cpu") if mesh.device_type == "cpu" else torch.device("cuda", torch.cuda.current_device())
    if dp_mesh_dims is not None:
        raise NotImplementedError("dp_mesh_dims is not supported; pass the data-parallel dimensions as the mesh")
    offloads = isinstance(offload_policy, CPUOffloadPolicy) and device.type != "cpu"
    if offloads and mesh.ndim == 2 and mesh.shape[1] == 1:
        raise NotImplementedError("CPUOffloadPolicy needs a 1-D mesh, or one that shards over more than one rank")
    if not isinstance(reshard_after_forward, int | None):
        raise ValueError(
            f"reshard_after_forward must be a truth value, a number or None, not {reshard_after_forward!r}"
        )

    own, ignored = list(_own_modules(modules)), set(map(id, ignored_params or ()))
    held = {(each, key): tensor for each in own for key, tensor in each._parameters.items() if tensor is not None}
    found: dict[Place, Tensor] = {place: tensor for place, tensor in held.items() if id(tensor) not in ignored}
    paths = {each: path for top in modules for path, each in top.named_modules()}
    for (owner, key), parameter in found.items():
        _check_parameter(f"{paths[owner]}.{key}".removeprefix("."), parameter, shard_placement_fn)

    session = session_of(mesh)
    places = {place: _dtype_under(mp_policy, parameter) for place, parameter in found.items()}
    reshards = None if reshard_after_forward is None else bool(reshard_after_forward)
    unit = Unit(
        session.next_number(),
        modules,
        places,
        mesh,
        device,
        mp_policy,
        Reduction(mesh.size()),
        reshards,
        compile,
        checked,
        offloads,
    )
    unit.session = session
    session.add(unit)
    for owner, key in held.keys() - found.keys():
        vars(owner).setdefault(IGNORED, set()).add(key)
    for (owner, key), parameter in found.items():
        setattr(owner, key, _shard_of(parameter, mesh, unit.shard_device))
    for owner in dict.fromkeys(owner for owner, _ in found):
        _add_state_dict_hooks(owner, unit)
    for each in own:
        for buffer in each._buffers.values():
            if buffer is not None and not buffer.is_meta:
                buffer.data = buffer.to(device)
        vars(each).update(dict.fromkeys(_MARKS, True))
    for inner in (inner for each in modules for inner in units_in(each)):
        if inner.parent is None and inner.tree is None and inner.mesh == mesh:
            inner.parent = unit
    for each in modules:
        vars(each)[UNIT] = unit
        each.__class__ = sharded_class(cast(Any, type(each)))
    intercept(unit)
    return module


def undo_fully_shard(root: nn.Module) -> None:
    """Takes from the modules all that `fully_shard` has given them, apart from their parameters."""
    for unit in list(units_in(root)):
        unit.session.reshard(unit)
        for hook in unit.hooks:
            hook.remove()
        for module in unit.modules:
            module.__class__ = type(module).__bases__[-1]
        unit.tree = None
    for module in root.modules():
        stop_intercepting(module)
        for name in (UNIT, IGNORED, *_MARKS):
            vars(module).pop(name, None)
