"""Measures this machine for the planner, by training a small transformer on it."""

from __future__ import annotations

import argparse
import collections
import json
import os
import socket
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .._compile.plan import Plan
from .._compile.planning import local_machine_file
from .._support.files import replacing
from . import ranks
from .arguments import positive
from .calibrate_tiers import measure_disk, measure_host
from .probe import Probe, Timings, profile_steps

NAME = "calibrate"
FITTING_ROUNDS = 5

Machine = dict[str, Any]
# Some kind of work -> the objects and keys of the rates that govern it.
Rates = Mapping[str, Sequence[tuple[dict[str, Any], str]]]


def declare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example: fsdpc calibrate --ranks 2. Under a launcher, it measures the links between its hosts."
    parser.add_argument("--ranks", type=positive, help="as many as will train (default: each GPU, or 2)")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--offload-to", type=Path, metavar="DIR", help="measure the disk of this folder too")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: the machine 'local'")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    if not ranks.is_launched():
        return ranks.run_on_ranks(options.ranks or ranks.default_size(options.device))
    serial = Probe(options.device, "fp32", overlaps=False)
    output = options.output or local_machine_file()
    with serial.trainer._native.together("calibrate"):
        if serial.trainer.rank == 0:
            output.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=output.parent).close()
    machine = _measure(serial, options.device, options.offload_to)
    if serial.trainer.rank == 0:
        with replacing(output) as partial:
            partial.write_text(json.dumps(machine, indent=2) + "\n")
        print(f"{json.dumps(machine, indent=2)}\nwrote {output}")
    return 0


def _measure(serial: Probe, device: str, folder: Path | None) -> Machine:
    trainer = serial.trainer
    machine = _starting_point(serial, device)
    size, on_host = trainer.world_size, machine["ranks_per_host"]
    links = [
        machine[name] for name, is_used in (("inside_host", on_host > 1), ("between_hosts", size > on_host)) if is_used
    ]

    if folder is not None:
        machine["disk"] = measure_disk(device, folder, on_host)
    if device == "cuda":
        machine["host"] |= measure_host(on_host)

    (timings,) = profile_steps([serial])
    machine["call_seconds"] = timings.shortest()
    if links:
        links[-1]["hop_seconds"] = timings.shortest("all-reduce") / (size - 1)
        links[-1]["compute_share"] = _compute_share(
            *profile_steps([serial, Probe(device, "fp32", overlaps=True)], samples=1)
        )
    rates = {
        "streaming": [(machine, "stream_bytes_per_second")],
        "update": [(machine, "update_bytes_per_second")],
        **{kind: [(machine[f"{kind}_flops"], "fp32")] for kind in ("product", "attention")},
        **{kind: [(link, f"{kind}_bytes_per_second") for link in links] for kind in ("gather", "reduce")},
    }
    _fit(machine, rates, trainer.plan(), timings)
    narrow = Probe(device, "bf16", overlaps=False)
    rates = {kind: [(machine[f"{kind}_flops"], "bf16")] for kind in ("product", "attention")}
    _fit(machine, rates, narrow.trainer.plan(), *profile_steps([narrow]))
    return dict(json.loads(json.dumps(machine), parse_float=lambda text: float(f"{float(text):.3g}")))


def _starting_point(probe: Probe, device: str) -> Machine:
    """A built-in description, with what needs no timing put right."""
    trainer = probe.trainer
    hosts = trainer._native.exchange_json(socket.gethostname())
    on_host = trainer._native.exchange_json(ranks.local_size() or hosts.count(hosts[0]))[0]
    of_host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    memory = torch.cuda.get_device_properties(trainer.device).total_memory if device == "cuda" else of_host // on_host
    known = {"name": "local", "memory": memory, "ranks_per_host": on_host, "threads": trainer._threads}
    built_in = trainer.plan().data["machine"]
    return {**built_in, **known, "host": built_in["host"] | {"memory": of_host}}


def _compute_share(serial: Timings, overlapping: Timings) -> float:
    """What compute loses for each second of communication that it hides."""

    def total(timings: Timings, waits: bool) -> float:
        spans = timings.totals().items()
        return sum(s for (stream, name), s in spans if stream == "compute" and name.startswith("waiting") == waits)

    hidden = total(serial, waits=True) - total(overlapping, waits=True)
    lost = total(overlapping, waits=False) - total(serial, waits=False)
    return min(max(lost / hidden, 0.0), 1.0) if hidden > 0 else 1.0


def _fit(machine: Machine, rates: Rates, plan: Plan, timings: Timings) -> None:
    """Scales each rate until the simulator gives its kind of work the time that was measured."""
    measured = timings.totals()
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        for _ in range(FITTING_ROUNDS):
            Path(file.name).write_text(json.dumps(machine))
            simulated = plan.on(file.name).data["simulated"]
            predicted: dict[str, dict[tuple[str, str], float]] = collections.defaultdict(
                lambda: collections.defaultdict(float)
            )
            for span in simulated["rounds"][0]["spans"] + simulated["ending"]:
                predicted[span["kind"]][span["stream"], span["name"]] += span["end"] - span["begin"]
            for kind, places in rates.items():
                factor = (
                    sum(predicted[kind].values()) / sum(measured.get(key, 0) for key in predicted[kind])
                    if places
                    else 1
                )
                for owner, key in places:
                    owner[key] *= factor
