"""Two hosts on this machine: network namespaces, joined by a veth pair and to nothing else."""

import contextlib
import subprocess
import tempfile
import uuid

import pytest

from programs import TIMEOUT_SECONDS, require, run, succeed

ADDRESSES = ("10.77.0.1", "10.77.0.2")


@contextlib.contextmanager
def two_hosts():
    """Yields, for each host, the words that run a command there."""
    require("ip")
    names = [f"fsdpc-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]
    with contextlib.ExitStack() as stack:
        for name in names:
            if (made := run("ip", "netns", "add", name)).returncode != 0:
                pytest.skip(f"network namespaces need root: {made.stderr.strip()}")
            stack.callback(run, "ip", "netns", "delete", name)
        succeed("ip", "-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            succeed("ip", "-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for link in ("lo", "wire"):
                succeed("ip", "-n", name, "link", "set", link, "up")
        yield [("ip", "netns", "exec", name) for name in names]


def run_together(commands):
    """Returns each command's status and output."""
    with contextlib.ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in commands]
        processes = []
        for command, log in zip(commands, logs, strict=True):
            processes.append(stack.enter_context(subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)))
            stack.callback(processes[-1].terminate)
        statuses = [process.wait(TIMEOUT_SECONDS) for process in processes]
        for log in logs:
            log.seek(0)
        return [(status, log.read()) for status, log in zip(statuses, logs, strict=True)]


def succeed_together(commands):
    results = run_together(commands)
    assert all(status == 0 for status, _ in results), results
