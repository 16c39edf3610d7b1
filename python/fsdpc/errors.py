"""The exceptions that fsdpc raises."""


class Error(RuntimeError):
    """Base of every error that fsdpc raises on purpose."""

    def __init__(self, message: str = "", code: int = 0) -> None:
        super().__init__(message)
        # An `fsdpc_error_code` of fsdpc/error_codes.h, by which the package tells causes apart.
        self.code = code


class CaptureError(Error):
    """The model, its loss or its optimizer cannot be compiled with its meaning intact."""


class CompileError(Error):
    """`fsdp-compile` failed or is missing."""


class StepError(Error):
    """A call was refused on every rank. Nothing changed, and the trainer still works."""


class CommunicationError(Error):
    """A rank died, left or fell out of step. The job cannot go on."""


class StateError(Error):
    """A state dict or a checkpoint cannot be loaded or saved. It is raised on every rank, and nothing changed."""


class DeviceError(Error):
    """A rank has no device that it can train on. It is raised on every rank."""
