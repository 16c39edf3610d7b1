"""Copies a training executable, with its libraries, into a folder that runs on another host."""

from __future__ import annotations

import argparse
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from ..errors import Error

NAME = "bundle"

# They belong with the host's own dynamic loader, and with its GPU driver.
_OF_THE_HOST = re.compile(r"(ld-linux.*|lib(c|m|mvec|dl|rt|pthread|util|resolv|cuda|nvidia-ml))\.so\.")
# The runtime loads it by name.
_ONEDNN = "libfsdpc_onednn.so"
# The executable's RPATH names this host's folders, which may hold other libraries on another.
_SCRIPT = """#!/bin/sh
here=$(dirname "$(readlink -f "$0")")
exec /lib64/ld-linux-x86-64.so.2 --inhibit-rpath '' --library-path "$here/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" \\
  "$here/lib/program" "$@"
"""


def declare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example: fsdpc bundle train -o portable; then copy the folder, and run portable/train there"
    parser.add_argument("executable", type=Path, help="what fsdp-compile wrote")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="a new folder")
    parser.set_defaults(run=run)


def _libraries_of(binary: Path) -> dict[str, Path | None]:
    """By the name that it asks for, as this host resolves them. None marks one that is missing."""
    result = subprocess.run(["ldd", binary.absolute()], capture_output=True, check=False)
    if result.returncode != 0:
        raise Error(f"{binary} is not a program that uses shared libraries")
    found = re.findall(r"^\t(\S+) => (?:not found|(.*) \(0x\w+\))$", os.fsdecode(result.stdout), re.MULTILINE)
    return {name: Path(path) if path else None for name, path in found}


def _needed(executable: Path) -> dict[str, Path]:
    libraries = _libraries_of(executable)
    runtime = libraries.get("libfsdpc_runtime.so")
    if runtime is None:
        raise Error(f"{executable} is not a training executable, or its runtime is no longer installed")
    if (module := runtime.with_name(_ONEDNN)).exists():
        libraries = {module.name: module, **_libraries_of(module), **libraries}
    if missing := [name for name, path in libraries.items() if path is None and not _OF_THE_HOST.match(name)]:
        raise Error(f"{executable} needs {', '.join(missing)}, which this host lacks")
    needed = {name: path for name, path in libraries.items() if path and not _OF_THE_HOST.match(name)}
    if "libfsdpc_cuda.so" in needed:
        # PyTorch and NVIDIA's libraries load more of their own by name.
        folders = {path.resolve().parent for path in needed.values()}
        for folder in (folder for folder in folders if {"torch", "nvidia"} & set(folder.parts[-3:])):
            needed = {path.name: path for path in folder.glob("*.so*")} | needed
    return needed


def run(options: argparse.Namespace) -> int:
    executable, output = options.executable, options.output
    if not executable.is_file():
        raise Error(f"{executable} is not a file")
    if output.exists():
        raise Error(f"{output} exists already; name a new folder")
    needed = _needed(executable)
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".fsdpc-", dir=output.parent) as temporary:
        draft = Path(temporary) / "bundle"
        (draft / "lib").mkdir(parents=True)
        for name, path in {**needed, "program": executable}.items():
            shutil.copy(path, draft / "lib" / name)
        script = draft / ("train" if executable.name == "lib" else executable.name)
        script.write_text(_SCRIPT)
        shutil.copymode(executable, script)
        draft.rename(output)
    size = sum(path.stat().st_size for path in needed.values())
    print(f"{output / script.name} runs with the {len(needed)} libraries beside it ({size >> 20} MiB)")
    return 0
