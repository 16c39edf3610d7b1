"""Packs what tests and measures fsdpc on an offline host that has only a CUDA toolkit, CMake and PyTorch."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .run import runtime_digest

ROOT = Path(__file__).resolve().parents[2]
# For the bundle and a checkout together.
MAX_BYTES = 64 << 20
# The headers that the runtime includes, in the wheel's toolchain.
HEADERS = ("nlohmann", "CLI", "asio", "asio.hpp", "xxhash.h")
# These work with any version of Python.
PYTHON_PACKAGES = ("pytest", "pluggy", "iniconfig", "packaging", "pygments", "safetensors")
PREPARE_SCENARIOS = """
import pathlib, sys, scenarios
for name, scenario in scenarios.SCENARIOS.items():
    scenarios.prepare(scenario, pathlib.Path(sys.argv[1], name))
"""
RUN = """#!/usr/bin/env python3
import pathlib, sys
bundle = pathlib.Path(__file__).resolve().parent
sys.path.insert(0, str(bundle / "source" / "tools"))
import gpu_bundle.run
gpu_bundle.run.main(bundle)
"""


def copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    else:
        shutil.copy(source, target)


def checkout_files() -> list[str]:
    command = "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"
    names = os.fsdecode(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout).split("\0")
    return [name for name in names if (ROOT / name).is_file()]


def gather_files(bundle: Path, wheel_build: Path) -> None:
    for name in checkout_files():
        copy(ROOT / name, bundle / "source" / name)
    copy(wheel_build / "native", bundle / "native")
    (bundle / "runtime-digest").write_text(runtime_digest(bundle / "source"))
    third_party = bundle / "third_party"
    for name in HEADERS:
        copy(wheel_build / "toolchain" / "include" / name, third_party / "include" / name)
    copy(Path("/usr/src/googletest"), third_party / "googletest")
    copy(Path("/usr/share/doc/googletest/copyright"), third_party / "googletest" / "copyright")
    for package in PYTHON_PACKAGES:
        for file in importlib.metadata.files(package) or ():
            if ".." not in file.parts and file.suffix != ".pyc":
                copy(Path(str(file.locate())), third_party / "python" / file)
    (bundle / "run").write_text(RUN)
    (bundle / "run").chmod(0o755)
    # Their models need libraries that the host may lack.
    subprocess.run(
        [sys.executable, "-c", PREPARE_SCENARIOS, bundle / "source" / "scenarios"], cwd=ROOT / "test/python", check=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev gpu-bundle", description=__doc__)
    parser.add_argument("wheel_build", type=Path, help=argparse.SUPPRESS)
    default = ROOT / "build" / "gpu-bundle.tar.xz"
    parser.add_argument("-o", dest="output", type=Path, default=default, help="default: build/gpu-bundle.tar.xz")
    options = parser.parse_args()
    output = options.output.absolute()
    if not output.parent.is_dir():
        parser.error(f"there is no folder {output.parent}")
    with tempfile.TemporaryDirectory() as folder:
        gather_files(Path(folder) / "gpu-bundle", options.wheel_build)
        subprocess.run(["tar", "-C", folder, "-I", "xz -3 -T0", "-cf", output, "gpu-bundle"], check=True)
    size, checkout = output.stat().st_size, sum((ROOT / name).stat().st_size for name in checkout_files())
    print(f"{output}: {size / 2**20:.1f} MiB. On the host: tar xf {output.name} && python3 gpu-bundle/run")
    if size + checkout >= MAX_BYTES:
        sys.exit(
            f"with the checkout's {checkout / 2**20:.1f} MiB, that is more than the limit of {MAX_BYTES >> 20} MiB"
        )


if __name__ == "__main__":
    main()
