"""The PTX of generated kernels gives ATen's numbers in the interpreter, and assembles to the code that we expect."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama

import fsdpc
import sass
from emulated import EmulatedStep
from formulas import FORMULAS, whole_range
from fused_step import FusedStep, tensors_of
from llama_step import launch_of, llama_step
from models import BATCH, CASES
from random_graphs import SAMPLES, VIEWS, batch_for, graphs, total

needs_ptxas = pytest.mark.skipif(
    not (sass.find_tool("ptxas") and sass.find_tool("nvdisasm")), reason="this machine has no ptxas or no nvdisasm"
)


@pytest.fixture(autouse=True)
def _atens_own_kernels(monkeypatch):
    """Through oneDNN, the GELU of infinity is NaN."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    torch.manual_seed(0)


def in_pytorch(model, batch, loss_fn):
    """The gradients and buffers, as `EmulatedStep.run` returns them."""
    model = copy.deepcopy(model)
    loss_fn(model, batch).backward()
    gradients = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return gradients | {name: each for name, each in model.named_buffers() if name in model.state_dict()}


def emulate_formulas(formulas, inputs, folder):
    """Returns the step, and each formula's result for the input of its name."""
    model = nn.Linear(1, 1)
    for name, formula in formulas.items():
        model.register_buffer(name, torch.empty_like(formula(inputs[name])))

    def loss_fn(model, batch):
        for name, formula in formulas.items():
            model.get_buffer(name).copy_(formula(batch[name]))
        return model.weight.sum()

    step = EmulatedStep(model, inputs, loss_fn, folder)
    results = step.run(inputs)
    return step, {name: results[name] for name in formulas}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_formula_holds_over_the_whole_range(dtype, tmp_path):
    x = whole_range(dtype)
    formulas = {name: lambda x, formula=formula: -formula(x) for name, formula in FORMULAS.items()}
    step, actual = emulate_formulas(formulas, dict.fromkeys(formulas, x), tmp_path)
    assert not {"aten.exp", "aten.tanh", "aten.silu", "aten.neg"} & step.callees()
    expected = {name: formula(x) for name, formula in formulas.items()}
    rtol = 8 * 2**-23 if dtype == torch.float32 else 2**-7
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=1e-6, equal_nan=True)
    # An absolute tolerance would hide an error of these where they are small.
    for name in ("tanh", "exp", "rsqrt"):
        torch.testing.assert_close(actual[name], expected[name], rtol=rtol, atol=1e-44, equal_nan=True)


def test_arithmetic_on_pairs_of_bf16_and_in_float64_gives_atens_bits(tmp_path):
    every_bf16 = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    x = torch.stack([every_bf16, every_bf16[torch.randperm(2**16)], (every_bf16 * torch.randn(2**16)).bfloat16()])[None]
    formulas = {
        "pairs": lambda x: -(x[:, 0] * x[:, 1]) + (x[:, 0] - x[:, 2]) * 0.5,
        "inexact_constant": lambda x: x[:, 0] * 0.3 + x[:, 2],
        "wide": lambda x: x[:, 0].double().rsqrt() / x[:, 1].double(),
    }
    step, actual = emulate_formulas(formulas, dict.fromkeys(formulas, x), tmp_path)
    assert len(step.kernel_calls) == len(formulas)
    assert "bf16x2" in step.ptx
    assert "approx" not in step.ptx
    expected = {name: formula(x) for name, formula in formulas.items()}
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


