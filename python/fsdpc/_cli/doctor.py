"""Reports the programs, the devices and what is missing, and trains a tiny model."""

from __future__ import annotations

import argparse
import ctypes
import functools
import importlib.metadata
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from .._compile.cache import cache_folder
from .._compile.compiler import run_compiler
from .._compile.planning import local_machine_file
from .._frontends.export import export
from .._frontends.trainer import Trainer
from .._support import install
from ..errors import Error

NAME = "doctor"


class _AbsentError(Exception):
    """Something is lacking that training can do without."""


def declare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example: fsdpc doctor. It exits with 1 if something that training needs is missing."
    parser.set_defaults(run=run)


def _start(path: Path) -> str:
    result = subprocess.run([path, "--version"], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise Error(result.stderr.strip() or f"{path} ended with status {result.returncode}")
    return str(path)


def _program(name: str) -> str:
    return _start(install.program(name))


def _module(name: str, consequence: str) -> str:
    path = install.LIBRARIES / f"libfsdpc_{name}.so"
    if not path.exists():
        raise _AbsentError(f"not built in, so {consequence}")
    ctypes.CDLL(str(install.runtime_library()))
    # As the runtime loads it: oneDNN apart from the copy inside LibTorch.
    ctypes.CDLL(str(path), os.RTLD_DEEPBIND if name == "onednn" else os.RTLD_LOCAL)
    return "built in"


def _cuda_back_end() -> str:
    if not torch.version.cuda:
        raise _AbsentError("this PyTorch has no CUDA, so only the CPU trains")
    return _module("cuda", "only the CPU trains")


def _processor() -> str:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return f"{len(os.sched_getaffinity(0))} cores, {torch.backends.cpu.get_cpu_capability()}, {memory >> 30} GiB"


def _gpus() -> str:
    if not torch.cuda.is_available():
        raise _AbsentError("PyTorch sees none" if torch.version.cuda else "this PyTorch has no CUDA")
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return ", ".join(f"{gpu.name} (sm_{gpu.major}{gpu.minor}, {gpu.total_memory >> 30} GiB)" for gpu in gpus)


def _packages() -> str:
    try:
        return ", ".join(
            f"{name} {importlib.metadata.version(name)}" for name in ("transformers", "datasets", "tensorboard")
        )
    except importlib.metadata.PackageNotFoundError as error:
        raise _AbsentError(f"fsdpc finetune needs it: pip install {error.name}") from error


def _cache() -> str:
    cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=cache_folder()).close()
    return f"{cache_folder()}, {shutil.disk_usage(cache_folder()).free >> 30} GiB free"


def _calibration() -> str:
    if not local_machine_file().exists():
        raise _AbsentError("plans use built-in figures until you run fsdpc calibrate")
    return str(local_machine_file())


def _step(device: str) -> str:
    model, batch = torch.nn.Linear(3, 2), {"x": torch.randn(4, 3)}
    expected = model(batch["x"]).square().mean().item()
    optimizer = torch.optim.AdamW(model.parameters())
    trainer = Trainer(model, optimizer, batch, lambda m, b: m(b["x"]).square().mean(), device=device)
    loss = trainer.step(batch).loss.item()
    if not abs(loss - expected) <= 1e-3 * expected:
        raise Error(f"its loss is {loss}, and PyTorch's is {expected}")
    return "compiles, and gives PyTorch's loss"


def _executable() -> str:
    model, batch = torch.nn.Linear(3, 2), {"x": torch.randn(4, 3)}
    with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
        optimizer = torch.optim.AdamW(model.parameters())
        export(model, optimizer, batch, folder, lambda m, b: m(b["x"]).square().mean(), precision="fp32")
        run_compiler([f"{folder}/model.mlir", "-o", f"{folder}/train"])
        _start(Path(folder, "train"))
    return "links, and finds its libraries"


def run(_: argparse.Namespace) -> int:
    checks: dict[str, Callable[[], str]] = {
        "fsdpc": lambda: f"{install.__version__}, Python {platform.python_version()}, torch {torch.__version__}",
        **{name: functools.partial(_program, name) for name in ("fsdp-compile", "fsdp-opt", "fsdp-ckpt")},
        "oneDNN": lambda: _module("onednn", 'gemm="onednn" is refused'),
        "CUDA and NCCL": _cuda_back_end,
        "processor": _processor,
        "GPUs": _gpus,
        "packages": _packages,
        "compile cache": _cache,
        "calibration": _calibration,
        "a step on the CPU": lambda: _step("cpu"),
        **({"a step on a GPU": lambda: _step("cuda")} if torch.cuda.is_available() else {}),
        "an executable": _executable,
    }
    status = 0
    for name, check in checks.items():
        try:
            verdict, detail = "ok", check()
        except _AbsentError as absence:
            verdict, detail = "absent", str(absence)
        except (Error, OSError, subprocess.SubprocessError) as error:
            verdict, detail, status = "FAILED", str(error), 1
        print(f"{verdict:7} {name:18} {detail}", flush=True)
    return status
