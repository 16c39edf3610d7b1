"""Builds the compiler once and the runtime for each release of PyTorch, for any Linux with glibc 2.28."""

from __future__ import annotations

import os
import platform
import runpy
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from . import packages
from .toolchain import Toolchain

PLATFORM = "manylinux_2_28_x86_64"
# The back end takes these libraries' functions from the copies that LibTorch loads, whatever their version of CUDA.
_CUDA_LIBRARIES = {"FSDPC_CUDART": "libcudart.so.12", "FSDPC_NCCL": "libnccl.so.2"}
_ONEDNN_LIBRARY = "libdnnl.so.3"
_RELEASES = runpy.run_path(str(Path(__file__).parents[2] / "python" / "_fsdpc_programs" / "releases.py"))


def _run(*command: object) -> None:
    # The variables of a cluster's modules or a conda environment would bring in other headers and libraries.
    foreign = {"CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"}
    foreign |= {"LIBRARY_PATH", "LD_RUN_PATH", "CMAKE_PREFIX_PATH", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"}
    variables = {name: value for name, value in os.environ.items() if name not in foreign}
    subprocess.run(list(map(str, command)), env=variables, check=True)


def _chosen_torches(choice: str) -> Sequence[str]:
    """`choice` is "all", or a list of releases and folders of `torch` packages, with commas between them."""
    if not choice and (installed := packages.installed_torch()):
        return [str(installed)]
    return packages.RELEASES if choice in ("", "all") else choice.split(",")


def _torch_folder(chosen: str, work: Path, toolchain: Toolchain) -> Path:
    """A `torch` package with headers, for a release or for the folder of a package."""
    if "/" not in chosen:
        return packages.download_torch(chosen, work, toolchain)
    folder = Path(chosen).absolute()
    if not (folder / "version.py").is_file():
        sys.exit(f"FSDPC_TORCH names {chosen}, which is not the folder of a torch package")
    if (folder / "include" / "ATen").is_dir():
        return folder
    # conda's PyTorch keeps its headers elsewhere. Those of the same release serve as well.
    return packages.download_torch(_RELEASES["release_of"](_RELEASES["version_in"](folder)), work, toolchain)


def _older_standard_library(toolchain: Toolchain, folder: Path) -> Path:
    """A folder in which the linker finds GCC 7's libstdc++, and behind it the archive of GCC 14's, for what is newer.

    The runtime shares streams and exceptions with LibTorch, and so must use the system's libstdc++, which may be old.
    """
    folder.mkdir(exist_ok=True)
    # <iostream> refers to this symbol, which would bring a second std::cout out of the archive.
    (folder / "streams.c").write_text('__attribute__((visibility("hidden"))) void _ZSt21ios_base_library_initv() {}\n')
    _run(toolchain.gnu_program("gcc"), "-c", "-fPIC", folder / "streams.c", "-o", folder / "streams.o")
    shared = toolchain.oldest / "lib" / "libstdc++.so.6"
    (folder / "libstdc++.so").write_text(f'INPUT(streams.o "{shared}" -l:libstdc++.a)\n')
    return folder


def _settings(toolchain: Toolchain, onednn: Path, work: Path) -> dict[str, object]:
    linking = "-fuse-ld=lld", f"-B{toolchain.prefix / 'bin'}", "-s", "-Wl,--gc-sections"
    older = _older_standard_library(toolchain, work / "libstdc++")
    of_libraries = shlex.join([*linking, f"-L{older}", "-Wl,--exclude-libs,libstdc++.a,--no-undefined"])
    stubs = {
        setting: toolchain.write_stub(next(toolchain.oldest.rglob(name)), work / "stubs" / name)
        for setting, name in _CUDA_LIBRARIES.items()
    }
    return {
        "CMAKE_BUILD_TYPE": "Release",
        # pip installs it anew, and elsewhere, for each build.
        "CMAKE_MAKE_PROGRAM": shutil.which("ninja"),
        "CMAKE_C_COMPILER": toolchain.gnu_program("gcc"),
        "CMAKE_CXX_COMPILER": toolchain.gnu_program("g++"),
        "CMAKE_PREFIX_PATH": f"{toolchain.prefix};{onednn}",
        "CMAKE_EXE_LINKER_FLAGS": shlex.join([*linking, "-static-libstdc++", "-static-libgcc"]),
        "CMAKE_SHARED_LINKER_FLAGS": of_libraries,
        "CMAKE_MODULE_LINKER_FLAGS": of_libraries,
        "CMAKE_CXX_SCAN_FOR_MODULES": "OFF",
        "FSDPC_WHEEL": "ON",
        "FSDPC_BUILD_TESTS": "OFF",
        "FSDPC_NVCC": toolchain.program("nvcc"),
        "FSDPC_NCCL_INCLUDE_DIR": toolchain.oldest / "include",
        **stubs,
    }


def _detach(native: Path) -> None:
    """Removes what points at the host that built it. Python or an executable gives the folders of PyTorch."""
    for binary in [*native.glob("bin/*"), *native.glob("lib/fsdpc/*/*.so")]:
        _run("patchelf", "--remove-rpath", binary)
    for backend in native.glob("lib/fsdpc/*/libfsdpc_cuda.so"):
        _run("patchelf", *(word for name in _CUDA_LIBRARIES.values() for word in ("--remove-needed", name)), backend)
    for loader in native.glob("lib/fsdpc/*/libfsdpc_onednn.so"):
        _run("patchelf", "--force-rpath", "--set-rpath", "$ORIGIN/..", loader)


def build_native(source: Path, work: Path, torch_choice: str) -> Path:
    """Returns the folder that becomes `fsdpc/_prebuilt`. What `work` holds from an earlier build is used again."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        sys.exit(f"fsdpc runs on Linux on x86-64, but this is {sys.platform} on {platform.machine()}")
    work.mkdir(parents=True, exist_ok=True)
    toolchain, onednn = Toolchain.install(work), packages.download_onednn(work)
    settings = _settings(toolchain, onednn, work)
    build, native = work / "build", work / "native"
    shutil.rmtree(native, ignore_errors=True)
    # CMake refuses the build folder of another checkout, and pip makes a new one each time.
    cache = build / "CMakeCache.txt"
    if cache.exists() and f"CMAKE_HOME_DIRECTORY:INTERNAL={source}\n" not in cache.read_text():
        shutil.rmtree(build)
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or min(len(os.sched_getaffinity(0)), 16)
    for each in _chosen_torches(torch_choice):
        torch = _torch_folder(each, work, toolchain)
        version = _RELEASES["version_in"](torch)
        if _RELEASES["is_too_old"](version):
            sys.exit(f"fsdpc needs torch {packages.RELEASES[0]} or newer, but {torch} is {version}")
        folder = f"lib/fsdpc/torch-{_RELEASES['release_of'](version)}"
        print(f"Building for torch {version}", flush=True)
        chosen = settings | {"FSDPC_TORCH_ROOT": torch, "FSDPC_INSTALL_RUNTIME_DIR": folder}
        _run("cmake", "-S", source, "-B", build, "-GNinja", *(f"-D{name}={value}" for name, value in chosen.items()))
        _run("cmake", "--build", build, "--parallel", jobs)
        _run("cmake", "--install", build, "--prefix", native)
    shutil.copy(onednn / "lib" / _ONEDNN_LIBRARY, native / "lib" / "fsdpc")
    _detach(native)
    toolchain.copy_licences(native / "licences")
    shutil.copytree(onednn / "share" / "doc" / "onednn", native / "licences" / "onednn")
    return native
