"""Runs a function on several real processes, as a launcher would."""

import functools
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
import uuid
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import torch

# The ranks are forked from a server that has done the slow imports once.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "fsdpc",
        "peft",
        "pytest",
        "timm",
        "torch._dynamo",
        "torch.distributed.checkpoint.state_dict",
        "transformers.models.gpt2.modeling_gpt2",
        "transformers.models.llama.modeling_llama",
        "warm_up",
    ]
)
DEADLINE_SECONDS = 240


@functools.cache
def _server_with(library):
    """A second server, for ranks that need `library` preloaded. It imports only what their tests use."""
    server = forkserver.ForkServer()
    server.set_forkserver_preload(["fsdpc", "pytest", "torch._dynamo"])
    return server


def _rank_main(variables, output, function, arguments):
    os.environ.update(variables)
    # The programs that a rank starts do not need the library.
    os.environ.pop("LD_PRELOAD", None)
    torch.set_num_threads(1)
    try:
        outcome = {"value": function(int(variables["RANK"]), int(variables["WORLD_SIZE"]), *arguments)}
    except BaseException:
        outcome = {"error": traceback.format_exc()}
    # The rename keeps a rank that dies while it writes from leaving half a result.
    torch.save(outcome, output.with_suffix(".partial"))
    output.with_suffix(".partial").rename(output)


def _describe(status):
    return f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"status {status}"


def _fault_of(status, outcome, expected_death):
    """What is wrong with the way that a rank ended, or None. `status` is None if the rank was still running."""
    if "error" in outcome:
        return f"raised:\n{outcome['error']}"
    if status is None:
        return "hung"
    ending = f"ended with {_describe(status)} {'after' if outcome else 'without'} returning"
    if expected_death is None:
        return None if outcome and status == 0 else ending
    if outcome or status != expected_death:
        return f"{ending}, but should have died with {_describe(expected_death)}"
    return None


def run_ranks(size, function, *arguments, dying=None, variables=None):
    """Returns what `function(rank, size, *arguments)` returned on each rank.

    Every rank must return, and then exit with status 0. `dying` maps each rank that must end without returning to
    its exit status, which is minus the signal's number if a signal ends it. Such a rank's result is None.
    `variables` are added to the ranks' environment.
    """
    dying, variables = dying or {}, variables or {}
    assert set(dying) <= set(range(size)), f"a job of {size} has no ranks {set(dying) - set(range(size))}"
    with tempfile.TemporaryDirectory() as folder:
        job = {**variables, "WORLD_SIZE": str(size), "MASTER_PORT": uuid.uuid4().hex}
        job.update({name: os.environ[name] for name in ("FSDPC_CACHE_DIR", "XDG_CONFIG_HOME")})
        outputs = [Path(folder) / str(rank) for rank in range(size)]
        processes = [
            CONTEXT.Process(target=_rank_main, args=({**job, "RANK": str(rank)}, output, function, arguments))
            for rank, output in enumerate(outputs)
        ]
        preload = {name: value for name, value in variables.items() if name == "LD_PRELOAD"}
        server = _server_with(preload["LD_PRELOAD"]) if preload else forkserver
        # The server does not take over `sys.path`.
        with mock.patch.dict(os.environ, preload, PYTHONPATH=os.pathsep.join(sys.path)):
            server.ensure_running()
        with mock.patch.object(forkserver, "connect_to_new_process", server.connect_to_new_process):
            for process in processes:
                process.start()
        deadline = time.monotonic() + DEADLINE_SECONDS
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        statuses = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
        outcomes = [torch.load(output, weights_only=False) if output.exists() else {} for output in outputs]
    faults = [
        f"rank {rank} {fault}"
        for rank, (status, outcome) in enumerate(zip(statuses, outcomes, strict=True))
        if (fault := _fault_of(status, outcome, dying.get(rank)))
    ]
    assert not faults, "\n".join(faults)
    return [outcome.get("value") for outcome in outcomes]


def join_process_group(rank, size, store):
    """`store` is the name of a file that does not exist yet."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
