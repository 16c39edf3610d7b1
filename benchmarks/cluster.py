"""Times the planning of Llama 3 for clusters of H100s, and prints what the simulator says of it."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from harness import describe_machine

ROOT = Path(__file__).resolve().parents[1]
# The budgets leave room on a GPU of 80 GB.
JOBS = (("8b", 8, "70GiB"), ("8b", 64, "70GiB"), ("70b", 1024, "70GiB"))
# The size, the ranks, and the length of each rank's one sequence.
CHOICES = (("70b", 1024, 8192), ("8b", 8, 262144))


def timed(*command: str | Path) -> str:
    """Its time and its peak memory."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return f"{time.perf_counter() - start:.0f} s, {usage.ru_maxrss / 2**20:.1f} GiB"


def export(size: str, folder: Path, *flags: str) -> str:
    return timed(sys.executable, ROOT / "examples" / "plan.py", size, folder, *flags)


def plan_for(folder: Path, ranks: int, *flags: str) -> tuple[str, Any]:
    """What compiling the export in this folder takes, and its plan."""
    flags = f"--world-size={ranks}", "--machine=h100", f"--json={folder / 'plan'}", *flags
    compilation = timed(ROOT / "build" / "bin" / "fsdp-compile", folder / "model.mlir", *flags)
    return compilation, json.loads((folder / "plan").read_text())


def measure_budgets(root: Path) -> None:
    print(
        "| Model | H100s | Budget | Export | Compilation | Planned GiB | Repeated calls | Simulated tokens/s on each |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    exports = {size: export(size, root / size) for size in dict.fromkeys(size for size, _, _ in JOBS)}
    for size, ranks, budget in JOBS:
        output = "--emit=object", "-o", str(root / "program.o")
        compilation, plan = plan_for(root / size, ranks, f"--memory-budget={budget}", *output)
        memory, tokens = plan["memory"]["peak_bytes"] / 2**30, plan["simulated"]["tokens_per_second"]
        planned = f"{memory:.1f} | {plan['repeated_calls']} | {tokens:.0f}"
        print(f"| {size.upper()} | {ranks} | {budget} | {exports[size]} | {compilation} | {planned} |")


def measure_choices(root: Path) -> None:
    print("\n| Model | H100s | Tokens | Choice and plan | Compared | Mesh | Replicas |\n|---|--:|--:|--:|--:|---|--:|")
    for size, ranks, length in CHOICES:
        export(size, root / "auto", "--samples=1", f"--length={length}")
        choice, plan = plan_for(root / "auto", ranks, "--mesh=auto", "--plan-only")
        chosen = f"{len(plan['alternatives'])} | {plan['mesh'] or 'data-parallel'} | {ranks // plan['shards']}"
        print(f"| {size.upper()} | {ranks} | {length} | {choice} | {chosen} |")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as name:
        measure_budgets(Path(name))
        measure_choices(Path(name))


if __name__ == "__main__":
    main()
