"""What one call of `fully_shard` has asked for."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.utils.hooks import RemovableHandle

from .._support.trees import cast_floats
from .shards import Reduction

# A module, and the name of one of its own parameters.
Place = tuple[nn.Module, str]

# The attributes under which a sharded module has its unit, and any module the keys of its ignored parameters.
UNIT = "_fsdpc_unit"
IGNORED = "_fsdpc_ignored"


@dataclass(frozen=True)
class Options:
    """Those of `Trainer` that a root takes."""

    bucket_bytes: int | None = None
    compiler_flags: Sequence[str] = ()
    gemm: str = "auto"
    # The axes, as the compiler takes them.
    mesh: str = ""
    share_gpus: bool = False
    stress: bool = False
    timeout: float = 1800

    @staticmethod
    def checked(given: Mapping[str, Any], others: Sequence[str] = ()) -> Options:
        """`others` are the names that the caller has taken out."""
        names = [each.name for each in dataclasses.fields(Options) if each.name != "mesh"]
        for name in sorted(set(given) - set(names)):
            known = ", ".join([*others, *names])
            raise TypeError(f"there is no option {name!r} for a model in its script's own loop; there are {known}")
        options = Options(**given)
        if not options.timeout > 0:
            raise ValueError(f"timeout must be positive, not {options.timeout}")
        return options


@dataclass(eq=False)
class Unit:
    """Its parameters are gathered together whenever it runs in PyTorch."""

    # The same on all ranks of the mesh.
    number: int
    modules: list[nn.Module]
    # The dtype that the module gets each of its parameters in; None for the parameter's own.
    places: dict[Place, torch.dtype | None]
    mesh: DeviceMesh
    device: torch.device
    policy: MixedPrecisionPolicy
    reduction: Reduction
    # None stands for true, except in a root.
    reshards_after_forward: bool | None
    compiles: bool
    options: Options
    # Whether its shards and their gradients lie in the host's memory, and not on the GPU.
    offloads: bool = False
    parent: Unit | None = None
    # The `Tree` that it is part of, from the first call on.
    tree: Any = None
    # Submodules that hold no unit, and are to be compiled all the same when they are called by themselves.
    regions: Collection[nn.Module] = ()
    # Whether what a forward in PyTorch writes into the parameters is kept, as under DDP. FSDP2 drops it.
    keeps_writes: bool = False
    hooks: list[RemovableHandle] = field(default_factory=list)
    # The `Session` of its mesh.
    session: Any = field(default=None, repr=False)

    @property
    def shard_device(self) -> torch.device:
        return torch.device("cpu") if self.offloads else self.device

    def ancestors(self) -> list[Unit]:
        return [] if self.parent is None else [self.parent, *self.parent.ancestors()]

    def root(self) -> Unit:
        return self if self.parent is None else self.parent.root()

    def reshards(self) -> bool:
        return self.parent is not None if self.reshards_after_forward is None else self.reshards_after_forward

    def cast_inputs(self, args: Any, kwargs: Any) -> Any:
        dtype = self.policy.param_dtype if self.policy.cast_forward_inputs else None
        return (args, kwargs) if dtype is None else cast_floats((args, kwargs), dtype)

    def cast_output(self, result: Any) -> Any:
        return result if self.policy.output_dtype is None else cast_floats(result, self.policy.output_dtype)

    def with_casts(self, forward: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        args, kwargs = self.cast_inputs(args, kwargs)
        return self.cast_output(forward(*args, **kwargs))

    # torch.distributed.fsdp.register_fsdp_forward_method calls these two around a method.
    def _pre_forward(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self.session.unshard(self)
        return self.cast_inputs(args, kwargs)

    def _post_forward(self, module: nn.Module, args: Any, result: Any) -> Any:
        self.session.end_method(self)
        return self.cast_output(result)


def unit_of(module: nn.Module) -> Unit | None:
    unit: Unit | None = vars(module).get(UNIT)
    return unit


def units_in(module: nn.Module) -> Iterator[Unit]:
    """Each once, the outer ones first."""
    return iter(dict.fromkeys(filter(None, map(unit_of, module.modules()))))
