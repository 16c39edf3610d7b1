"""Measures with gcov which lines of the CUDA back end's host code the default tests execute on the stand-in.

It builds the back end with counters in the default build folder, and without them again afterwards.
"""

import argparse
import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build"
SOURCES = [ROOT / "runtime" / layer / "cuda" for layer in ("device", "comm")]
OBJECTS = BUILD / "runtime"
TARGETS = "fsdp-compile", "fsdpc_main", "fsdpc-standin-tests"
TESTS = "test_cuda_standin.py", "test_device_executables.py", "test_device_trainers.py"
MINIMUM_SHARE = 0.8


def build(*, counts: bool) -> None:
    subprocess.run(["cmake", f"-DFSDPC_COVER_CUDA={counts}", "--log-level=WARNING", BUILD], check=True)
    subprocess.run(["cmake", "--build", BUILD, "--target", *TARGETS], check=True)


def read_counts() -> dict[str, dict[int, int]]:
    """How often each line of each file ran."""
    counts: dict[str, dict[int, int]] = defaultdict(lambda: defaultdict(int))
    for notes in OBJECTS.rglob("*.gcno"):
        output = subprocess.run(["gcov", "--json-format", "--stdout", notes], capture_output=True, check=True).stdout
        for file in json.loads(output)["files"]:
            path = (BUILD / file["file"]).resolve()
            for line in file["lines"] if path.parent in SOURCES else ():
                counts[path.name][line["line_number"]] += line["count"]
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--missed", action="store_true", help="list the lines that never ran")
    options = parser.parse_args()
    try:
        build(counts=True)
        for old in OBJECTS.rglob("*.gcda"):
            old.unlink()
        tests = [ROOT / "test" / "python" / name for name in TESTS]
        status = subprocess.run([sys.executable, "-m", "pytest", "-q", "-k", "standin", *tests], check=False).returncode
        counts = read_counts()
    finally:
        build(counts=False)

    executed = {name: sum(count > 0 for count in lines.values()) for name, lines in counts.items()}
    for name, lines in sorted(counts.items()):
        missed = [number for number, count in sorted(lines.items()) if count == 0 and options.missed]
        print(f"{name:24}{executed[name]:5} of {len(lines):4}{executed[name] / len(lines):6.0%}", *missed)
    all_executed, all_lines = sum(executed.values()), sum(map(len, counts.values()))
    print(f"{'all':24}{all_executed:5} of {all_lines:4}{all_executed / all_lines:6.0%}")
    sys.exit(status or int(all_executed < MINIMUM_SHARE * all_lines))


if __name__ == "__main__":
    main()
