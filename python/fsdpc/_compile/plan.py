"""What the compiler has planned for a trainer."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._support.files import PathLike
from .compiler import CachedText, run_compiler
from .planning import machine_flags


class Plan:
    """As a string: the table of `fsdp-compile --plan-only`. All its times are simulated."""

    def __init__(self, source: CachedText, flags: Sequence[str], machine: str | CachedText | None) -> None:
        self._source = source
        self._flags = flags
        self._machine = machine

    def _describe(self, *flags: str) -> str:
        return run_compiler(
            [str(self._source.path()), *self._flags, *machine_flags(self._machine), "--plan-only", *flags]
        )

    def __str__(self) -> str:
        return self._describe()

    @functools.cached_property
    def data(self) -> dict[str, Any]:
        """What `--json` writes."""
        return dict(json.loads(self._describe("--json=-")))

    def on(self, machine: PathLike) -> Plan:
        """The plan that the same options and mesh give on another machine of the same target."""
        others = [flag for flag in self._flags if not flag.startswith(("--machine=", "--alternatives="))]
        return Plan(self._source, others, os.fspath(machine))

    def save_report(self, path: PathLike, trace: PathLike | None = None) -> None:
        """Writes one HTML page. `trace` is a file of `Profile.save_trace`, to show beside the prediction."""
        self._describe(f"--report={Path(path).absolute()}", *([] if trace is None else [f"--trace={os.fspath(trace)}"]))
