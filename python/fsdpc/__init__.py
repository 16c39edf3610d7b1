"""fsdpc compiles fully sharded data-parallel training of PyTorch models."""

# First, because it refuses a PyTorch with which the others may not even import.
from ._support.install import __version__

# isort: split
from . import optim
from ._compile.plan import Plan
from ._frontends.export import export
from ._frontends.profile import Profile
from ._frontends.signals import StopSignals
from ._frontends.trainer import StepResult, Trainer
from ._state.checkpoints import Checkpoint
from ._state.weights import Shard
from .errors import CaptureError, CommunicationError, CompileError, DeviceError, Error, StateError, StepError

__all__ = [
    "CaptureError",
    "Checkpoint",
    "CommunicationError",
    "CompileError",
    "DeviceError",
    "Error",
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
    "optim",
]
