"""Examines each subject in a forked child, so that a signal or a hang costs only that subject."""

import dataclasses
import multiprocessing
import os
import signal
import time
from contextlib import suppress
from multiprocessing.connection import wait

from .subject import CRASHED, NOT_BUILT, Finding


def _child_main(examine, subject, pipe):
    # In a process group of its own, the child can be ended together with the compiler that it started.
    os.setpgid(0, 0)
    pipe.send(examine(subject, on_built=lambda: pipe.send(None)))


class _Child:
    def __init__(self, examine, subject):
        context = multiprocessing.get_context("fork")
        self.subject, self.built, self.start = subject, False, time.monotonic()
        self.pipe, theirs = context.Pipe(duplex=False)
        self.process = context.Process(target=_child_main, args=(examine, subject, theirs))
        self.process.start()
        theirs.close()

    def poll(self, timeout_seconds):
        """The child's Finding, or None while it works."""
        try:
            while self.pipe.poll():
                if finding := self.pipe.recv():
                    return finding
                self.built = True
        except EOFError:
            self.process.join()
            status = self.process.exitcode
            return self._lost(f"ended by {signal.Signals(-status).name}" if status < 0 else f"exit status {status}")
        if time.monotonic() - self.start > timeout_seconds:
            return self._lost(f"no result after {timeout_seconds:g} s")
        return None

    def _lost(self, message):
        return Finding(self.subject.kind, self.subject.name, CRASHED if self.built else NOT_BUILT, message)

    def end(self):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()
        self.pipe.close()


def examine_isolated(examine, subjects, jobs, timeout_seconds):
    """Yields `examine(subject, on_built=...)` for each subject, in the order in which the children finish."""
    waiting, running = list(reversed(subjects)), []
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                running.append(_Child(examine, waiting.pop()))
            wait([child.pipe for child in running], timeout=min(1, timeout_seconds))
            for child in list(running):
                if finding := child.poll(timeout_seconds):
                    running.remove(child)
                    child.end()
                    yield dataclasses.replace(finding, seconds=round(time.monotonic() - child.start, 2))
    finally:
        for child in running:
            child.end()
