"""Starts a command's own ranks, where no launcher has."""

from __future__ import annotations

import contextlib
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Sequence

import torch

from .._frontends.signals import SIGNAL_STATUS, SignalNote, noting_signals
from .._support.children import ending_with_parent

# A descriptor through which ranks hand their errors to our launcher, which shows each once.
_ERRORS = "FSDPC_ERROR_DESCRIPTOR"
# How long the others get to end by themselves after one has failed.
_GRACE_SECONDS = 10
_LOOK_SECONDS = 0.05
_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


def is_launched() -> bool:
    return "RANK" in os.environ or any(os.environ.get(name, "1") != "1" for name in _SIZES)


def local_size() -> int | None:
    """The ranks on this host, if the launcher says."""
    return next((int(os.environ[name]) for name in _LOCAL_SIZES if name in os.environ), None)


def keep_to_loopback() -> None:
    """For a job on one host, where NCCL would listen on the outer interface."""
    if is_launched() and str(local_size()) in (os.environ.get(name) for name in _SIZES):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


def default_size(device: str) -> int:
    return max(torch.cuda.device_count(), 1) if device == "cuda" else min(2, len(os.sched_getaffinity(0)))


def report(message: str) -> None:
    if _ERRORS in os.environ:
        with contextlib.suppress(OSError):
            os.write(int(os.environ[_ERRORS]), message.encode(errors="replace") + b"\0")
            return
    print(f"fsdpc: error: {message}", file=sys.stderr)


def run_on_ranks(size: int) -> int:
    """Runs this command line again on each rank, and returns the job's status. No rank outlives this process."""
    # Ranks of one host use the port only as their job's name.
    job = {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size), "MASTER_PORT": uuid.uuid4().hex}
    # With -P, a file in the user's folder cannot stand in for a module.
    command = [sys.executable, "-P", "-m", "fsdpc", *sys.argv[1:]]
    with tempfile.TemporaryFile("a+b") as errors, noting_signals() as note, contextlib.ExitStack() as stack:
        shared = {**os.environ, **job, _ERRORS: str(errors.fileno())}
        ranks = []
        for rank in range(size):
            variables = {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            process = subprocess.Popen(
                command, env=variables, pass_fds=[errors.fileno()], preexec_fn=ending_with_parent()
            )
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        status = _supervise(ranks, note)
        errors.seek(0)
        messages = errors.read().decode(errors="replace").split("\0")[:-1]
    for message in dict.fromkeys(re.sub(r"^rank \d+: (\w+Error: )?", "", each) for each in messages):
        report(message)
    return status


def _supervise(ranks: Sequence[subprocess.Popen[bytes]], note: SignalNote) -> int:
    result, deadline, is_stopping = 0, math.inf, False
    running = dict(enumerate(ranks))
    while True:
        ended = {rank: status for rank, process in running.items() if (status := process.poll()) is not None}
        for rank, status in ended.items():
            del running[rank]
            was_asked = note.first and (status > SIGNAL_STATUS or -status in (signal.SIGTERM, signal.SIGINT))
            # A rank that a signal ended may be seen after the ranks that failed because of it, so each one is named.
            if status < 0 and not was_asked:
                report(f"rank {rank} was ended by signal {-status} ({signal.strsignal(-status)})")
            if status and not result:
                result = SIGNAL_STATUS + note.first if was_asked else max(status, 1)
                deadline = time.monotonic() + _GRACE_SECONDS
        if not running or time.monotonic() > deadline:
            return result
        if note.first and not is_stopping:
            is_stopping = True
            # As SIGTERM, because the ranks may have had the same Ctrl-C, and a second would end them unsaved.
            for process in ranks:
                process.terminate()
        time.sleep(_LOOK_SECONDS)
