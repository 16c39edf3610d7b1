"""Where the compiler and the runtime are."""

from __future__ import annotations

from pathlib import Path

from .errors import CompileError

_BUILD = Path(__file__).resolve().parents[2] / "build"


def _built(path: Path) -> Path:
    if not path.exists():
        raise CompileError(f"{path} is missing; run tools/dev build in the fsdpc checkout")
    return path


def compiler() -> Path:
    return _built(_BUILD / "bin" / "fsdp-compile")


def runtime_library() -> Path:
    return _built(_BUILD / "lib" / "libfsdpc_runtime.so")
