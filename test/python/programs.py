"""Runs the project's programs as a user would."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BIN = ROOT / "build" / "bin"
LIB = ROOT / "build" / "lib"
TIMEOUT_SECONDS = 240


def run(*command, **options):
    words = [str(word) for word in command]
    return subprocess.run(words, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, check=False, **options)


def succeed(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def fail(*command, **options):
    """Returns the message of a command that must stop with an error, and not with a crash."""
    result = run(*command, **options)
    assert result.returncode in (1, 2), f"status {result.returncode}\n{result.stdout}{result.stderr}"
    return result.stderr


def compile_executable(folder, world_size, *flags):
    output = folder / "_".join(["train", str(world_size), *flags]).replace("=", "-")
    if not output.exists():
        succeed(BIN / "fsdp-compile", folder / "model.mlir", "--world-size", world_size, "-o", output, *flags)
    return output


def require(path):
    """Skips the test if a part of the build, or a program on the PATH, is missing."""
    if not (path.exists() if isinstance(path, Path) else shutil.which(path)):
        pytest.skip(f"this machine has no {Path(path).name}")


def torchrun(ranks):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", *rendezvous, f"--nproc-per-node={ranks}"]


def read_metrics(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_curve(path):
    return [(record["loss"], record["grad_norm"]) for record in read_metrics(path)]
