"""Where the compiler and the runtime are, and which PyTorch they need."""

from __future__ import annotations

from pathlib import Path

import torch

from _fsdpc_programs import releases

from ..errors import CompileError

__version__ = "0.1.0"

_PACKAGE = Path(__file__).resolve().parents[1]
_IS_INSTALLED = (_PACKAGE / "_prebuilt").is_dir()
_PREFIX = _PACKAGE / "_prebuilt" if _IS_INSTALLED else _PACKAGE.parents[1] / "build"

PROGRAMS = _PREFIX / "bin"
# This refuses a release of PyTorch that has no runtime.
LIBRARIES = releases.find_runtime(_PREFIX / ("lib/fsdpc" if _IS_INSTALLED else "lib"), torch.__version__)
REBUILDING = "install fsdpc again" if _IS_INSTALLED else "run tools/dev build in the fsdpc checkout"


def _built(path: Path) -> Path:
    if not path.exists():
        raise CompileError(f"{path} is missing; {REBUILDING}")
    return path


def program(name: str) -> Path:
    return _built(PROGRAMS / name)


def compiler() -> Path:
    return program("fsdp-compile")


def runtime_library() -> Path:
    return _built(LIBRARIES / "libfsdpc_runtime.so")


def linking_flags() -> list[str]:
    return releases.linking_flags(LIBRARIES, Path(torch.__file__).absolute().parent)
