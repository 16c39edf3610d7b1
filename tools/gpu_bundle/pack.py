"""Packs what tests and measures fsdpc on an offline host that has only CUDA 13, CMake and PyTorch."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MOST_BYTES = 64 << 20
SOURCES = (
    "CMakeLists.txt",
    "LICENSE",
    "cmake",
    "runtime",
    "tools",
    "python",
    "benchmarks",
    "test/python",
    "test/runtime",
)
# Debian's copies of the headers that the runtime includes, and of GoogleTest.
SYSTEM_FILES = {
    "/usr/include/nlohmann": "include/nlohmann",
    "/usr/include/CLI": "include/CLI",
    "/usr/include/xxhash.h": "include/xxhash.h",
    "/usr/src/googletest": "googletest",
    **{
        f"/usr/share/doc/{package}/copyright": f"licences/{package}"
        for package in ("nlohmann-json3-dev", "libcli11-dev", "libxxhash-dev", "googletest")
    },
}
# These work with any version of Python.
PYTHON_PACKAGES = ("pytest", "pluggy", "iniconfig", "packaging", "pygments", "safetensors")
PREPARE_SCENARIOS = """
import pathlib, scenarios
for name, scenario in scenarios.SCENARIOS.items():
    scenarios.prepare(scenario, pathlib.Path("../../scenarios", name))
"""


def copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    else:
        shutil.copy(source, target)


def gather_files(bundle: Path) -> None:
    for name in SOURCES:
        copy(ROOT / name, bundle / name)
    for source, name in SYSTEM_FILES.items():
        copy(Path(source), bundle / "third_party" / name)
    for package in PYTHON_PACKAGES:
        for file in importlib.metadata.files(package) or ():
            if ".." not in file.parts and file.suffix != ".pyc":
                copy(Path(file.locate()), bundle / "third_party" / "python" / file)
    copy(ROOT / "tools" / "gpu_bundle" / "run.py", bundle / "run")
    copy(ROOT / "tools" / "gpu_bundle" / "stored_compiler.py", bundle / "build" / "bin" / "fsdp-compile")


def compile_programs(bundle: Path) -> None:
    """Runs the tests once on the CPU, and keeps each program that they ask for."""
    variables = {
        "PYTHONPATH": str(bundle / "python"),
        "PYTHONDONTWRITEBYTECODE": "1",
        "FSDPC_COMPILER": str(ROOT / "build" / "bin" / "fsdp-compile"),
        "FSDPC_CACHE_DIR": str(bundle.parent / "cache"),
    }

    def python(folder: str, *arguments: str) -> None:
        if subprocess.run([sys.executable, *arguments], cwd=bundle / folder, env=os.environ | variables).returncode:
            sys.exit("the bundle's programs could not be compiled")

    (bundle / "build" / "lib").symlink_to(ROOT / "build" / "lib")
    python("test/python", "-c", PREPARE_SCENARIOS)
    tests = "test_device_executables.py", "test_device_trainers.py"
    python("test/python", "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "stress", *tests)
    for size in ("tiny", "1b"):
        python("benchmarks", "gpu.py", f"--size={size}", "--only-compile")
    (bundle / "build" / "lib").unlink()


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev gpu-bundle", description=__doc__)
    default = ROOT / "build" / "gpu-bundle.tar.gz"
    parser.add_argument("-o", dest="output", type=Path, default=default, help="default: build/gpu-bundle.tar.gz")
    output = parser.parse_args().output
    if not output.absolute().parent.is_dir():
        parser.error(f"there is no folder {output.parent}")
    with tempfile.TemporaryDirectory() as folder:
        bundle = Path(folder) / "gpu-bundle"
        gather_files(bundle)
        compile_programs(bundle)
        with tarfile.open(output, "w:gz") as archive:
            archive.add(bundle, bundle.name)
    size = output.stat().st_size
    print(f"{output}: {size / 2**20:.1f} MiB. On the host: tar xf {output.name} && python3 gpu-bundle/run")
    if size >= MOST_BYTES:
        sys.exit(f"that is more than the {MOST_BYTES >> 20} MiB that a bundle may have")


if __name__ == "__main__":
    main()
