"""Runs `fsdp-compile` through a disk cache that the ranks of a host share."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._support import install
from .._support.children import run_program
from .._support.files import replacing
from ..errors import CompileError
from .cache import cache_entry, is_sealed, seal


class BudgetError(CompileError):
    """No plan fits the memory budget."""


def _processor() -> str:
    with Path("/proc/cpuinfo").open() as lines:
        return next((line for line in lines if line.startswith("flags")), "")


@dataclass(frozen=True)
class CachedText:
    """A file for the compiler to read. It keeps the text, since the cache may be cleared at any time."""

    name: str
    text: str

    def path(self) -> Path:
        data = self.text.encode(errors="replace")
        with cache_entry(hashlib.sha256(repr(self.name).encode() + data).hexdigest()) as folder:
            if not (folder / self.name).exists() or (folder / self.name).read_bytes() != data:
                with replacing(folder / self.name) as partial:
                    partial.write_bytes(data)
        return folder / self.name


def _compile(program: str, flags: Sequence[str], name: str, make: Callable[[Path, Path], None]) -> Path:
    """The cache's file of this name, which `make(source, file)` writes if it is missing."""
    compiler = install.compiler()
    build = compiler.stat()
    installation = str(compiler), build.st_size, build.st_mtime_ns, str(install.LIBRARIES)
    # Hosts with different processors may share the folder.
    key = hashlib.sha256(repr((installation, _processor(), name, flags, program)).encode())
    with cache_entry(key.hexdigest()) as folder:
        files = source, output = folder / "model.mlir", folder / name
        if not is_sealed(files):
            with replacing(source) as partial:
                partial.write_text(program, encoding="ascii")
            make(source, output)
            seal(files)
    return output


def compile_library(program: str, flags: Sequence[str]) -> Path:
    """The shared library for this MLIR text and these flags."""

    def make(source: Path, library: Path) -> None:
        run_compiler([str(source), "--emit=library", "--overwrite", "-o", str(library), *flags])

    return _compile(program, flags, "program.so", make)


def compare_meshes(program: str, flags: Sequence[str]) -> str:
    """What the mesh "auto" compares, as a JSON list that starts with the winner."""

    def make(source: Path, output: Path) -> None:
        with replacing(output) as partial:
            partial.write_text(run_compiler([str(source), "--emit=library", "--overwrite", "--print-meshes", *flags]))

    return _compile(program, flags, "meshes.json", make).read_text()


def run_compiler(arguments: Sequence[str]) -> str:
    """Returns what it prints."""
    result = run_program([str(install.compiler()), *install.linking_flags(), *arguments])
    if result.returncode != 0:
        kind = BudgetError if "cannot be met; the smallest that can is" in result.stderr else CompileError
        raise kind(result.stderr.strip() or f"fsdp-compile ended with status {result.returncode}")
    return result.stdout