LAYOUTS = {
    "remainder": (lambda x: x * x + 1, (5, 211)),
    "shorter_than_a_vector": (lambda x: x * x + 1, (1, 3)),
    "unaligned": (lambda x: x[..., 1:65] * x[..., 6:70] + x[..., 8:72], (5, 72)),
    "unaligned_rows": (lambda x: x[..., :64] * 2 + 1, (5, 66)),
    "strided": (lambda x: x[..., ::2] * x[..., 1::2] + 1, (3, 80)),
    "transposed": (lambda x: x * x.transpose(1, 2) + 1, (24, 24)),
    "broadcast": (lambda x: x * x[:, :1] + x[..., :1], (12, 40)),
    "masked": (lambda x: torch.where(x > 0, x, x.roll(1, 2) > 0), (3, 48)),
    "rotated": (VIEWS["rotated"], (6, 32)),
    "uneven_pieces": (lambda x: torch.cat([x[..., :8] * 2, -x, x[..., 4:20] + 1], -1), (3, 40)),
    "with_row_statistic": (lambda x: x * x[..., :1].exp() + x[..., :1].exp().cumsum(1), (3, 40)),
    **{
        f"rows_of_{length}": (lambda x: x.softmax(-1), (5 if length < 1000 else 2, length))
        for length in (2, 16, 37, 128, 768, 896, 2051, 16384, 20000, 20001)
    },
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_vectors_and_teams_suit_each_layout(dtype, tmp_path):
    formulas = {name: formula for name, (formula, _) in LAYOUTS.items()}
    inputs = {name: torch.randn(1, *shape).to(dtype) for name, (_, shape) in LAYOUTS.items()}
    step, actual = emulate_formulas(formulas, inputs, tmp_path)
    assert len(step.kernel_calls) >= len(LAYOUTS)
    # Some rows are held by part of a warp, some by a block, and some are too long to hold.
    kinds = {
        (tiling["team_threads"] > 32, tiling["vectors"] > 0) for tiling in step.tilings() if tiling["team_threads"]
    }
    assert kinds == {(False, True), (True, True), (True, False)}
    torch.testing.assert_close(actual, {name: formula(inputs[name]) for name, formula in formulas.items()})


class Sums(nn.Module):
    """The gradient of each parameter is a sum of columns."""

    def __init__(self, width):
        super().__init__()
        self.norm, self.bias = nn.LayerNorm(width), nn.Parameter(torch.randn(width))
        self.gain, self.shift = nn.Parameter(torch.randn(width)), nn.Parameter(torch.randn(width))

    def forward(self, x):
        y = self.norm(x + self.bias).cumsum(1)
        y = F.gelu(y * self.gain).flip(1)
        y = y + self.shift
        return (y[..., : y.shape[2] // 3].flip(1).tanh().sum() + y[..., y.shape[2] // 3 :].flip(1).sigmoid().sum()) / 8


@pytest.mark.parametrize("width", [24, 37, 600, 8200])
@pytest.mark.soak(but="^(24|600)$")
def test_columns_are_summed_in_the_kernel_that_computes_them(width, tmp_path):
    def loss_fn(model, batch):
        return model(batch["x"])

    model = Sums(width)
    step = EmulatedStep(model, {"x": torch.randn(3, 7, width)}, loss_fn, tmp_path)
    # ATen only adds the partial sums, of which there are fewer than rows.
    sums = [op.input_types for op in step.ops if op.callee == "aten.sum.dim_IntList"]
    assert sums == [f"(f32[5, {width}])"] * 5
    for samples in (3, 1):
        batch = {"x": torch.randn(samples, 7, width)}
        torch.testing.assert_close(step.run(batch), in_pytorch(model, batch, loss_fn), rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("longest", [40, 2**15])
def test_sizes_may_vary_and_need_64_bits(longest, tmp_path):
    def loss_fn(model, batch):
        x = batch["x"] * model.weight
        return ((x @ x.transpose(1, 2)).softmax(-1) @ x + x.transpose(0, 1).flip(0).transpose(0, 1)).tanh().sum()

    model = nn.LayerNorm(8, bias=False)
    step = EmulatedStep(model, {"x": torch.randn(3, 9, 8)}, loss_fn, tmp_path, max_shapes={"x": (3, longest, 8)})
    assert any(tiling["index_bits"] == 64 for tiling in step.tilings()) == (longest > 40)
    for shape in ((3, 40), (2, 33), (1, 2)):
        batch = {"x": torch.randn(*shape, 8)}
        torch.testing.assert_close(step.run(batch), in_pytorch(model, batch, loss_fn), rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.soak(but="^0$")
def test_random_graphs_agree_with_aten(seed, tmp_path):
    model = graphs(seed)
    step = EmulatedStep(model, batch_for(model), total, tmp_path)
    for samples, is_special in ((SAMPLES, False), (2, True), (1, False)):
        batch = batch_for(model, samples, is_special)
        expected = in_pytorch(model, batch, total)
        torch.testing.assert_close(step.run(batch), expected, rtol=2e-5, atol=2e-5, equal_nan=True)


class LlamaLayers(nn.Module):
    """Each input is a parameter, so that its gradient is seen, and the batch holds the results' gradients."""

    SHAPE, HEADS = (1, 24, 2048), (1, 24, 16, 128)

    def __init__(self):
        super().__init__()
        config = LlamaConfig(hidden_size=2048, num_attention_heads=16, intermediate_size=8)
        self.norm, self.activation = modeling_llama.LlamaRMSNorm(2048), modeling_llama.LlamaMLP(config).act_fn
        nn.init.normal_(self.norm.weight)
        self.inputs = nn.ParameterDict({name: torch.randn(self.SHAPE) * 2 for name in ("gate", "up", "x", "q")})
        tables = modeling_llama.LlamaRotaryEmbedding(config)(torch.zeros(1), torch.arange(24)[None])
        for name, table in zip(("cos", "sin"), tables, strict=True):
            self.register_buffer(name, table, persistent=False)
        for name in ("swiglu", "normed", "rotated"):
            self.register_buffer(name, torch.empty(self.SHAPE))

    def forward(self, batch):
        q = self.inputs["q"].view(self.HEADS).transpose(1, 2)
        results = {
            "swiglu": self.activation(self.inputs["gate"]) * self.inputs["up"],
            "normed": self.norm(self.inputs["x"]),
            "rotated": modeling_llama.apply_rotary_pos_emb(q, q, self.cos, self.sin)[0].transpose(1, 2).flatten(2),
        }
        for name, result in results.items():
            self.get_buffer(name).copy_(result.detach())
        return sum((result * batch[name]).sum() for name, result in results.items())


def test_llamas_layers_give_atens_numbers_in_bf16(tmp_path):
    model = LlamaLayers().bfloat16()
    batch = {name: torch.randn(model.SHAPE).bfloat16() for name in ("swiglu", "normed", "rotated")}
    step = EmulatedStep(model, batch, LlamaLayers.forward, tmp_path)
    assert not {"aten.silu", "aten.silu_backward", "aten.mean.dim", "aten.cat", "aten.slice_backward"} & step.callees()
    actual, expected = step.run(batch), in_pytorch(model, batch, LlamaLayers.forward)
    assert actual.keys() == expected.keys()
    # A parameter's gradient that is computed in float32 keeps the bits that ATen's last cast drops.
    actual |= {name: actual[name].bfloat16() for name in ("norm.weight", "inputs.x")}
    for name, value in expected.items():
        # Both round in the same places, so they differ only where an f32 lies next to a tie.
        differing = (actual[name] != value).float().mean()
        assert differing <= (0 if name in ("rotated", "inputs.q") else 1e-3), name
        torch.testing.assert_close(actual[name].to(value.dtype), value)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.soak(but="llama")
def test_a_models_gradients_are_pytorchs(name, tmp_path):
    def loss_fn(model, batch):
        return model(batch["input_ids"]).logits.log_softmax(-1)[..., 0].sum() / 64

    model, batch = CASES[name].build()[0], {"input_ids": CASES[name].data(BATCH)["input_ids"]}
    model.set_attn_implementation("eager")
    step = EmulatedStep(model, batch, loss_fn, tmp_path)
    assert len({op.kernel for op in step.kernel_calls}) >= 5
    torch.testing.assert_close(step.run(batch), in_pytorch(model, batch, loss_fn))
    if sass.find_tool("ptxas"):
        sass.run_tool("ptxas", "--gpu-name=sm_80", "-o", tmp_path / "cubin", tmp_path / "kernels.ptx")


def test_gpt2s_biases_and_norms_have_their_gradients_summed_by_kernels(tmp_path):
    case = CASES["gpt2"]
    fsdpc.export(*case.build(), case.data(BATCH), tmp_path, precision="bf16-params")
    ops = FusedStep(tmp_path, "bf16-params").ops
    partials = {result for op in ops if op.kernel for result in op.results}
    sums = [
        op for op in ops if op.callee == "aten.sum.dim_IntList" and len(tensors_of(op.input_types, [1])[0].shape) == 2
    ]
    assert len(sums) >= sum(parameter.dim() == 1 for parameter in case.build()[0].parameters())
    assert all(re.search(r"%[\d#]+", op.operands)[0] in partials and "f32" in op.input_types for op in sums)


@needs_ptxas
@pytest.mark.parametrize("precision", ["bf16-params", "bf16", "fp32"])
@pytest.mark.soak(but="params")
def test_llamas_kernels_move_16_bytes_at_a_time_and_do_not_spill(precision, tmp_path):
    step = llama_step("8B", tmp_path, precision)
    calls = {op.kernel: op for op in step.kernel_calls}
    assert all(
        any(part in name for name in calls) for part in ("silu_backward", "mean", "sum", "cat", "slice_backward")
    )
    for name, call in calls.items():
        counts = sass.count([launch_of(step, call)])
        assert counts.stack_bytes == 0, name
        if "i64" in call.input_types:
            # The rotary angles are made from one position for each row.
            assert (set(counts.loaded), set(counts.stored)) == ({8, 16}, {16}), name
            continue
        # Besides its vectors, a thread may load or store one number of its row.
        assert set(counts.loaded + counts.stored) <= {4, 16}, name
        assert counts.share_in_16_bytes() >= 0.9, name
