"""precision="bf16-params" has the meaning of FSDP2's MixedPrecisionPolicy(param_dtype=bfloat16)."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fsdpc
from bounds import ROUNDING, bound_for_bf16, pytorchs_run, with_bf16_params
from models import BATCH, CASES, VOCABULARY, Case, dealt, global_batch_of, llama, points, rows, tokens
from programs import BIN, fail
from ranks import join_process_group, run_ranks
from runs import distance, run_executable, train
from zoo import ZOO

PRECISION = "bf16-params"
STEPS = 4
# Eager attention rounds where PyTorch's does. The other models go through our attention kernel.
TIED = Case(lambda: llama(layers=2, tie_word_embeddings=True, attn_implementation="eager"), tokens)
MODELS = {**CASES, **ZOO, "tied": TIED}


def steps_of(case, size, micro_batches=1):
    steps = dealt(case.data(STEPS * size * micro_batches * BATCH), STEPS, size * micro_batches)
    return [[[batch for (batch,) in step[rank::size]] for rank in range(size)] for step in steps]


def train_and_evaluate(rank, size, name, micro_batches, options):
    steps = steps_of(MODELS[name], size, micro_batches)
    trainer, curve = train(rank, MODELS[name], steps, precision=PRECISION, **options)
    states = trainer.optimizer_state_dict()["state"].values()
    stored = [*trainer.state_dict().values(), *(tensor for state in states for tensor in state.values())]
    assert {tensor.dtype for tensor in stored if tensor.is_floating_point()} == {torch.float32}
    return curve, trainer.state_dict(), trainer.evaluate(steps[0][rank]).loss.item()


@pytest.mark.parametrize(
    ("name", "size", "micro_batches", "options"),
    [
        ("tied", 3, 2, {"strategy": "shard_optimizer", "layout": "per_param", "max_grad_norm": 0.5}),
        ("tied", 1, 1, {}),
        ("tied", 2, 1, {"stress": True}),
        ("gpt2", 3, 1, {"strategy": "shard_grad_op", "layout": "per_param"}),
        ("gpt2", 2, 2, {"strategy": "no_shard", "memory_budget": "2GiB", "micro_batches": 2}),
        ("llama", 4, 2, {"strategy": "hybrid_shard", "shard_size": 2, "stress": True}),
        ("llama", 1, 1, {"pins": {"model.layers.*": {"recompute": "all"}}, "stress": True}),
        ("llama", 2, 1, {"memory_budget": "2GiB"}),
        ("bert", 2, 1, {}),
        ("vit", 2, 1, {}),
    ],
)
@pytest.mark.soak
def test_a_trainer_is_as_close_to_fp32_as_pytorch_with_bf16_copies(name, size, micro_batches, options):
    case, steps = MODELS[name], steps_of(MODELS[name], size, micro_batches)
    curve, weights, evaluated = run_ranks(size, train_and_evaluate, name, micro_batches, options)[0]
    bound_for_bf16(case, steps, options.get("max_grad_norm"), PRECISION).check(curve, weights)
    model = case.build()[0].eval()
    model.load_state_dict(weights)
    expected = with_bf16_params(case).loss(model, global_batch_of(steps[0]))
    # A loss that is itself bf16 may be the neighbouring number.
    assert evaluated == pytest.approx(expected.item(), rel=max(ROUNDING, torch.finfo(expected.dtype).eps))


def distinct_tokens(samples):
    """We add the rows of a repeated token in float32, where PyTorch's CPU kernel rounds after each."""
    ids = torch.stack([torch.randperm(VOCABULARY)[: BATCH * 9] for _ in range(samples // BATCH)]).view(samples, 9)
    return {"input_ids": ids, "labels": ids.clone()}


# The count of labels and the learning rate are powers of two, so it changes no rounding where they are applied.
EXACT = Case(TIED.make_model, distinct_tokens, None, lambda model: torch.optim.SGD(model.parameters(), 0.25))
# These keep more bits than PyTorch does, or sum in another order.
REORDERING = "--disable=fuse-loss,fold-products,widen-gradients,fuse-kernels"


def train_beside_fsdp2(rank, size, store):
    steps = steps_of(EXACT, size)
    ours = train(rank, EXACT, steps, precision=PRECISION, compiler_flags=[REORDERING])[0].state_dict()
    join_process_group(rank, size, store)
    model, mesh = EXACT.build()[0], init_device_mesh("cpu", (size,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    optimizer = EXACT.make_optimizer(model)
    for step in steps:
        model(**step[rank][0]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    theirs = {key: tensor.full_tensor() for key, tensor in model.state_dict().items()}
    torch.distributed.destroy_process_group()
    return ours, theirs


def test_without_reordering_a_run_rounds_where_fsdp2_does(tmp_path):
    """Only a matmul's order of summation is left to differ. Any other placing of the casts is as far off as float32."""
    ours, theirs = run_ranks(2, train_beside_fsdp2, tmp_path / "store")[0]
    exact, autocast = (pytorchs_run(EXACT, steps_of(EXACT, 2), autocast=each)[1] for each in (False, True))
    distances = [distance(weights, theirs) for weights in (ours, exact, autocast)]
    print("from FSDP2's weights: ours, float32's and autocast's lie", distances)
    assert distances[0] < 0.25 * min(distances[1:])


@dataclass
class Extras:
    shift: torch.Tensor


class Witness(nn.Module):
    """Each assertion is checked while the step is traced."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(7, 7), nn.LayerNorm(7)

    def forward(self, x, extras, notes):
        assert {x.dtype, extras[0].shift.dtype, self.norm.weight.dtype} == {torch.bfloat16}
        assert not torch.is_autocast_enabled("cpu")
        notes["was here"] = True
        return self.norm(self.linear(x + extras[0].shift))


class Witnesses(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Witness(), Witness()])
        self.head = nn.Linear(7, 1)
        self.register_buffer("shift", torch.linspace(0, 1, 7))

    def forward(self, x):
        assert (x.dtype, self.shift.dtype) == (torch.bfloat16, torch.float32)
        notes = {}
        for block in self.blocks:
            x = checkpoint(block, x + self.shift, [Extras(self.shift)], notes, use_reentrant=False)
        assert notes
        return x


def loss_with_own_head(model, batch):
    assert batch["y"].dtype == torch.float32
    return F.mse_loss(model.head(model(batch["x"]).float()).float(), batch["y"])


def test_parameters_and_arguments_of_modules_are_cast_but_not_buffers_or_targets():
    torch.manual_seed(0)
    model, batch = Witnesses(), points(5)
    x, shift = batch["x"].bfloat16(), model.shift
    weights = {name: p.detach().bfloat16() for name, p in model.named_parameters()}
    for block in ("blocks.0", "blocks.1"):
        x = (x + shift).bfloat16() + shift.bfloat16()
        x = F.linear(x, weights[f"{block}.linear.weight"], weights[f"{block}.linear.bias"])
        x = F.layer_norm(x, (7,), weights[f"{block}.norm.weight"], weights[f"{block}.norm.bias"])
    expected = F.mse_loss(F.linear(x, weights["head.weight"], weights["head.bias"]).float(), batch["y"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    trainer = fsdpc.Trainer(model, optimizer, batch, loss_with_own_head, precision=PRECISION)
    losses = [trainer.step(batch).loss.item() for _ in range(3)]
    assert losses[0] == pytest.approx(expected.item(), rel=ROUNDING)
    assert losses[2] < losses[0]


def squared_error_in_fp32(model, batch):
    return F.mse_loss(model(batch["x"]).float(), batch["y"])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.soak(but="float64")
def test_parameters_of_other_dtypes_are_cast_too_and_keep_their_own(dtype):
    case = Case(lambda: CASES["mlp"].make_model().to(dtype), points, squared_error_in_fp32)
    batch = case.data(BATCH)
    trainer, curve = train(0, case, [[[batch]]], precision=PRECISION)
    expected = pytorchs_run(with_bf16_params(case), [[[batch]]])[0]
    torch.testing.assert_close(torch.tensor(curve), torch.tensor(expected), rtol=4 * ROUNDING, atol=0)
    assert {tensor.dtype for tensor in trainer.state_dict().values()} == {dtype}


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(7, 1)
        self.register_buffer("shift", torch.ones(7))

    def forward(self, x):
        return self.linear(x + self.shift)


@pytest.mark.parametrize("make_model", [Shifted, lambda: nn.Sequential(nn.BatchNorm1d(7), nn.Linear(7, 1))])
def test_a_step_that_pytorch_could_not_run_on_mixed_dtypes_is_refused(make_model):
    case = Case(make_model, points, squared_error_in_fp32)
    with pytest.raises(RuntimeError, match=r"dtype|type"):
        with_bf16_params(case).loss(case.build()[0], case.data(BATCH))
    with pytest.raises(fsdpc.CaptureError, match=r"test_bf16_params.py:\d+.*float32.*precision='bf16'"):
        train(0, case, [], precision=PRECISION)


def test_an_executable_follows_a_freeze_schedule_and_other_exports_name_the_remedy(tmp_path):
    case = Case(CASES["mlp"].make_model, points, squared_error_in_fp32)
    data, first = case.data(STEPS * 2 * BATCH), case.build()[0].state_dict()
    fsdpc.export(*case.build(), rows(data, 0, BATCH), tmp_path, case.loss_fn, precision=PRECISION)
    curve, weights = run_executable(tmp_path, data, 2, STEPS, compiler_flags=["--freeze=0.*@1", "--unfreeze=0.*@3"])

    model, optimizer = case.build()
    for step, (loss, _) in enumerate(curve):
        model[0].requires_grad_(step >= 2)
        optimizer.zero_grad()
        expected = with_bf16_params(case).loss(model, rows(data, step * 2 * BATCH, 2 * BATCH))
        expected.backward()
        optimizer.step()
        assert loss == pytest.approx(expected.item(), rel=2 * ROUNDING)
    assert distance(weights, model.state_dict()) < 0.05 * distance(first, model.state_dict())

    message = fail(BIN / "fsdp-compile", tmp_path / "model.mlir", "--precision=bf16", "-o", tmp_path / "other")
    assert 'export it with precision="bf16"' in message


def test_pytorchs_own_rms_norm_is_one_kernel():
    """It adds its epsilon in place."""
    model, batch = nn.RMSNorm(7), points(BATCH)
    trainer = fsdpc.Trainer(
        model,
        torch.optim.SGD(model.parameters()),
        batch,
        lambda m, b: m(b["x"]).float().square().mean(),
        precision=PRECISION,
    )
    with trainer.profile() as profile:
        trainer.step(batch)
    assert "pow_mean_add_rsqrt" in str(profile)
