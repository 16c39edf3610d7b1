"""Takes a first step, races FSDP2, builds the runtime against this Python's PyTorch, and runs the parity tests."""

from __future__ import annotations

import argparse
import ctypes
import hashlib
import os
import re
import runpy
import shlex
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .watch import Outcome, Watcher

# In their order, with the most seconds that each may take.
STAGES = {
    "step": 120,
    "race": 300,
    "ranks": 90,
    "build": 900,
    "communicators": 180,
    "trainers": 600,
    "scripts": 300,
    "executables": 600,
    "models": 600,
}
# pytest and GoogleTest exit with 0 even if they skipped every test.
_SOME_TEST_PASSED = re.compile(r"\b[1-9]\d* passed|\[  PASSED  \] [1-9]")
# For each target: the GoogleTest cases of several ranks, and the Python tests.
_TESTS = {
    "cuda": ("*/SharedGpu?:*/Nccl*-*1", "cuda and not staged"),
    "staged": ("*/SharedGpuStaged*-*1", "cuda and staged"),
    "cpu": ("*/Staged*", "stress"),
}
_REPLACED = ("benchmarks", "cmake", "python", "runtime", "test")
_REPLACED_FILES = ("CMakeLists.txt", "pyproject.toml")
_SHOWN_LINES = {"step": 4, "race": 20, "ranks": 5}


def runtime_digest(source: Path) -> str:
    """Of all that the runtime is built from."""
    digest = hashlib.sha256()
    for path in sorted(path for path in (source / "runtime").rglob("*") if path.is_file()):
        digest.update(repr((str(path.relative_to(source)), path.read_bytes())).encode())
    return digest.hexdigest()


