"""Runs a command with a log and a time limit, and ends it early if it hangs."""

from __future__ import annotations

import contextlib
import enum
import os
import resource
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

# With the time that its end takes, a hang costs less than a minute.
SILENCE_SECONDS = 50.0
_POLL_SECONDS = 0.1
_DUMP_SECONDS = 2


class Outcome(enum.Enum):
    PASSED = "passed"
    FAILED = "FAILED"
    HUNG = "HUNG"
    LATE = "OUT OF TIME"


@dataclass
class Watcher:
    folder: Path
    variables: Mapping[str, str]
    log: Path
    # Of `time.monotonic`.
    deadline: float
    silence_seconds: float = SILENCE_SECONDS

    def run(self, *command: object) -> Outcome:
        """Appends to the log. A command hangs if it prints nothing for `silence_seconds`."""
        if time.monotonic() >= self.deadline:
            return Outcome.LATE
        with self.log.open("ab") as output:
            process = subprocess.Popen(
                list(map(str, command)),
                cwd=self.folder,
                env={**self.variables, "PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CORE, (0, 0)),
            )
        try:
            return self._wait(process)
        finally:
            _end(process)

    def run_tests(self, names: Sequence[str], command_for: Callable[[Sequence[str]], Sequence[object]]) -> Outcome:
        """After a hang or a crash, goes on with the tests that had not started. Each prints its name as it starts."""
        outcomes = []
        while names:
            outcomes.append(self.run(*command_for(names)))
            words = set(self.log.read_text(errors="replace").split()) if self.log.exists() else set()
            rest = [name for name in names if not words.issuperset(name.split())]
            if outcomes[-1] in (Outcome.PASSED, Outcome.LATE) or len(rest) == len(names):
                break
            names = rest
        return next((each for each in (Outcome.HUNG, Outcome.FAILED, Outcome.LATE) if each in outcomes), Outcome.PASSED)

    def _wait(self, process: subprocess.Popen[bytes]) -> Outcome:
        size, printed = self.log.stat().st_size, time.monotonic()
        while process.poll() is None:
            time.sleep(_POLL_SECONDS)
            if self.log.stat().st_size != size:
                size, printed = self.log.stat().st_size, time.monotonic()
            if time.monotonic() - printed > self.silence_seconds:
                return Outcome.HUNG
            if time.monotonic() > self.deadline:
                return Outcome.LATE
        return Outcome.PASSED if process.returncode == 0 else Outcome.FAILED


def _end(process: subprocess.Popen[bytes]) -> None:
    """Ends its whole process group, so that no rank keeps the GPU. SIGABRT makes each Python print its stacks."""
    with contextlib.suppress(ProcessLookupError):
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGABRT)
            time.sleep(_DUMP_SECONDS)
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
