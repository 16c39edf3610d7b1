"""Measures the places that a plan may offload to."""

from __future__ import annotations

import statistics
import time
from pathlib import Path

import torch

from .._native.library import check
from .probe import Probe, Timings, profile_steps

_READS = 9


def _rates(probe: Probe, tier: str, timings: Timings) -> tuple[float, float]:
    """The bytes that a rank reads from the tier in a second, and those that it writes."""
    held, seconds = probe.trainer.plan().data["offloaded"][tier], timings.totals()
    read, written = seconds["gather", f"copy from the {tier}"], seconds["reduce", f"copy to the {tier}"]
    return held["weights"] / read, held["gradient shards"] / written


def measure_host(ranks_on_host: int) -> dict[str, float]:
    """For a GPU."""
    stores = {"weights": "host", "gradients": "host", "optimizer": "host"}
    probe = Probe("cuda", "fp32", overlaps=False, offload_to="host", gathered="step", update="host", **stores)
    (timings,) = profile_steps([probe])
    held = probe.trainer.plan().data["offloaded"]["host"]
    touched = 2 * (held["weights"] + held["optimizer state"]) + held["gradient shards"]
    return {
        "copy_bytes_per_second": min(_rates(probe, "host", timings)),
        "update_bytes_per_second": ranks_on_host * touched / timings.totals()["compute", "update"],
    }


def _time_reads(probe: Probe, limit: int | None) -> tuple[float, float]:
    """The time that a read of the first parameter's first elements takes, and the processor's time for it."""
    native = probe.trainer._native
    stored = native.part(0, torch.float32).view[:limit]
    target, times = torch.zeros_like(stored), []
    for _ in range(_READS):
        wall, processor = time.perf_counter(), time.process_time()
        check(native.call("read", stored.data_ptr(), target.data_ptr(), target.nbytes))
        times.append((time.perf_counter() - wall, time.process_time() - processor))
    return statistics.median(each for each, _ in times), statistics.median(each for _, each in times)


def measure_disk(device: str, folder: Path, ranks_on_host: int) -> dict[str, float]:
    probe = Probe(device, "fp32", overlaps=False, offload_to=folder, gathered="step", weights="disk", gradients="disk")
    read, written = _rates(probe, "disk", *profile_steps([probe]))
    wall, processor = _time_reads(probe, None)
    share = processor * ranks_on_host / wall / probe.trainer._threads
    return {
        "read_bytes_per_second": ranks_on_host * read,
        "write_bytes_per_second": ranks_on_host * written,
        "latency_seconds": _time_reads(probe, 1)[0],
        "compute_share": min(share, 1.0) if device == "cpu" else 0.0,
    }
