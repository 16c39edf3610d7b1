"""Reads an export's micro-batch as it is after fuse-kernels for CUDA, with the PTX that fsdp-compile gives it."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fsdpc._support import install

DTYPES = {
    "f64": torch.float64,
    "f32": torch.float32,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "i64": torch.int64,
    "i32": torch.int32,
    "i8": torch.int8,
    "ui8": torch.uint8,
    "i1": torch.bool,
}


@dataclass(frozen=True)
class Op:
    name: str
    results: list[str]
    # What stands between the name and the types.
    operands: str
    input_types: str
    result_types: str

    @property
    def callee(self) -> str | None:
        return self.operands.split('"')[1] if self.name == "compute.call" else None

    @property
    def kernel(self) -> str | None:
        return self.operands.split('"')[3] if self.callee == "fsdpc.kernel" else None


def evaluate(text: str, dims: Sequence[int], values: Mapping[str, Any] | None = None) -> Any:
    """The value of sizes or of a call's arguments, whose syntax is nearly Python's."""
    text = re.sub(r"ceildiv (\d+)", r"// -\1 * -1", text).replace("floordiv", "//").replace(" mod ", " % ")
    text = re.sub(r"%\w+(#\d+)?", r"values['\g<0>']", text)
    words = {"none": None, "true": True, "false": False, "inf": torch.inf, "nan": torch.nan, "size": int, **DTYPES}
    return eval(text, {**words, **{f"s{number}": size for number, size in enumerate(dims)}, "values": values})


def tensors_of(types: str, dims: Sequence[int], device: str = "meta") -> list[torch.Tensor]:
    """An uninitialised tensor of each type in the text."""
    tensors = []
    for dtype, sizes, strides in re.findall(r"(\w+)(\[.*?\])(?: strides (\[.*?\]))?", types):
        shape = evaluate(sizes, dims)
        steps = evaluate(strides, dims) if strides else torch.empty(shape, device="meta").stride()
        tensors.append(torch.empty_strided(shape, steps, dtype=DTYPES[dtype], device=device))
    return tensors


def read_op(line: str) -> Op:
    found = re.fullmatch(r"\s*(?:(%\d+)(?::(\d+))? = )?(\S+) ?(.*?)(?: : (?:(.*) -> )?(.*))?", line)
    assert found, line
    result, count, name, operands, input_types, result_types = found.groups("")
    results = [f"{result}#{number}" for number in range(int(count))] if count else [result] if result else []
    return Op(name, results, operands, input_types, result_types)


class FusedStep:
    def __init__(self, folder: Path, precision: str, disabled: Sequence[str] = ()) -> None:
        options = ["target=cuda", f"precision={precision}", *[f"disable={','.join(disabled)}"] * bool(disabled)]
        model, ptx = folder / "model.mlir", folder / "kernels.ptx"
        flags = [f"--{option}" for option in options]
        subprocess.run([install.compiler(), model, *flags, "--emit=ptx", "-o", ptx], check=True)
        flags = [f"--fsdp-pipeline={' '.join(options)}", "--mlir-print-ir-after=fsdp-fuse-kernels"]
        printed = subprocess.run([install.program("fsdp-opt"), model, *flags], capture_output=True, check=True)
        self.ptx = ptx.read_text()
        # The pass runs again later, on the optimizer's functions.
        self.mlir = printed.stderr.decode().split("IR Dump After")[1]
        body = self.mlir.partition('fsdp.func "micro_batch"')[2].partition("\n  }")[0]
        self.ops = [read_op(line) for line in body.splitlines()[1:]]
        self.kernel_calls = [op for op in self.ops if op.kernel]

    def tiling_of(self, kernel: str) -> dict[str, int]:
        fields = re.findall(rf"@{kernel}\(.*fsdp\.tiling = \{{(.*?)\}}", self.mlir)[0]
        return {name: int(value) for name, value in re.findall(r"(\w+) = (\d+)", fields)}
