"""fsdpc compiles fully sharded data-parallel training of PyTorch models."""

import importlib
from typing import TYPE_CHECKING, Any

# First, because it refuses a PyTorch with which the others may not even import.
from ._support.install import __version__

# isort: split
from . import optim
from ._compile.plan import Plan
from ._frontends.export import export
from ._frontends.profile import Profile
from ._frontends.signals import StopSignals
from ._frontends.steps import StepResult
from ._frontends.trainer import Trainer
from ._state.checkpoints import Checkpoint
from ._state.weights import Shard
from .errors import CaptureError, CommunicationError, CompileError, DeviceError, Error, StateError, StepError

if TYPE_CHECKING:
    from torch.distributed.fsdp import (
        CPUOffloadPolicy,
        MixedPrecisionPolicy,
        OffloadPolicy,
        register_fsdp_forward_method,
    )

    from ._frontends.fsdp_module import FSDPModule
    from ._frontends.fully_shard import fully_shard
    from ._frontends.hugging_face import prepare

# These need `torch.distributed.tensor`, which is slow to import.
_ON_DEMAND = {
    "CPUOffloadPolicy": "torch.distributed.fsdp",
    "FSDPModule": "fsdpc._frontends.fsdp_module",
    "MixedPrecisionPolicy": "torch.distributed.fsdp",
    "OffloadPolicy": "torch.distributed.fsdp",
    "fully_shard": "fsdpc._frontends.fully_shard",
    "prepare": "fsdpc._frontends.hugging_face",
    "register_fsdp_forward_method": "torch.distributed.fsdp",
}


def __getattr__(name: str) -> Any:
    if name == "lightning":
        return importlib.import_module("fsdpc.lightning")
    if name not in _ON_DEMAND:
        raise AttributeError(f"module 'fsdpc' has no attribute {name!r}")
    return getattr(importlib.import_module(_ON_DEMAND[name]), name)


__all__ = [
    "CPUOffloadPolicy",
    "CaptureError",
    "Checkpoint",
    "CommunicationError",
    "CompileError",
    "DeviceError",
    "Error",
    "FSDPModule",
    "MixedPrecisionPolicy",
    "OffloadPolicy",
    "Plan",
    "Profile",
    "Shard",
    "StateError",
    "StepError",
    "StepResult",
    "StopSignals",
    "Trainer",
    "__version__",
    "export",
    "fully_shard",
    "optim",
    "prepare",
    "register_fsdp_forward_method",
]
