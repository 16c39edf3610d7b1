"""Generated CUDA kernels assemble, and give PyTorch's numbers when their threads are emulated on the CPU."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import fsdpc
from models import BATCH, CASES, dealt, oracle_on_ranks
from programs import BIN, LIB, compile_executable, read_curve, succeed
from random_graphs import batch_for, graphs, total
from runs import assert_same_run

LLVM = Path("/usr/lib/llvm-22/bin")


def assemble(folder, *flags):
    ptxas = shutil.which("ptxas") or shutil.which("ptxas", path="/usr/local/cuda/bin")
    if ptxas is None:
        pytest.skip("this machine has no ptxas")
    ptx = compile_executable(folder, 2, "--target=cuda", "--emit=ptx", *flags)
    assert ptx.read_text().count(".entry fused_") >= 5
    assert ".extern" not in ptx.read_text()
    for arch in ("sm_80", "sm_90"):
        succeed(ptxas, f"--gpu-name={arch}", "-o", folder / "cubin", ptx)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.soak
def test_ptxas_assembles_a_models_kernels(name, tmp_path):
    case = CASES[name]
    fsdpc.export(*case.build(), case.data(BATCH), tmp_path)
    for precision in ("fp32", "bf16"):
        assemble(tmp_path, f"--precision={precision}")


def to_object(mlir, output):
    text = succeed(LLVM / "mlir-translate", "--mlir-to-llvmir", input=mlir).stdout
    text = re.sub(r"@llvm\.nvvm\.(?:read\.ptx\.sreg\.)?(\w+)[\w.]*", r"@emulated_\1", text)
    text = re.sub(
        r"ptx_kernel | addrspace\(3\)| #\d+$", "", text.replace("kernel void @", "kernel void @gpu_"), flags=re.M
    )
    succeed(LLVM / "llc", "-O0", "--relocation-model=pic", "--filetype=obj", "-o", output, input=text)
    return re.findall(r"define void @gpu_(\w+)\((.*)\)", text)


def link_emulated(folder):
    """A program for the CPU, whose kernels are those for CUDA."""
    scheduled = succeed(BIN / "fsdp-opt", folder / "model.mlir", "--fsdp-pipeline").stdout
    nested = re.compile(r"^  module attributes \{fsdp.kernels\} (\{.*?^  \})", re.M | re.S)
    to_object(
        nested.sub("", succeed(BIN / "fsdp-opt", "--fsdp-lower-to-llvm", input=scheduled).stdout), folder / "program.o"
    )
    lowered = succeed(
        BIN / "fsdp-opt", "--fsdp-lower-kernels", input=scheduled.replace('target = "cpu"', 'target = "cuda"')
    )
    lines = [Path(__file__).with_name("gpu_emulator.c").read_text()]
    for name, parameters in to_object("module " + nested.search(lowered.stdout)[1], folder / "kernels.o"):
        words = [f"n[{i}]" for i in range(parameters.count("i64"))] + [
            f"t[{i}]" for i in range(parameters.count("ptr"))
        ]
        lines += [
            f"void gpu_{name}({', '.join('int64_t' if word[0] == 'n' else 'void *' for word in words)});",
            f"static void call_{name}(void *const *t, const int64_t *n) {{ gpu_{name}({', '.join(words)}); }}",
            f"void {name}(void *const *t, const int64_t *n) {{ emulate(call_{name}, t, n); }}",
        ]
    (folder / "calls.c").write_text("\n".join(lines))
    parts = [folder / name for name in ("program.o", "kernels.o", "calls.c")]
    libraries = LIB / "libfsdpc_main.a", LIB / "libfsdpc_runtime.so", "-lm", f"-Wl,-rpath,{LIB},--allow-shlib-undefined"
    succeed("cc", "-o", folder / "train", *parts, *libraries)


def step_emulated(folder, data):
    link_emulated(folder)
    save_file(data, folder / "data")
    files = [word for name in ("data", "metrics") for word in (f"--{name}", folder / name)]
    weights = "--weights", folder / "weights.safetensors", "--save-weights", folder / "out"
    succeed(folder / "train", *files, *weights, "--steps", 1, "--threads", 1, "--no-shuffle")
    return read_curve(folder / "metrics"), load_file(folder / "out")


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.soak(but="llama")
def test_a_models_emulated_kernels_match_pytorch(name, exported, tmp_path):
    case = CASES[name]
    for file in ("model.mlir", "weights.safetensors"):
        shutil.copy(exported(name) / file, tmp_path)
    model, optimizer = case.build()
    curve = oracle_on_ranks(case, model, optimizer, dealt(case.data(BATCH), 1, 1))
    assert_same_run(step_emulated(tmp_path, case.data(BATCH)), curve, model)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.soak(but="0")
def test_random_graphs_assemble_and_agree_with_aten_when_emulated(seed, tmp_path):
    model = graphs(seed)
    batch, optimizer = batch_for(model), torch.optim.SGD(model.parameters(), lr=1)
    fsdpc.export(model, optimizer, batch, tmp_path, total, precision="fp32")
    total(model, batch).backward()
    optimizer.step()
    torch.testing.assert_close(step_emulated(tmp_path, batch)[1], dict(model.state_dict()), rtol=2e-5, atol=2e-5)
    assemble(tmp_path)
