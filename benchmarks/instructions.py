"""Counts the sm_90 instructions of our memory-bound kernels, beside Triton's. It needs no GPU.

docs/kernels.md has the method. Each module named `*_kernel_cases.py` in this folder adds its `cases()`.
"""

from __future__ import annotations

import argparse
import importlib
import sys
from pathlib import Path

from kernel_cases import Case
from sass import Counts, count, run_tool

MAX_RATIO = 1.3
# A row's statistic or a label is a single number, so not every byte can move in 16-byte accesses.
MIN_SHARE_IN_16_BYTES = 0.85


def describe(counts: Counts, case: Case) -> str:
    if counts.stored.total() < case.stored_bytes:
        raise ValueError(f"{case.name}: the counted path stores {counts.stored.total()} of {case.stored_bytes} bytes")
    moved = (counts.loaded + counts.stored).total() / case.elements
    cells = f"{counts.instructions / case.elements:.1f}", f"{moved:.1f}", f"{counts.share_in_16_bytes():.0%}"
    return " | ".join([*cells, str(counts.registers), str(counts.stack_bytes)])


def report(case: Case) -> bool:
    """Prints the case's row, and returns whether it meets the targets."""
    ours, peer = count(case.ours), min(map(count, case.peers), key=lambda counts: counts.instructions)
    ratio = ours.instructions / peer.instructions
    print(f"| {case.name} | {ratio:.2f} | {describe(ours, case)} | {describe(peer, case)} |", flush=True)
    return ratio <= MAX_RATIO and ours.stack_bytes == 0 and ours.share_in_16_bytes() >= MIN_SHARE_IN_16_BYTES


def main() -> int:
    suffix = "_kernel_cases.py"
    families = sorted(path.name.removesuffix(suffix) for path in Path(__file__).parent.glob(f"*{suffix}"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=families, help="count one family of kernels")
    only = parser.parse_args().only

    print(run_tool("ptxas", "--version").splitlines()[-2])
    columns = "Instructions | Bytes | In 16 bytes | Registers | Spilled"
    print(f"\n| Kernel | Ratio | Ours: {columns} | Triton: {columns} |\n|---|{'--:|' * 11}")
    missed = []
    for family in [only] if only else families:
        missed += [case.name for case in importlib.import_module(f"{family}_kernel_cases").cases() if not report(case)]
    if missed:
        print("\nThese miss a target:", "; ".join(missed))
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
