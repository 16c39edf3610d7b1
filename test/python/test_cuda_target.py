"""What can be shown of the CUDA target, and of the stress mode that stands in for it, without a GPU."""

import os
import re

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import fsdpc
from models import BATCH, CASES, assert_same_curve, numbers, oracle, squared_error
from programs import BIN, LIB, compile_executable, fail, read_curve, require, run, succeed
from ranks import run_ranks
from zoo import MAIN

NO_GPUS = {"CUDA_VISIBLE_DEVICES": ""}
MLP = CASES["mlp"]
OWN_KERNELS = r"fsdpc\.(cuda_attention(_backward)?|kernel|(add_)?product|add_rows|linear_cross_entropy)"


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_an_executable_links_and_says_that_it_has_no_device(name, arch, exported, tmp_path):
    require(LIB / "libfsdpc_cuda.so")
    program = compile_executable(exported(name), 2, "--target=cuda", f"--cuda-arch={arch}")
    libraries = succeed("ldd", program).stdout
    assert all(library in libraries for library in ("libtorch_cuda", "libnccl", "libcudart"))
    assert "not found" not in libraries
    assert f"-arch {arch}".encode() in (LIB / "libfsdpc_cuda.so").read_bytes()

    save_file(CASES[name].data(8), tmp_path / "data")
    inputs = "--weights", exported(name) / "weights.safetensors", "--data", tmp_path / "data"
    message = fail(program, *inputs, "--steps", 1, "--metrics", tmp_path / "metrics", env=os.environ | NO_GPUS)
    assert re.fullmatch(r"error: no CUDA device.*\n", message)
    assert not (tmp_path / "metrics").exists()


def runs_on_cuda(callee):
    _, name, *overload = callee.split(".")
    keys = "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional", "CompositeImplicitAutograd"
    qualified = ".".join([f"aten::{name}", *overload])
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(qualified, key) for key in keys)


@pytest.mark.parametrize("name", ["gpt2", "llama", "resnet"])
@pytest.mark.soak(but="gpt2")
def test_every_operator_has_a_cuda_or_composite_kernel(name, tmp_path):
    if not torch.backends.cuda.is_built():
        pytest.skip("this PyTorch has no CUDA kernels")
    assert not runs_on_cuda("aten._scaled_dot_product_flash_attention_for_cpu")
    case = MAIN[name]
    fsdpc.export(*case.build(), case.data(BATCH), tmp_path, case.loss_fn)
    for precision in ("fp32", "bf16"):
        pipeline = f"--fsdp-pipeline=world-size=2 target=cuda precision={precision}"
        program = succeed(BIN / "fsdp-opt", tmp_path / "model.mlir", pipeline).stdout
        callees = set(re.findall(r'compute\.call "([^"]+)"', program))
        own = {callee for callee in callees if not callee.startswith("aten.")}
        assert len(callees) > 8
        assert all(re.fullmatch(OWN_KERNELS, each) for each in own)
        assert [callee for callee in callees - own if not runs_on_cuda(callee)] == []


def test_a_llama_in_bf16_reaches_the_loss_kernel_and_attention_needs_no_copy(tmp_path):
    case = CASES["llama"]
    fsdpc.export(*case.build(), case.data(BATCH), tmp_path, case.loss_fn, precision="bf16")
    flags = "--fsdp-pipeline=world-size=2 target=cuda precision=bf16"
    program = succeed(BIN / "fsdp-opt", tmp_path / "model.mlir", flags).stdout
    assert re.search(r'"fsdpc.linear_cross_entropy".* -> f32\[\], bf16\[', program)
    assert "softmax" not in program
    calls = re.findall(r'"fsdpc.cuda_attention_backward".*', program)
    assert calls
    for call in calls:
        # The gradient, query, key, value and output, and the three results, have a token's heads side by side.
        layouts = re.findall(r"bf16\[[^]]*, (\d+)\] strides \[[^,]*, (\d+), \d+, 1\]", call)
        assert [width == head_stride for width, head_stride in layouts] == [True] * 8


def ask_for_a_gpu(_rank, _size):
    os.environ.update(NO_GPUS)
    model, optimizer = MLP.build()
    with pytest.raises(fsdpc.DeviceError, match=r"^(no CUDA device|this runtime was built without CUDA)[^\n]*$"):
        fsdpc.Trainer(model, optimizer, MLP.data(BATCH), MLP.loss_fn, device="cuda")
    return model[0].weight.isfinite().all().item()


