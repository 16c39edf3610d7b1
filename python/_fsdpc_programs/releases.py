"""Finds PyTorch where Python would, without importing it, and the runtime that was built for its release."""

from __future__ import annotations

import importlib.util
import re
import sys
from pathlib import Path

_OLDEST = (2, 11)


def version_in(torch_folder: Path) -> str:
    found = re.search(r"^__version__ = ['\"](.+?)['\"]", (torch_folder / "version.py").read_text(), re.MULTILINE)
    if not found:
        raise ImportError(f"{torch_folder / 'version.py'} does not give PyTorch's version")
    return found[1]


def release_of(version: str) -> str:
    """The builds of one release, such as +cpu and +cu128, share a C++ interface. Each prerelease has its own."""
    public = version.partition("+")[0]
    return public if re.fullmatch(r"[\d.]+", public) else version


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


def is_too_old(version: str) -> bool:
    return _numbers(version) < _OLDEST


def find_torch() -> Path:
    """The folder of the package."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise ImportError(f"{sys.executable} finds no PyTorch; install torch, or load the module that provides it")
    return Path(spec.origin).absolute().parent


def find_runtime(libraries: Path, version: str) -> Path:
    """The folder of the runtime for this version of PyTorch: `libraries` in a checkout, and one under it in a wheel."""
    records = [*libraries.glob("torch-version"), *libraries.glob("*/torch-version")]
    folders = {release_of(record.read_text().strip()): record.parent for record in records}
    if not folders or release_of(version) in folders:
        return folders.get(release_of(version), libraries)
    remedy = "" if is_too_old(version) else ", or build fsdpc from its source with FSDPC_TORCH set to this one's folder"
    built = ", ".join(sorted(folders, key=_numbers))
    raise ImportError(f"fsdpc was built for torch {built}, but this is torch {version}. Use one of those{remedy}")


def linking_flags(runtime: Path, torch_folder: Path) -> list[str]:
    """Tells fsdp-compile where an executable finds its libraries. pip may have put NVIDIA's apart from PyTorch."""
    of_nvidia = (folder for entry in sys.path for folder in sorted(Path(entry).absolute().glob("nvidia/*/lib")))
    # In conda's PyTorch, this is a link to the folder that has all of the environment's libraries.
    of_torch = (torch_folder / "lib" / "libtorch_cpu.so").resolve().parent
    folders = dict.fromkeys([of_torch, torch_folder / "lib", *of_nvidia])
    return [f"--runtime-folder={runtime}", *(f"--library-folder={folder}" for folder in folders)]
