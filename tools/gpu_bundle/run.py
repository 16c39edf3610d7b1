#!/usr/bin/env python3
"""Builds fsdpc's runtime against this Python's PyTorch, runs the parity tests, and races FSDP2."""

from __future__ import annotations

import argparse
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent
BUILD = ROOT / "build"
STAGES = ("build", "test", "race")
# pytest and GoogleTest exit with 0 even if they skipped every test.
SOME_TEST_PASSED = r"\b[1-9]\d* passed|\[  PASSED  \] [1-9]"
CORES = len(os.sched_getaffinity(0))


class Runner:
    def __init__(self, target: str, logs: Path) -> None:
        self._target = target
        self._logs = logs
        path = os.pathsep.join([str(ROOT / "python"), str(ROOT / "third_party" / "python")])
        self._variables = {**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}

    def _run(self, name: str, *command: object, shown_lines: int = 0, must_print: str = "") -> bool:
        """The command passes if it exits with 0, and its output has a match of the pattern `must_print`."""
        log = self._logs / f"{name}.log"
        with log.open("w") as output:
            words = list(map(str, command))
            status = subprocess.run(words, cwd=ROOT, env=self._variables, stdout=output, stderr=output).returncode
        text = log.read_text(errors="replace")
        lines, passed = text.splitlines(), status == 0 and re.search(must_print, text) is not None
        shown = lines[max(0, len(lines) - (shown_lines if passed else 60)) :]
        verdict = "passed" if passed else "FAILED" if status else "FAILED, because no test ran"
        print("\n".join([f"{name}: {verdict} ({log})", *shown]), flush=True)
        return passed

    def build(self) -> bool:
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_INCLUDE_PATH": ROOT / "third_party" / "include",
            "Python3_EXECUTABLE": sys.executable,
            "FSDPC_GOOGLETEST_SOURCE": ROOT / "third_party" / "googletest",
            **{f"FSDPC_{option}": "OFF" for option in ("BUILD_COMPILER", "USE_ONEDNN", "USE_GLOO")},
        }
        generator = ["-GNinja"] if shutil.which("ninja") else []
        definitions = [f"-D{name}={value}" for name, value in settings.items()]
        targets = "fsdpc_main", "fsdpc-communicator-tests"
        if not (
            self._run("configure", "cmake", "-S", ROOT, "-B", BUILD, *generator, *definitions)
            and self._run("build", "cmake", "--build", BUILD, "--parallel", CORES, "--target", *targets)
        ):
            return False
        has_back_end = self._target == "cpu" or (BUILD / "lib" / "libfsdpc_cuda.so").exists()
        if not has_back_end:
            print("The CUDA back end was left out; configure.log says why")
        return has_back_end

    def test(self) -> bool:
        links, place = ("*/SharedGpu*:*/Nccl*", "cuda") if self._target == "cuda" else ("*/Staged*", "stress")
        pytest = sys.executable, "-m", "pytest", "-q", "-rfEs", "--tb=short", "-k", place
        commands = {
            "communicators": (BUILD / "bin" / "fsdpc-communicator-tests", "--gtest_brief=1", f"--gtest_filter={links}"),
            "executables": (*pytest, "test/python/test_device_executables.py"),
            "trainers": (*pytest, "test/python/test_device_trainers.py"),
        }

        def run_tests(name: str) -> bool:
            return self._run(name, *commands[name], shown_lines=3, must_print=SOME_TEST_PASSED)

        with ThreadPoolExecutor(max(1, CORES // 2)) as pool:
            return all(list(pool.map(run_tests, commands)))

    def race(self) -> bool:
        size = "1b" if self._target == "cuda" else "tiny"
        return self._run(
            "race", sys.executable, "benchmarks/gpu.py", f"--device={self._target}", f"--size={size}", shown_lines=7
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses without a GPU")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES, help="default: all")
    parser.add_argument("--logs", type=Path, default=ROOT / "logs", help="a folder (default: logs, in the bundle)")
    options = parser.parse_args()
    if not shutil.which("cmake"):
        sys.exit("there is no cmake on the PATH")
    try:
        import torch
    except ImportError:
        sys.exit(f"{sys.executable} has no torch")
    if options.target == "cuda" and not torch.cuda.is_available():
        sys.exit("no CUDA device; --target cpu rehearses without one")

    options.logs.mkdir(parents=True, exist_ok=True)
    runner, start, failed = Runner(options.target, options.logs.absolute()), time.monotonic(), []
    for stage in STAGES:
        if stage in options.stages and "build" not in failed:
            failed += [] if getattr(runner, stage)() else [stage]
            print(
                f"-- {stage} is over after {time.monotonic() - start:.0f} s, on torch {torch.__version__}", flush=True
            )
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
