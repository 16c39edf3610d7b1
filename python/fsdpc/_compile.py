"""Runs `fsdp-compile` through a disk cache that the ranks of a host share."""

from __future__ import annotations

import fcntl
import hashlib
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from . import _install
from ._files import replacing
from .errors import CompileError


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("FSDPC_CACHE_DIR") or Path(base) / "fsdpc").absolute()


def _processor() -> str:
    with Path("/proc/cpuinfo").open() as lines:
        return next((line for line in lines if line.startswith("flags")), "")


def compile_library(program: str, flags: Sequence[str]) -> Path:
    """The shared library for this MLIR text and these flags."""
    compiler = _install.compiler()
    build = compiler.stat()
    # Hosts with different processors may share the folder.
    key = hashlib.sha256(repr((str(compiler), build.st_size, build.st_mtime_ns, _processor(), flags, program)).encode())
    folder = cache_folder() / key.hexdigest()[:32]
    source, library = folder / "model.mlir", folder / "program.so"
    try:
        # The cache holds code that we load, so it is private.
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                with replacing(source) as partial:
                    partial.write_text(program, encoding="ascii")
                _run([str(compiler), str(source), "--emit=library", "-o", str(library), *flags])
    except OSError as error:
        raise CompileError(f"cannot use the compile cache (FSDPC_CACHE_DIR moves it): {error}") from error
    return library


def _run(command: list[str]) -> None:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode != 0:
        raise CompileError(result.stderr.strip() or f"fsdp-compile ended with status {result.returncode}")
