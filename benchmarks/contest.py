"""Runs one contestant of a race in fresh processes, so that its failure or its hang costs the others nothing."""

from __future__ import annotations

import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing import connection
from typing import Any, cast

# Takes (rank, ranks, the address of the ranks' store, ...), and yields its results as they become known.
Contestant = Callable[..., Iterator[Any]]
# Whoever runs the race may take a long silence for a hang.
HEARTBEAT_SECONDS = 20
# Ranks are forked from a server that has imported these, where they are installed.
PRELOADED = ["fsdpc", "torch._dynamo", "torch.distributed.fsdp", "transformers.modeling_utils", "peft"]


class ContestantError(Exception):
    """A rank failed, or the time ran out. A rank's own traceback has gone to stderr."""


def _as_rank(pipe: connection.Connection, contestant: Contestant, *arguments: Any) -> None:
    faulthandler.register(signal.SIGUSR1)
    for result in contestant(*arguments):
        pipe.send(result)


def results_of(contestant: Contestant, ranks: int, seconds: float, *arguments: Any) -> Iterator[list[Any]]:
    """Yields each result, by rank, as soon as all ranks have it. They are killed after `seconds` without one."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    processes: dict[Any, multiprocessing.process.BaseProcess] = {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(ranks):
                reader, writer = context.Pipe(duplex=False)
                given = writer, contestant, rank, ranks, f"file://{folder}/store", *arguments
                process = context.Process(target=_as_rank, args=given)
                process.start()
                processes[reader] = process
                writer.close()
            yield from _collect(processes, seconds)
        finally:
            _end(list(processes.values()))


def _end(processes: list[multiprocessing.process.BaseProcess]) -> None:
    """A rank that still runs first prints its stacks."""
    running = [each for each in processes if each.is_alive()]
    for each in running:
        os.kill(cast(int, each.pid), signal.SIGUSR1)
    time.sleep(1 if running else 0)
    for each in processes:
        each.kill()
        each.join()


def _collect(processes: dict[Any, multiprocessing.process.BaseProcess], seconds: float) -> Iterator[list[Any]]:
    received: dict[Any, list[Any]] = {reader: [] for reader in processes}
    running = dict(processes)
    last_result = last_heartbeat = time.monotonic()
    while running:
        if time.monotonic() - last_result > seconds:
            raise ContestantError(f"it got no further in {seconds:g} s")
        if time.monotonic() - last_heartbeat > HEARTBEAT_SECONDS:
            last_heartbeat = time.monotonic()
            print("still running", file=sys.stderr, flush=True)
        # A rank's children may hold its pipe open, so the pipe's end does not tell that the rank has gone.
        connection.wait(list(running), timeout=0.1)
        statuses = {reader: process.exitcode for reader, process in running.items()}
        for reader in running:
            received[reader] += _waiting_in(reader)
        while all(received.values()):
            last_result = time.monotonic()
            yield [results.pop(0) for results in received.values()]
        for reader, status in statuses.items():
            if status:
                raise ContestantError(f"rank {list(processes).index(reader)} ended with status {status}")
            if status == 0:
                del running[reader]


def _waiting_in(reader: connection.Connection) -> Iterator[Any]:
    try:
        while reader.poll():
            yield reader.recv()
    except EOFError:
        # The rank is ending, and the pipe stays readable until it has.
        time.sleep(0.05)
