#!/usr/bin/env python3
"""Stands in for fsdp-compile on a host without MLIR: it links an object that was compiled beforehand.

A trace differs from one PyTorch to the next, so an object is found by its flags and by what the program
declares. While the bundle is packed, FSDPC_COMPILER names the real compiler, which makes those objects.
"""

from __future__ import annotations

import argparse
import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TARGETS = ("cpu", "cuda")
DECLARATIONS = ("fsdp.input", "fsdp.parameter", "fsdp.optimizer ", "fsdp.func")


def digest(*parts: str) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def store(compiler: str, model: Path, flags: list[str], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    source, known = digest(model.read_text()), folder / "source"
    if known.exists():
        if known.read_text() != source:
            sys.exit(f"{model} declares the same as another program of the bundle")
        return
    for target in TARGETS:
        output = "--cpu-arch=x86-64-v3", "--emit=object", "-o", folder / f"{target}.o"
        subprocess.run([compiler, model, *flags, f"--target={target}", *output], check=True)
    known.write_text(source)


def link(program: Path, target: str, is_library: bool, output: Path) -> None:
    lib = ROOT / "build" / "lib"
    libraries = [lib / "libfsdpc_runtime.so", *([lib / "libfsdpc_cuda.so"] if target == "cuda" else [])]
    kind = "-shared" if is_library else lib / "libfsdpc_main.a"
    options = "-Wl,--allow-shlib-undefined,--no-as-needed", "-Xlinker", "-rpath", "-Xlinker", lib
    subprocess.run(["cc", "-o", output, program, kind, *options, *libraries], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", type=Path)
    parser.add_argument("-o", dest="output", type=Path, required=True)
    parser.add_argument("--target", choices=TARGETS, default="cpu")
    parser.add_argument("--emit", choices=("executable", "library"), default="executable")
    options, flags = parser.parse_known_args()
    lines = [line.strip() for line in options.model.read_text().splitlines()]
    folder = ROOT / "programs" / digest(*flags, *(line for line in lines if line.startswith(DECLARATIONS)))
    if compiler := os.environ.get("FSDPC_COMPILER"):
        store(compiler, options.model, flags, folder)
    if not folder.exists():
        sys.exit(f"the bundle has no program for {options.model} and {flags}")
    link(folder / f"{options.target}.o", options.target, options.emit == "library", options.output)


if __name__ == "__main__":
    main()
