"""Accumulates gradients over a slow link between two network namespaces, beside FSDP2. It needs root."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import distributed, nn

import fsdpc
from harness import describe_machine, memory_bytes
from learning import FP32, batch_numbers, check_learning, mean_over_ranks
from systems import Batch, adamw, shard_with_fsdp2
from workloads import RANKS, WORKLOADS

ADDRESSES = ("10.77.0.1", "10.77.0.2")
MICRO_BATCHES = 4
MAX_ADJUSTMENTS = 6
# Nothing overlaps, so that compute and communication can be timed apart.
SERIAL = {"*": {"prefetch": 0, "lag": 0}}
SYSTEMS = {
    "fsdp2": "FSDP2",
    "fsdp2-tuned": "FSDP2, gathering and reducing once in a step",
    "fixed": "fsdpc, prefetching one block",
    "planned": "fsdpc, planned for FSDP2's memory",
}


class Link:
    def __init__(self, hosts: Sequence[str]) -> None:
        self._hosts = hosts

    def slow_to(self, bytes_per_second: float) -> None:
        shaping = f"tbf rate {8 * bytes_per_second:.0f}bit burst 1mb latency 100ms"
        for host in self._hosts:
            subprocess.run(["tc", "-n", host, "qdisc", "replace", "dev", "wire", "root", *shaping.split()], check=True)

    def sent_bytes(self) -> int:
        shown = subprocess.check_output(["ip", "-n", self._hosts[0], "-s", "-j", "link", "show", "wire"])
        return int(json.loads(shown)[0]["stats64"]["tx"]["bytes"])

    def run(self, *arguments: str) -> list[str]:
        """Runs Python as a rank on each host, and returns what each printed."""
        job = {"MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500", "WORLD_SIZE": str(RANKS), "LOCAL_WORLD_SIZE": "1"}
        job.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="wire", TRANSFORMERS_VERBOSITY="error")
        with contextlib.ExitStack() as stack:
            ranks = []
            for rank, host in enumerate(self._hosts):
                command = ["ip", "netns", "exec", host, sys.executable, *arguments]
                variables = {**os.environ, **job, "RANK": str(rank), "LOCAL_RANK": "0"}
                ranks.append(
                    stack.enter_context(subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True))
                )
                stack.callback(ranks[-1].terminate)
            printed = []
            for process in ranks:
                printed.append(process.communicate()[0])
                if process.returncode:
                    sys.exit(f"a rank ended with status {process.returncode}")
        return printed


@contextlib.contextmanager
def two_hosts() -> Iterator[Link]:
    """They are joined to each other, and to nothing else."""
    hosts = [f"fsdpc-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]

    def ip(words: str) -> None:
        subprocess.run(["ip", *words.split()], check=True)

    with contextlib.ExitStack() as stack:
        for host in hosts:
            ip(f"netns add {host}")
            stack.callback(ip, f"netns delete {host}")
        ip(f"-n {hosts[0]} link add wire type veth peer name wire netns {hosts[1]}")
        for host, address in zip(hosts, ADDRESSES, strict=True):
            for words in (f"address add {address}/24 dev wire", "link set lo up", "link set wire up"):
                ip(f"-n {host} {words}")
        yield Link(hosts)


def with_fsdp2(model: Any, tuned: bool) -> Callable[[list[Batch]], float]:
    shard_with_fsdp2(model, compiled=False)
    optimizer = adamw(model)
    if tuned:
        model.set_reshard_after_forward(False)

    def step(batches: list[Batch]) -> float:
        total = torch.zeros(())
        for batch in batches:
            if tuned:
                model.set_requires_gradient_sync(batch is batches[-1])
                model.set_reshard_after_backward(batch is batches[-1])
            loss = model(**batch).loss / len(batches)
            loss.backward()
            total += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        return float(total)

    return step


def as_rank(options: argparse.Namespace) -> dict[str, Any]:
    torch.set_num_threads(1)
    distributed.init_process_group("gloo")
    idle, rank, workload = memory_bytes("VmRSS"), distributed.get_rank(), WORKLOADS[options.workload]
    model: nn.Module = workload.model()
    result: dict[str, Any] = {"seconds": [], "losses": []}
    with contextlib.ExitStack() as stack:
        if options.system.startswith("fsdp2"):
            step, trainer = with_fsdp2(model, options.system == "fsdp2-tuned"), None
        else:
            planned: dict[str, Any] = {"memory_budget": options.budget} if options.system == "planned" else {}
            planned.update(
                machine=options.machine,
                micro_batches=MICRO_BATCHES,
                pins=SERIAL if options.system == "serial" else None,
            )
            trainer = fsdpc.Trainer(model, adamw(model), workload.batch(0, rank), **planned)
        for number, batch_number in enumerate(batch_numbers(1 + options.steps)):
            batches = [workload.batch(batch_number * MICRO_BATCHES + each, rank) for each in range(MICRO_BATCHES)]
            if trainer is not None and options.system == "serial" and number == 1:
                profile = stack.enter_context(trainer.profile())
            distributed.barrier()
            start = time.perf_counter()
            result["losses"].append(step(batches) if trainer is None else float(trainer.step(batches).loss))
            result["seconds"] += [time.perf_counter() - start] * (number > 0)
    result["peak_bytes"] = memory_bytes("VmHWM") - idle
    result["simulated"] = math.nan if trainer is None else trainer.plan().data["simulated"]["step_seconds"]
    if options.system == "serial":
        rows = [line.split(maxsplit=4) for line in str(profile).splitlines()[2:]]
        for key, is_wait in (("communication", True), ("compute", False)):
            result[key] = sum(
                float(r[2]) / 1e3 for r in rows if r[0] == "compute" and r[4].startswith("waiting") == is_wait
            )
    distributed.destroy_process_group()
    return result


def race(link: Link, options: argparse.Namespace, machine: Path) -> None:
    def measure(system: str, *flags: str) -> list[dict[str, Any]]:
        common = f"--workload={options.workload}", f"--steps={options.steps}"
        return [json.loads(text) for text in link.run(__file__, *common, f"--system={system}", *flags)]

    def balance() -> tuple[float, float, int]:
        before = link.sent_bytes()
        serial = measure("serial")[0]
        return serial["compute"], serial["communication"], (link.sent_bytes() - before) // (1 + options.steps)

    compute, _, sent = balance()
    rate = sent / compute
    for _ in range(MAX_ADJUSTMENTS):
        link.slow_to(tried := rate)
        compute, communication, _ = balance()
        if math.isclose(compute, communication, rel_tol=0.05):
            break
        rate *= communication / compute
    print(
        f"At {8 * tried / 1e9:.2f} Gbit/s and without overlap, "
        f"a step computes for {compute:.2f} s and communicates for {communication:.2f} s.\n"
    )
    print(link.run("-m", "fsdpc", "calibrate", "-o", str(machine))[0], file=sys.stderr)

    runs: dict[str, list[list[dict[str, Any]]]] = {system: [] for system in SYSTEMS}
    for system in list(SYSTEMS) * options.rounds:
        budget = [f"--budget={runs['fsdp2'][0][0]['peak_bytes']}"] if system == "planned" else []
        runs[system].append(measure(system, f"--machine={machine}", *budget))
        print(system, runs[system][-1][0], file=sys.stderr)
    seconds = {
        system: statistics.median(
            max(pair) for ranks in own for pair in zip(*(r["seconds"] for r in ranks), strict=True)
        )
        for system, own in runs.items()
    }
    print("| System | Step (s) | Simulated (s) | Speed vs one-block prefetch | Memory (MiB) |\n|---|--:|--:|--:|--:|")
    for system, own in runs.items():
        memory = max(rank["peak_bytes"] for ranks in own for rank in ranks) >> 20
        speed = seconds["fixed"] / seconds[system]
        row = f"{seconds[system]:.2f} | {own[0][0]['simulated']:.2f} | {speed:.2f} | {memory}"
        print(f"| {SYSTEMS[system]} | {row.replace('nan', '')} |")
    losses = {system: mean_over_ranks(rank["losses"] for rank in own[0]) for system, own in runs.items()}
    check_learning(losses, "fsdp2", FP32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="llama-256")
    parser.add_argument("--steps", type=int, default=3, help="timed steps in each round (default: 3)")
    parser.add_argument("--rounds", type=int, default=2, help="turns that each system gets (default: 2)")
    for name in ("--system", "--machine", "--budget"):
        parser.add_argument(name, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.steps < 1 or options.rounds < 1:
        parser.error("--steps and --rounds must be at least 1")
    if options.system:
        print(json.dumps(as_rank(options)))
        return
    if os.geteuid() != 0:
        sys.exit("network namespaces need root")
    print(describe_machine())
    with tempfile.TemporaryDirectory() as folder, two_hosts() as link:
        race(link, options, Path(folder) / "machine.json")


if __name__ == "__main__":
    main()