def test_a_trainer_never_falls_back_to_the_cpu():
    assert run_ranks(2, ask_for_a_gpu) == [True, True]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"device": "tpu"}, ValueError, "device must be 'cpu', 'cuda' or 'cuda:N', not 'tpu'"),
        ({"device": "cuda", "stress": True}, fsdpc.DeviceError, "the stress mode is for the CPU"),
        ({"share_gpus": True}, fsdpc.DeviceError, "only ranks that train on GPUs can share them"),
    ],
)
def test_options_that_do_not_fit_the_device_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        fsdpc.Trainer(*MLP.build(), MLP.data(BATCH), MLP.loss_fn, **options)


def test_a_step_that_names_its_gpu_is_traced_without_one():
    def loss_fn(model, batch):
        return squared_error(
            model, {"x": batch["x"].cuda(), "y": batch["y"].to("cuda:0") + torch.zeros(1, device="cuda")}
        )

    data = MLP.data(BATCH)
    trainer = fsdpc.Trainer(*MLP.build(), data, loss_fn)
    assert_same_curve([numbers(trainer.step(data))], oracle(MLP, data, 1, BATCH)[0])


def test_the_default_device_makes_no_difference():
    def loss_fn(model, batch):
        return squared_error(model, batch) + torch.zeros(())

    (model, optimizer), data = MLP.build(), MLP.data(BATCH)
    with torch.device("meta"):
        trainer = fsdpc.Trainer(model, optimizer, data, loss_fn)
        curve = [numbers(trainer.step(data))]
        tensors = [*trainer.state_dict().values(), *trainer.optimizer_state_dict()["state"]["0.weight"].values()]
    assert_same_curve(curve, oracle(MLP, data, 1, BATCH)[0])
    assert all(tensor.is_cpu for tensor in tensors)


def test_a_plan_larger_than_the_device_is_refused_before_training(tmp_path):
    model, batch = nn.Linear(1, 1 << 20), {"x": torch.ones(2, 1)}
    optimizer = torch.optim.SGD(model.parameters())
    options = {"max_shapes": {"x": (1 << 24, 1)}, "precision": "fp32"}
    fsdpc.export(model, optimizer, batch, tmp_path, lambda model, batch: model(batch["x"]).square().mean(), **options)
    save_file(batch, tmp_path / "data")
    inputs = "--weights", tmp_path / "weights.safetensors", "--data", tmp_path / "data", "--steps", 1
    assert re.fullmatch(
        r"error: the plan needs \d+ MiB on each rank, .*\n", fail(compile_executable(tmp_path, 2), *inputs)
    )


# Linked in place of the runtime's wait, it leaves out one wait of the first micro-batch.
FORGETFUL_WAIT = """
#include <stdlib.h>
void __real_fsdpc_wait(void *context, long ticket);
void __wrap_fsdpc_wait(void *context, long ticket) {
  static long calls;
  if (calls++ != atol(getenv("LOST_WAIT")))
    __real_fsdpc_wait(context, ticket);
}
"""


def test_the_stress_mode_catches_a_removed_wait(exported, tmp_path):
    folder, data = exported("llama"), CASES["llama"].data(2 * BATCH)
    save_file(data, tmp_path / "data")
    (tmp_path / "wait.c").write_text(FORGETFUL_WAIT)
    parts = compile_executable(folder, 2, "--bucket-bytes=0", "--prefetch=0", "--emit=object"), tmp_path / "wait.c"
    libraries = LIB / "libfsdpc_main.a", LIB / "libfsdpc_runtime.so", f"-Wl,-rpath,{LIB},--allow-shlib-undefined"
    succeed("cc", "-o", tmp_path / "train", *parts, *libraries, "-lm", "-Wl,--wrap=fsdpc_wait")
    inputs = "--weights", folder / "weights.safetensors", "--data", tmp_path / "data", "--no-shuffle"

    def train_without(wait):
        (tmp_path / "m").unlink(missing_ok=True)
        command = tmp_path / "train", *inputs, "--steps", 1, "--stress", "--metrics", tmp_path / "m"
        return run(*command, env=os.environ | {"LOST_WAIT": str(wait)})

    assert train_without(-1).returncode == 0
    assert_same_curve(read_curve(tmp_path / "m"), oracle(CASES["llama"], data, 1, 2 * BATCH)[0])
    for wait in (0, 2, 4):
        assert "the gradient of step 1 is not finite" in train_without(wait).stderr
