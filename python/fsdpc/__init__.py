"""fsdpc compiles fully sharded data-parallel training of PyTorch models."""

from ._export import export
from ._trainer import StepResult, Trainer
from .errors import CaptureError, CommunicationError, CompileError, Error, StepError

__all__ = [
    "CaptureError",
    "CommunicationError",
    "CompileError",
    "Error",
    "StepError",
    "StepResult",
    "Trainer",
    "export",
]
