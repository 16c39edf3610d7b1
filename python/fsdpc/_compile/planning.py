"""A trainer's options for the planner, as the compiler's flags."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from .._native.runtime import NativeTrainer
from .._support.files import PathLike
from ..errors import CompileError
from .compiler import CachedText

# A module pattern -> its choices.
Pins = Mapping[str, Mapping[str, str | int]]

BUILT_IN_MACHINES = ("cpu", "a100", "h100", "rtx4090")


def local_machine_file() -> Path:
    """Where `fsdpc calibrate` writes, and where the compiler looks too."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "fsdpc" / "machine.json"


@dataclass(frozen=True)
class Planning:
    budget: str | None
    pins: tuple[str, ...]
    micro_batches: int

    @property
    def changes_program(self) -> bool:
        return self.budget is not None or bool(self.pins)

    @property
    def counts_state(self) -> bool:
        """Whether a program must know of all state that steps will hold, to fit it or to place it."""
        return self.budget is not None or any(pin.endswith(("=host", "=disk")) for pin in self.pins)

    def flags(self) -> list[str]:
        budget = [] if self.budget is None else [f"--memory-budget={self.budget}"]
        return [*budget, *(f"--pin={pin}" for pin in self.pins), f"--micro-batches={self.micro_batches}"]


def _read_machine(machine: PathLike | None, target: str) -> tuple[str, str | None]:
    """Its name and, unless it is built in, its text."""
    if machine in BUILT_IN_MACHINES:
        return str(machine), None
    default = "h100" if target == "cuda" else "cpu"
    path = local_machine_file() if machine is None or machine == "local" else Path(machine)
    if machine is None and not path.exists():
        return default, None
    try:
        text = path.read_text(encoding="utf-8-sig")
        if machine is None and json.loads(text)["target"] != target:
            return default, None
    except OSError as error:
        advice = "; run fsdpc calibrate" if machine == "local" else ""
        raise CompileError(f"the machine description {path} cannot be read: {error.strerror}{advice}") from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise CompileError(f"the machine description {path} is not valid: {error!r}") from error
    return path.name, text


def shared_machine(native: NativeTrainer, machine: PathLike | None) -> str | CachedText:
    """Collective. All ranks plan for rank 0's description."""
    own: tuple[str, str | None] = "", None
    with native.together("Trainer()", CompileError):
        if native.rank == 0:
            own = _read_machine(machine, native.device.type)
    name, text = native.exchange_json(own)[0]
    return str(name) if text is None else CachedText(name, text)


def machine_flags(machine: str | CachedText | None) -> list[str]:
    return [] if machine is None else [f"--machine={machine.path() if isinstance(machine, CachedText) else machine}"]
