"""Measures a training step of fsdpc beside FSDP2 and DDP, and prints the tables of docs/performance.md."""

from __future__ import annotations

import argparse
import json
import statistics
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from harness import describe_machine
from race import Race, run_race
from systems import ONE_RANK_SYSTEMS, SYSTEMS
from workloads import RANKS, WORKLOADS, Workload

# A column's title, and how the names of its systems start.
PEERS = {"best FSDP2": "fsdp2", "best DDP": "ddp"}
ONE_RANK_PEERS = {"`torch.compile`": "torch.compile", "eager": "eager"}


def report(name: str, workload: Workload, race: Race, peers: Mapping[str, str] = PEERS) -> str:
    """Memory is compared with the smallest of the first column's systems."""
    floor = race.floor_seconds(workload)
    rates = ", ".join(f"{library} {statistics.median(each) / 1e9:.0f}" for library, each in race.gemm_rates.items())
    fastest = {title: best for title, prefix in peers.items() if (best := race.best(prefix))}
    first = next(iter(peers.values()))
    least = min((each.peak_bytes for system, each in race.systems.items() if system.startswith(first)), default=0)
    titles = ["Step (s)", *(f"Speed vs {title}" for title in fastest), "Floor / step", "Memory (MiB)", "Memory ratio"]
    lines = [
        f"\n`{name}` (matmul floor {statistics.median(floor):.3f} s; GFLOP/s of a rank: {rates})\n",
        f"| System | {' | '.join(titles)} |",
        "|---|" + "--:|" * len(titles),
    ]
    for system, result in race.systems.items():
        speeds = [result.speed_against(seconds) for seconds in (*(best.seconds for best in fastest.values()), floor)]
        cells = [system, f"{result.step_seconds:.3f}", *(f"{speed:.2f}" for speed in speeds)]
        cells += [str(result.peak_bytes >> 20), f"{result.peak_bytes / least:.2f}" if least else "-"]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS | ONE_RANK_SYSTEMS)
    parser.add_argument("--one-rank", action="store_true", help="one rank with all the cores, beside torch.compile")
    parser.add_argument("--steps", type=int, default=7, help="timed steps of each system (default: 7)")
    parser.add_argument("--json", type=Path, help="also write every measurement here")
    options = parser.parse_args()
    known, peers = (ONE_RANK_SYSTEMS, ONE_RANK_PEERS) if options.one_rank else (SYSTEMS, PEERS)
    if options.steps < 1 or not set(options.systems or ()) <= known.keys():
        parser.error(f"--steps must be at least 1, and --systems among {', '.join(known)}")

    print(describe_machine())
    systems = {name: known[name] for name in options.systems or known}
    ranks, threads = (1, RANKS) if options.one_rank else (RANKS, 1)
    races = {}
    for name in options.workloads:
        races[name] = run_race(WORKLOADS[name], systems, options.steps, ranks, threads)
        print(report(name, WORKLOADS[name], races[name], peers), flush=True)
    if options.json:
        options.json.write_text(json.dumps({name: asdict(race) for name, race in races.items()}, indent=1))


if __name__ == "__main__":
    main()