class Stages:
    def __init__(self, bundle: Path, options: argparse.Namespace) -> None:
        self._bundle, self._options = bundle, options
        self._source = bundle / "source"
        self._build = self._source / "build"
        self._device = "cpu" if options.target == "cpu" else "cuda"

    def install(self) -> bool:
        """Puts the compiler into the build folder, and the prebuilt runtime if it suits. Returns whether it does."""
        native, built = self._bundle / "native", self._build / "lib"
        built.mkdir(parents=True, exist_ok=True)
        shutil.copytree(native / "bin", self._build / "bin", dirs_exist_ok=True)
        self._forget_prebuilt()
        releases = runpy.run_path(str(self._source / "python" / "_fsdpc_programs" / "releases.py"))
        version = releases["version_in"](releases["find_torch"]())
        try:
            prebuilt = releases["find_runtime"](native / "lib" / "fsdpc", version)
        except ImportError:
            return False
        if (self._bundle / "runtime-digest").read_text() != runtime_digest(self._source):
            return False
        (built / "prebuilt").symlink_to(prebuilt)
        return True

    def _forget_prebuilt(self) -> None:
        (self._build / "lib" / "prebuilt").unlink(missing_ok=True)

    def step(self, watcher: Watcher) -> Outcome:
        # On a new host, reading PyTorch from the disk may take longer than a hang is given.
        replace(watcher, silence_seconds=STAGES["step"]).run(sys.executable, "-c", "import torch._dynamo")
        return watcher.run(sys.executable, "-m", "fsdpc", "doctor")

    def race(self, watcher: Watcher) -> Outcome:
        size = "1b" if self._device == "cuda" else "tiny"
        # The logs stay few, so the profiles become one file.
        with tempfile.TemporaryDirectory() as profiles:
            flags = f"--size={size}", f"--profile={profiles}", *shlex.split(self._options.race_flags)
            outcome = self._benchmark(watcher, *flags)
            shutil.make_archive(str(watcher.log.with_name("profiles")), "gztar", profiles)
        return outcome

    def ranks(self, watcher: Watcher) -> Outcome:
        sharing = ["--share-gpus"] if self._device == "cuda" else []
        variables = {
            **watcher.variables,
            "NCCL_DEBUG": "WARN",
            "FSDPC_STAGE_COLLECTIVES": str(int(self._options.target == "staged")),
        }
        return self._benchmark(
            replace(watcher, variables=variables), "--size=tiny", "--ranks=2", "--systems=fsdpc", *sharing
        )

    def _benchmark(self, watcher: Watcher, *flags: str) -> Outcome:
        # It ends a contestant that hangs, and goes on with the next. Meanwhile it keeps printing.
        limit = f"--time-limit={watcher.silence_seconds}"
        return watcher.run(sys.executable, "benchmarks/gpu.py", f"--device={self._device}", limit, *flags)

    def build(self, watcher: Watcher) -> Outcome:
        if not shutil.which("cmake"):
            watcher.log.write_text("this stage needs CMake 3.25 or newer, and there is no cmake on PATH\n")
            return Outcome.FAILED
        third_party = self._bundle / "third_party"
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_INCLUDE_PATH": third_party / "include",
            "Python3_EXECUTABLE": sys.executable,
            "FSDPC_GOOGLETEST_SOURCE": third_party / "googletest",
            "FSDPC_BUILD_COMPILER": "OFF",
            "FSDPC_USE_ONEDNN": "OFF",
        }
        generator = ["-GNinja"] if shutil.which("ninja") else []
        definitions = [f"-D{name}={value}" for name, value in settings.items()]
        targets = "fsdpc_main", "fsdpc-communicator-tests", *(["fsdpc_cuda"] if self._device == "cuda" else [])
        # A compiler is silent while it works on a file, but does not hang.
        patient = replace(watcher, silence_seconds=STAGES["build"])
        outcome = patient.run("cmake", "-S", self._source, "-B", self._build, *generator, *definitions)
        if outcome == Outcome.PASSED:
            jobs = len(os.sched_getaffinity(0))
            outcome = patient.run("cmake", "--build", self._build, "--parallel", jobs, "--target", *targets)
        if outcome == Outcome.PASSED:
            self._forget_prebuilt()
        return outcome

    def communicators(self, watcher: Watcher) -> Outcome:
        program = self._build / "bin" / "fsdpc-communicator-tests"
        links = _TESTS[self._options.target][0]
        names, suite = [], ""
        for line in _listing(watcher, program, "--gtest_list_tests", f"--gtest_filter={links}"):
            if line.startswith("  "):
                names.append(suite + line.split()[0])
            suite = suite if line.startswith(" ") else line.partition(" ")[0]
        return _tested(watcher, watcher.run_tests(names, lambda rest: (program, f"--gtest_filter={':'.join(rest)}")))

    def executables(self, watcher: Watcher) -> Outcome:
        return self._pytest(watcher, "test/python/test_device_executables.py")

    def trainers(self, watcher: Watcher) -> Outcome:
        files = (f"test/python/test_device_{name}.py" for name in ("trainers", "offloading", "meshes"))
        return self._pytest(watcher, *files)

    def scripts(self, watcher: Watcher) -> Outcome:
        return self._pytest(watcher, "test/python/test_device_scripts.py")

    def models(self, watcher: Watcher) -> Outcome:
        return self._pytest(watcher, "test/python/test_device_models.py")

    def _pytest(self, watcher: Watcher, *files: str) -> Outcome:
        pytest = sys.executable, "-m", "pytest", "-p", "no:cacheprovider"
        chosen = " and ".join(f"({each})" for each in (_TESTS[self._options.target][1], self._options.k) if each)
        names = [
            line for line in _listing(watcher, *pytest, "--collect-only", "-q", "-k", chosen, *files) if "::" in line
        ]
        return _tested(watcher, watcher.run_tests(names, lambda rest: (*pytest, "-v", "-rfEs", "--tb=short", *rest)))


def _listing(watcher: Watcher, *command: object) -> list[str]:
    """The lines that a command prints. They reach the log only if it fails."""
    with tempfile.TemporaryDirectory() as folder:
        apart = replace(watcher, log=Path(folder) / "log")
        apart.log.touch()
        outcome, text = apart.run(*command), apart.log.read_text(errors="replace")
    if outcome != Outcome.PASSED:
        watcher.log.write_text(text)
    return text.splitlines() if outcome == Outcome.PASSED else []


