"""Each loss gives one process's gradients on the global batch, however that is divided, or is refused."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F

import fsdpc
import losses
from losses import DERIVED, NOT_DERIVED, WITH_FIXED_SIZE, assert_step_is_global, ce, split, start, tagged
from models import rows
from programs import BIN, compile_executable, fail, read_metrics, succeed
from ranks import run_ranks

# The second micro-batch has neither a label nor an unmasked position.
UNEVEN = [3, 1, 4]


def check(loss_fn, sizes):
    data = tagged()
    trainer, reference = start(loss_fn, rows(data, 0, max(sizes)))
    return assert_step_is_global(trainer, reference, loss_fn, split(data, sizes), data)


@pytest.mark.parametrize("name", DERIVED)
def test_a_loss_has_its_global_meaning_on_uneven_micro_batches(name):
    check(DERIVED[name], UNEVEN)


@pytest.mark.filterwarnings("ignore:.*must always be")
@pytest.mark.parametrize("name", WITH_FIXED_SIZE)
def test_a_number_of_samples_is_told_from_a_constant(name):
    check(WITH_FIXED_SIZE[name], [2] * 4)


@pytest.mark.parametrize("name", [name for name in DERIVED | WITH_FIXED_SIZE if name != "clipped activation gradient"])
@pytest.mark.soak(but="then|over shape|over len")
def test_micro_batches_of_one_sample_have_no_symbol_to_follow(name):
    check({**DERIVED, **WITH_FIXED_SIZE}[name], [1] * 8)


def test_code_for_one_sample_weighs_its_tokens():
    def loss_fn(m, b):
        mask = b["mask"].view(-1)
        return (losses.errors(m, b).squeeze(0) * mask).sum() / mask.sum()

    data = tagged()
    trainer, reference = start(loss_fn, rows(data, 0, 1))
    one_row = {key: tensor.flatten(0, 1)[None] for key, tensor in data.items() if key != "w"}
    assert_step_is_global(trainer, reference, loss_fn, split(data, [1] * 8), one_row)


@pytest.mark.filterwarnings("ignore:.*must always be")
def test_a_key_without_samples_is_the_same_in_all_micro_batches():
    def loss_fn(m, b):
        return (m(b["x"]) * b["per_class"]).square().sum(0).mean() * b["scale"][0] + ce(m, b) / b["temperature"]

    settings = {"per_class": torch.linspace(1, 2, 5), "scale": torch.tensor([0.5]), "temperature": torch.tensor(2.0)}
    parts = [part | settings for part in split(tagged(), UNEVEN)]
    assert_step_is_global(*start(loss_fn, parts[2]), loss_fn, parts, tagged() | settings)


def test_a_sum_over_a_scalar_of_the_batch_is_refused_since_that_may_count_either_batch():
    parts = [part | {"labels": (part["y"] != -100).sum()} for part in split(tagged(), UNEVEN)]
    trainer, _ = start(lambda m, b: ce(m, b, reduction="sum") / b["labels"], parts[2])
    with pytest.raises(fsdpc.StepError, match=r"test_losses\.py:\d+.*aten\.div.*\(sum, count\)"):
        trainer.step(parts)


def test_a_mean_weighs_its_elements_where_lengths_differ():
    def loss_fn(m, b):
        return (m(b["x"]) - b["target"]).square().mean()

    data = {key: tagged()[key] for key in ("x", "target")}
    parts = [{key: t[:4] for key, t in data.items()}, {key: t[4:7, :2] for key, t in data.items()}]
    trainer, reference = start(loss_fn, parts[0], max_shapes={"x": (4, 6, 7)})
    whole = {key: torch.cat([part[key].flatten(0, 1) for part in parts]) for key in data}
    assert_step_is_global(trainer, reference, loss_fn, parts, whole)


def test_metrics_are_those_of_the_global_batch_linear_or_not():
    assert check(losses.with_metrics, UNEVEN).count == losses.SAMPLES


def test_one_mean_or_ratio_needs_no_counts_and_the_others_need_one_all_reduce():
    def all_reduces(loss_fn):
        trainer, _ = start(loss_fn, rows(tagged(), 0, 4))
        assert trainer.step(split(tagged(), UNEVEN)).count == (tagged()["y"] != -100).sum()
        return trainer.counters()["all_reduce"]

    plain = all_reduces(ce)
    assert [all_reduces(DERIVED[name]) - plain for name in ("ce by hand", "ce + l2")] == [0, 1]


def train_on_ranks(rank, size):
    data = tagged()
    for loss_fn, sizes, options in [
        (losses.with_metrics, [[3, 1], [4], []], {}),
        (DERIVED["two counts"], [[3], [5], []] if size == 2 else [[3], [1], [4]], {"stress": True}),
        (DERIVED["the same, clamped"], [[5], [3], []], {"strategy": "shard_optimizer"}),
        (DERIVED["ce sum"], [[2, 1], [5], []], {"memory_budget": "1GiB", "micro_batches": 2}),
    ]:
        trainer, reference = start(loss_fn, rows(data, 0, 5), **options)
        own = split(rows(data, sum(map(sum, sizes[:rank])), 8), sizes[rank])
        evaluated = trainer.evaluate(own).loss
        torch.testing.assert_close(assert_step_is_global(trainer, reference, loss_fn, own, data).loss, evaluated)
    with pytest.raises(fsdpc.CaptureError, match=r"losses\.py:\d+.*aten\.sqrt.*\(sum, count\)"):
        start(NOT_DERIVED["root"], data)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.soak(but="2")
def test_ranks_share_their_counts_also_with_one_that_has_no_batch(size):
    run_ranks(size, train_on_ranks)


def test_replayed_steps_follow_their_counts():
    loss_fn, data = DERIVED["two counts"], tagged()
    trainer, reference = start(loss_fn, rows(data, 0, 2), stress=True)
    for first in (0, 4, 2, 1, 3):
        reference.load_state_dict(trainer.state_dict())
        reference.zero_grad()
        assert_step_is_global(trainer, reference, loss_fn, split(rows(data, first, 4), [2, 2]), rows(data, first, 4))
    assert trainer.replayed_steps > 0


@pytest.mark.parametrize("name", NOT_DERIVED)
@pytest.mark.soak(but="product|maximum|dice|first|outputs|gradient|metric")
def test_what_cannot_be_derived_is_refused(name, tmp_path):
    model = losses.Tagger()
    fsdpc.export(model, torch.optim.SGD(model.parameters()), tagged(), tmp_path, NOT_DERIVED[name], precision="fp32")
    message = fail(BIN / "fsdp-compile", tmp_path / "model.mlir", "--world-size", 2, "-o", tmp_path / "train")
    assert "cannot be divided among 2 ranks" in message
    assert "losses.py:" in message
    assert ("max_grad_norm" if "gradient" in name else "(sum, count)") in message


def test_any_loss_trains_on_an_undivided_batch():
    loss_fn, data = NOT_DERIVED["root"], tagged()
    trainer, reference = start(loss_fn, data)
    for call in (trainer.step, trainer.evaluate):
        with pytest.raises(fsdpc.StepError, match=r"into 3 micro-batches.*aten\.sqrt"):
            call(split(data, UNEVEN))
    assert_step_is_global(trainer, reference, loss_fn, [data], data)


def test_a_hook_on_a_parameter_must_be_linear():
    def trainer_with(hook):
        torch.manual_seed(0)
        model = losses.Tagger()
        reference = copy.deepcopy(model).double()
        for each in (model, reference):
            each.head.weight.register_hook(hook)
        return fsdpc.Trainer(model, torch.optim.SGD(model.parameters(), lr=1), tagged(), ce), reference

    keep = torch.arange(9) % 2
    assert_step_is_global(*trainer_with(lambda g: 3 * g * keep), ce, split(tagged(), UNEVEN), tagged())
    only_looks = trainer_with(lambda g: [g.norm(), g][1])
    assert_step_is_global(*only_looks, ce, split(tagged(), UNEVEN), tagged())
    with pytest.raises(fsdpc.StepError, match=r"test_losses\.py:\d+.*aten\.clamp"):
        trainer_with(lambda g: g.clamp(-0.01, 0.01))[0].step(split(tagged(), UNEVEN))


def test_samples_interact_within_their_micro_batch():
    def balance(m, b):
        probabilities = m(b["x"]).softmax(-1).flatten(0, 1)
        return (F.one_hot(probabilities.argmax(-1), losses.CLASSES).float().mean(0) * probabilities.mean(0)).sum()

    data = tagged()
    parts, labels = split(data, UNEVEN), (data["y"] != -100).sum()

    def by_micro_batch(m, b):
        return ce(m, b) + sum(balance(m, each) * (each["y"] != -100).sum() / labels for each in split(b, UNEVEN))

    trainer, reference = start(lambda m, b: ce(m, b) + balance(m, b), parts[2])
    assert_step_is_global(trainer, reference, by_micro_batch, parts, data)


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(12, 400))])
def test_a_random_loss_matches_pytorch_or_is_refused(seed):
    source = losses.random_loss(seed)
    print(source)
    try:
        check(eval(source, vars(losses)), UNEVEN if seed % 4 else [1] * 8)
    except fsdpc.StepError as error:
        refusal = str(error)
    else:
        return
    assert "(sum, count)" in refusal
    # All else that is drawn is linear in its sums, with counts that the batch gives.
    assert any(part in source for part in ("confident", ".abs()", "maximum", "square()", "torch.mul"))


@pytest.mark.parametrize("cast_inside", [False, True])
def test_float16_overflows_no_sooner_than_in_pytorch(cast_inside):
    """The sum of the losses, and that of the bias's gradients, are both above float16's largest number."""

    def loss_fn(m, b):
        weight, bias = m.weight.half(), m.bias.half()
        return F.cross_entropy(F.linear(b["x"], weight, bias) * 16, b["y"])

    torch.manual_seed(0)
    model = nn.Linear(2, 3).to(torch.float32 if cast_inside else torch.float16)
    model.bias.data.copy_(torch.tensor([-1, 1, 0]))
    data = {"x": torch.randn(12000, 2).half(), "y": torch.zeros(12000, dtype=torch.long)}
    reference = copy.deepcopy(model).double()
    expected = F.cross_entropy(reference(data["x"].double()) * 16, data["y"])
    expected.backward()
    trainer = fsdpc.Trainer(model, torch.optim.SGD(model.parameters(), lr=1), data, loss_fn)
    result = trainer.step(split(data, [11000, 1000]))
    assert result.loss.item() == pytest.approx(expected.item(), rel=2e-3)
    step = reference.bias - trainer.state_dict()["bias"]
    torch.testing.assert_close(step, reference.bias.grad, rtol=0, atol=2e-3 * reference.bias.grad.abs().max().item())


def test_an_executable_sums_its_counts_over_ranks_and_micro_batches(tmp_path):
    torch.manual_seed(0)
    model, data, loss_fn = losses.Tagger(), tagged(), DERIVED["stacked"]
    fsdpc.export(
        model, torch.optim.SGD(model.parameters(), lr=1), rows(data, 0, 2), tmp_path, loss_fn, precision="fp32"
    )
    save_file({key: tensor.contiguous().clone() for key, tensor in data.items()}, tmp_path / "data")
    succeed(
        *(compile_executable(tmp_path, 3), "--weights", tmp_path / "weights.safetensors", "--data", tmp_path / "data"),
        *("--steps", 1, "--global-batch", 7, "--no-shuffle", "--validation-data", tmp_path / "data"),
        *("--metrics", tmp_path / "metrics", "--save-weights", tmp_path / "out"),
    )
    loss = loss_fn(model, rows(data, 0, 7))
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    torch.testing.assert_close(load_file(tmp_path / "out"), model.state_dict())
    (record,) = read_metrics(tmp_path / "metrics")
    assert [record["loss"], record["validation_loss"]] == pytest.approx(
        [loss.item(), loss_fn(model, data).item()], rel=1e-5
    )
