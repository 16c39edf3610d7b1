"""How much memory the machine has to spare."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

import torch

# The rest is for the system, and for what the script goes on to allocate.
_HOST_SHARE = 0.85
_GPU_SHARE = 0.97
# Sizes are rounded down to this, so that a job that starts again finds its program in the cache.
_GRANULE_BYTES = 128 << 20


def _rounded(size: float) -> int:
    return int(size // _GRANULE_BYTES * _GRANULE_BYTES or size)


def _number_after(label: str, path: Path) -> int:
    found = re.search(rf"^{label}:? +(\d+)", path.read_text(), re.MULTILINE)
    return int(found[1]) if found else 0


def _left_in_control_groups() -> list[int]:
    """What each limit above this process leaves, as in a container or a batch job. Cached files would give way."""
    left = []
    with contextlib.suppress(OSError):
        for own in re.findall(r"^0::/(.*)$", Path("/proc/self/cgroup").read_text(), re.MULTILINE):
            for group in (Path("/sys/fs/cgroup", each) for each in (own, *Path(own).parents)):
                with contextlib.suppress(OSError, ValueError):
                    used = sum(_number_after(kind, group / "memory.stat") for kind in ("anon", "shmem"))
                    left.append(int((group / "memory.max").read_text()) - used)
    return left


def spare_host_bytes(ranks_on_host: int) -> int:
    """For each rank."""
    available = min(_number_after("MemAvailable", Path("/proc/meminfo")) << 10, *_left_in_control_groups(), 1 << 62)
    return _rounded(max(available, 0) * _HOST_SHARE / ranks_on_host)


def spare_bytes(device: torch.device, ranks_on_host: int) -> int:
    """What a rank's plan may take."""
    if device.type == "cpu":
        return spare_host_bytes(ranks_on_host)
    return _rounded(torch.cuda.mem_get_info(device)[0] * _GPU_SHARE)