def _tested(watcher: Watcher, outcome: Outcome) -> Outcome:
    if outcome == Outcome.PASSED and not _SOME_TEST_PASSED.search(watcher.log.read_text(errors="replace")):
        print("no test ran")
        return Outcome.FAILED
    return outcome


def _has_gpu() -> bool:
    try:
        return bool(ctypes.CDLL("libcuda.so.1").cuInit(0) == 0)
    except OSError:
        return False


def _parse(bundle: Path) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    add = parser.add_argument
    add("--target", choices=_TESTS, default="cuda", help="staged avoids NCCL; cpu rehearses without a GPU")
    add("--stages", nargs="+", choices=STAGES, help="default: all")
    add("--seconds", type=float, default=float("inf"), help="for the whole run; what does not fit is left out")
    add("--logs", type=Path, default=bundle / "logs", help="a folder (default: logs, in the bundle)")
    add("--source", type=Path, metavar="DIR", help="a checkout whose files replace the bundle's")
    add("--race-flags", default="", metavar="FLAGS", help="for benchmarks/gpu.py, as in --race-flags='--ranks 2'")
    add("-k", default="", metavar="EXPRESSION", help="narrows the Python tests, as for pytest")
    options = parser.parse_args()
    options.logs = options.logs.absolute()
    options.stages = options.stages or [stage for stage in STAGES if stage != "models" or options.target == "cuda"]
    if options.source and not (options.source / "runtime").is_dir():
        parser.error(f"{options.source} is not a checkout of fsdpc")
    if options.target != "cpu" and not _has_gpu():
        parser.error("there is no GPU, or no driver for it; --target cpu rehearses without one")
    return options


def _in_order(asked: Sequence[str], has_prebuilt: bool) -> list[str]:
    stages = [stage for stage in STAGES if stage in asked]
    return stages if has_prebuilt else sorted(stages, key=lambda stage: stage != "build")


def main(bundle: Path) -> None:
    start, options = time.monotonic(), _parse(bundle)
    # An exception lets the stage that is running be ended too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("ended by SIGTERM"))
    options.logs.mkdir(parents=True, exist_ok=True)
    source = bundle / "source"
    for name in _REPLACED if options.source else ():
        shutil.copytree(options.source / name, source / name, dirs_exist_ok=True)
    for name in _REPLACED_FILES if options.source else ():
        shutil.copy(options.source / name, source / name)
    stages = Stages(bundle, options)
    try:
        has_prebuilt = stages.install()
    except ImportError as error:
        sys.exit(str(error))
    if not has_prebuilt:
        print("The prebuilt runtime is for another PyTorch or another source, so the stages need `build`", flush=True)
    path = source / "python", bundle / "third_party" / "python", *filter(None, [os.environ.get("PYTHONPATH")])
    variables = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        # An image may ship its packages without bytecode, and then each process would compile all that it imports.
        "PYTHONPYCACHEPREFIX": str(bundle / "bytecode"),
        "PYTHONDONTWRITEBYTECODE": "",
    }
    failed: list[str] = []
    for stage in _in_order(options.stages, has_prebuilt):
        log, began = options.logs / f"{stage}.log", time.monotonic()
        log.write_bytes(b"")
        print(f"-- {stage} starts after {began - start:.0f} s", flush=True)
        deadline = min(began + STAGES[stage], start + options.seconds)
        outcome = getattr(stages, stage)(Watcher(source, variables, log, deadline))
        lines = log.read_text(errors="replace").splitlines()
        print(*lines[-(_SHOWN_LINES.get(stage, 1) if outcome == Outcome.PASSED else 30) :], sep="\n")
        print(f"-- {stage}: {outcome.value}, in {time.monotonic() - began:.0f} s ({log})", flush=True)
        failed += [stage] if outcome != Outcome.PASSED else []
        if failed[-1:] == ["build"]:
            break
    sys.exit(f"did not pass: {', '.join(failed)}" if failed else 0)
