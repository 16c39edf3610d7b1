"""Gets what the runtime is compiled against from the Python package index: releases of PyTorch, and oneDNN."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

from .toolchain import Toolchain

# PyTorch promises no C++ ABI even between patch releases. docs/install.md names the first and the last.
RELEASES = ("2.11.0", "2.12.0", "2.12.1", "2.13.0", "2.14.0", "2.14.1", "2.15.0", "2.16.0")
_TORCH_LIBRARIES = tuple(f"torch/lib/lib{name}.so" for name in ("c10", "c10_cuda", "torch_cpu", "torch_cuda"))
# Intel's build for GNU OpenMP, which PyTorch uses. It holds oneDNN 3.2.
_ONEDNN = ("onednn-cpu-gomp==2023.2.0", "onednn-devel-cpu-gomp==2023.2.0")
_PLATFORMS = ("manylinux_2_28_x86_64", "manylinux1_x86_64")


def _unpack(requirement: str, is_wanted: Callable[[str], bool], folder: Path) -> None:
    print(f"Downloading {requirement}", flush=True)
    options = "--quiet", "--no-deps", "--only-binary=:all:", "--python-version=3.12"
    with tempfile.TemporaryDirectory(dir=folder) as downloads:
        pip = sys.executable, "-m", "pip", "download", *options, *(f"--platform={name}" for name in _PLATFORMS)
        subprocess.run([*pip, "--dest", downloads, requirement], check=True)
        with zipfile.ZipFile(next(Path(downloads).iterdir())) as wheel:
            wheel.extractall(folder, [name for name in wheel.namelist() if is_wanted(name)])


def _once(folder: Path, fill: Callable[[Path], None]) -> Path:
    """The folder appears only when it is complete."""
    if not folder.exists():
        draft = folder.with_name(f"{folder.name}.partial")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        fill(draft)
        draft.rename(folder)
    return folder


def download_torch(release: str, work: Path, toolchain: Toolchain) -> Path:
    """The folder of the package, with its headers, and with stubs in place of a gigabyte of libraries."""

    def fill(folder: Path) -> None:
        wanted = ("torch/include/", "torch/version.py", *_TORCH_LIBRARIES)
        _unpack(f"torch=={release}", lambda name: name.startswith(wanted), folder)
        for library in folder.glob("torch/lib/*"):
            toolchain.write_stub(library, folder / "stub").replace(library)

    return _once(work / f"torch-{release}", fill) / "torch"


def download_onednn(work: Path) -> Path:
    """A prefix, with `include`, `lib` and `share`."""

    def fill(folder: Path) -> None:
        for requirement in _ONEDNN:
            _unpack(requirement, lambda name: ".data/data/" in name, folder)
        for data in folder.glob("*.data"):
            shutil.copytree(data / "data", folder, dirs_exist_ok=True)
            shutil.rmtree(data)

    return _once(work / "onednn", fill)


def installed_torch() -> Path | None:
    """The folder of the PyTorch that the wheel is to be installed beside. pip hides it with these two variables."""
    variables = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    code = "import importlib.util as u; s = u.find_spec('torch'); print(s.origin if s and s.origin else '')"
    found = subprocess.run([sys.executable, "-c", code], env=variables, stdout=subprocess.PIPE, check=True).stdout
    return Path(os.fsdecode(found.removesuffix(b"\n"))).parent if found.strip() else None
