"""Gets the compilers and libraries that a wheel is built with from conda-forge, without root."""

from __future__ import annotations

import asyncio
import itertools
import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import rattler

_CHANNELS = [os.environ.get("FSDPC_CONDA_CHANNEL") or "conda-forge"]
_LLVM = "==22.1.0"
# Their code ends up in the wheel, and so do their licences.
_LINKED = {
    "llvmdev": _LLVM,
    "lld": _LLVM,
    "zlib": "1.3.*",
    "zstd-static": "1.5.*",
    "asio": "1.36.*",
    "cli11": "2.7.*",
    "nlohmann_json": "3.12.*",
    "xxhash": "0.8.*",
}
_TOOLS = {
    # MLIR's archives are from GCC 14.
    "gxx_impl_linux-64": "14.*",
    "sysroot_linux-64": "2.28.*",
    # A driver runs the machine code of its own major version of CUDA, and of older ones.
    "cuda-nvcc-tools": "12.8.*",
    "cuda-nvcc-dev_linux-64": "12.8.*",
    "cuda-cudart-dev_linux-64": "12.8.*",
}
# Its archives need none of its dependencies.
_MLIR = {"mlir": _LLVM}
# The oldest libraries that the wheel is to run with. It is only linked against them.
_OLDEST = {"libstdcxx-ng": "==7.5.0", "cuda-cudart_linux-64": "12.6.*", "nccl": "2.26.*"}


def _specs(packages: dict[str, str]) -> list[str]:
    return [f"{name} {version}" for name, version in packages.items()]


async def _install(prefix: Path, solved: dict[str, str], alone: dict[str, str]) -> None:
    """The packages in `alone` come without their dependencies."""
    gateway, host = rattler.Gateway(), rattler.VirtualPackage.detect()
    records = await rattler.solve(_CHANNELS, _specs(solved), gateway=gateway, virtual_packages=host) if solved else []
    for spec in _specs(alone):
        found = await gateway.query(_CHANNELS, ["linux-64", "noarch"], [spec], recursive=False)
        records.append(max(itertools.chain(*found), key=lambda record: (record.version, record.build_number)))
    await rattler.install(records, prefix, show_progress=False)


@dataclass(frozen=True)
class Toolchain:
    prefix: Path
    oldest: Path

    @staticmethod
    def install(folder: Path) -> Toolchain:
        toolchain = Toolchain(folder / "toolchain", folder / "oldest")
        asyncio.run(_install(toolchain.prefix, _LINKED | _TOOLS, _MLIR))
        asyncio.run(_install(toolchain.oldest, {}, _OLDEST))
        return toolchain

    def program(self, name: str) -> Path:
        return self.prefix / "bin" / name

    def gnu_program(self, name: str) -> Path:
        return self.program(f"x86_64-conda-linux-gnu-{name}")

    def write_stub(self, library: Path, stub: Path) -> Path:
        """A stub has the library's name and symbols, with no code and no symbol versions."""
        stub.parent.mkdir(parents=True, exist_ok=True)
        options = ("--input-format=ELF", "--strip-needed", "--strip-undefined", "--write-if-changed")
        subprocess.run([self.program("llvm-ifs"), *options, f"--output-elf={stub}", library], check=True)
        return stub

    def copy_licences(self, folder: Path) -> None:
        shutil.copytree(self.prefix / "share" / "licenses" / "libstdc++", folder / "libstdc++")
        for record in (self.prefix / "conda-meta").glob("*.json"):
            package = json.loads(record.read_text())
            if package["name"] in _LINKED | _MLIR:
                shutil.copytree(Path(package["extracted_package_dir"], "info", "licenses"), folder / package["name"])
