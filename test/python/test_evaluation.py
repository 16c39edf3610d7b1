"""Evaluation, metrics, and second models in a loss."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F

import fsdpc
import zoo
from models import BATCH, Case, adamw, assert_identical, dealt, gpt2, llama, oracle_on_ranks, points, rows, tokens
from programs import BIN, fail, read_metrics, succeed
from ranks import run_ranks
from runs import assert_same_run, command_for, run_executable, train

STEPS = 4


def scored(model, batch):
    errors = model(batch["x"]) - batch["y"]
    high = batch["y"] > 0
    scores = {"loss": errors.square().mean(), "high": ((errors.abs() * high).sum(), high.sum())}
    return scores if model.training else {**scores, "bias": errors.mean()}


def normed():
    return nn.Sequential(nn.Linear(7, 5, bias=False), nn.BatchNorm1d(5), nn.Dropout(0.5), nn.Linear(5, 1))


SCORED = Case(normed, points, scored)


def scores_in_eval_mode(weights, data):
    model = normed().eval()
    model.load_state_dict(weights)
    scores = scored(model, data)
    return {"loss": scores["loss"], "high": scores["high"][0] / scores["high"][1], "bias": scores["bias"]}


def evaluate_unevenly(rank, size):
    model, optimizer = SCORED.build()
    trainer, _ = train(rank, SCORED, dealt(SCORED.data(2 * size * BATCH), 2, size), lambda: (model, optimizer))
    trainer.load_state_dict(trainer.state_dict())
    before, counters, data = trainer.state_dict(), trainer.counters(), SCORED.data(6)
    result = trainer.evaluate([[rows(data, 0, 2), rows(data, 2, 1), rows(data, 3, 2)], [rows(data, 5, 1)], []][rank])
    assert_identical(trainer.state_dict(), before)
    assert all(module.training for module in model.modules())
    assert (trainer.completed_steps, trainer.counters()["reduce_scatter"]) == (2, counters["reduce_scatter"])
    assert (result.count, result.skipped) == (6, False)
    torch.testing.assert_close({"loss": result.loss, **result.metrics}, scores_in_eval_mode(before, data))
    assert list(trainer.step(rows(data, 0, 2)).metrics) == ["high"]


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.soak(but="3")
def test_evaluate_gives_the_global_means_in_eval_mode_and_changes_nothing(size):
    run_ranks(size, evaluate_unevenly)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.soak(but="3")
def test_an_executable_validates_on_each_sample_once(size, tmp_path):
    # Without BatchNorm's statistics, which are each rank's own.
    model, optimizer = SCORED.build()
    model[1].eval()
    fsdpc.export(model, optimizer, SCORED.data(3), tmp_path, scored)
    held_out = points(11)
    save_file(held_out, tmp_path / "held_out")
    data, validation = SCORED.data(30), ("--validation-data", tmp_path / "held_out")
    curve, weights = run_executable(tmp_path, data, size, 5, *validation, "--validate-every", 2)
    records = read_metrics(tmp_path / "metrics")
    assert [record["step"] for record in records if "validation_loss" in record] == [2, 4, 5]
    assert all(list(record["metrics"]) == ["high"] for record in records)
    expected = {name: value.item() for name, value in scores_in_eval_mode(weights, held_out).items()}
    assert {"loss": records[-1]["validation_loss"], **records[-1]["validation_metrics"]} == pytest.approx(
        expected, rel=1e-5
    )
    assert_identical(run_executable(tmp_path, data, size, 5), (curve, weights))

    command = *command_for(tmp_path, data, size), "--steps", 0
    loss = scores_in_eval_mode(model.state_dict(), rows(held_out, 0, 4))["loss"]
    assert (
        f"validation after step 0  loss {loss:.4f}" in succeed(*command, *validation, "--validation-samples", 4).stdout
    )
    save_file({"x": held_out["x"]}, tmp_path / "held_out")
    assert "'y' is missing" in fail(*command, *validation)


def distilling():
    torch.manual_seed(5)
    teacher = gpt2(dropout=0.3, layers=1).eval()

    def loss_fn(model, batch):
        output = model(**batch)
        with torch.no_grad():
            targets = teacher(batch["input_ids"]).logits.mul(20).softmax(-1)
        return output.loss + F.kl_div(output.logits.log_softmax(-1), targets, reduction="sum") / output.logits.shape[0]

    return Case(lambda: llama(1), tokens, loss_fn), teacher


def preference_loss(policy, reference):
    """DPO, where each sample's first half is preferred to its second."""
    margins = [half(policy) - half(reference) for half in (lambda t: t[:, :6].sum(1), lambda t: t[:, 6:].sum(1))]
    return -F.logsigmoid(margins[0] - margins[1]).mean()


def log_probabilities(model, batch):
    logits = model(input_ids=batch["input_ids"]).logits[:, :-1]
    return logits.log_softmax(-1).gather(2, batch["labels"][:, 1:, None])[..., 0]


def preferring():
    """The reference has the policy's names, and is not under `no_grad`."""
    torch.manual_seed(5)
    reference = llama(1)
    return Case(
        lambda: llama(1), tokens, lambda m, b: preference_loss(log_probabilities(m, b), log_probabilities(reference, b))
    ), reference


def preferring_with_adapter():
    def loss_fn(model, batch):
        policy = log_probabilities(model, batch)
        with model.disable_adapter(), torch.no_grad():
            reference = log_probabilities(model, batch)
        return preference_loss(policy, reference) + 0.1 * model(**batch).loss

    return Case(lambda: zoo.lora(1), tokens, loss_fn), None


PAIRS = {"distillation": distilling, "dpo": preferring, "disable_adapter": preferring_with_adapter}


def oracle_of(name, size):
    case, _ = PAIRS[name]()
    model, optimizer = case.build()
    return oracle_on_ranks(case, model, optimizer, dealt(case.data(STEPS * size * BATCH), STEPS, size)), model


def train_with_second(rank, size, name, folder):
    case, second = PAIRS[name]()
    steps = dealt(case.data(STEPS * size * BATCH), STEPS, size)
    first, curve = train(rank, case, steps[:2], frozen=second and {"second": second})
    first.save(folder)
    if second:
        with pytest.raises(fsdpc.Error, match="sharded"):
            second.state_dict()
    case, second = PAIRS[name]()
    trainer, _ = train(rank, case, [], frozen=second and {"second": second})
    trainer.load(folder)
    before = trainer.evaluate(steps[2][rank]).loss.item()
    curve += [
        (result.loss.item(), result.grad_norm.item())
        for result in map(trainer.step, (step[rank] for step in steps[2:]))
    ]
    assert before == pytest.approx(curve[2][0])
    return curve, trainer.state_dict()


@pytest.mark.parametrize(("name", "size"), [("distillation", 3), ("dpo", 2), ("disable_adapter", 2)])
@pytest.mark.soak(but="dpo")
def test_a_loss_with_a_second_model_matches_pytorch(name, size, tmp_path):
    assert_same_run(run_ranks(size, train_with_second, name, tmp_path)[0], *oracle_of(name, size))
    assert "second" not in succeed(BIN / "fsdp-ckpt", "inspect", tmp_path).stdout.partition("\n")[2]


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.soak
def test_an_executable_with_a_second_model_matches_pytorch(name, tmp_path):
    case, second = PAIRS[name]()
    fsdpc.export(
        *case.build(), case.data(BATCH), tmp_path, case.loss_fn, frozen=second and {"second": second}, precision="fp32"
    )
    for size in (2, 3):
        data, resuming = case.data(STEPS * size * BATCH), ("--checkpoint-dir", tmp_path / f"run{size}")
        start = run_executable(tmp_path, data, size, 2, *resuming)[0]
        rest, weights = run_executable(tmp_path, data, size, STEPS, *resuming)
        assert_same_run((start + rest, weights), *oracle_of(name, size))


def test_an_executable_never_takes_the_trained_models_weights_for_the_frozen_ones(tmp_path):
    case, second = preferring()
    fsdpc.export(*case.build(), case.data(BATCH), tmp_path, case.loss_fn, frozen={"second": second}, precision="fp32")
    both = load_file(tmp_path / "weights.safetensors")
    save_file({key: tensor for key, tensor in both.items() if "/" not in key}, tmp_path / "weights.safetensors")
    data = case.data(STEPS * 2 * BATCH)
    assert "'second/model.embed_tokens.weight' is missing" in fail(*command_for(tmp_path, data, 2), "--steps", 1)
    assert "not NAME=FILE" in fail(*command_for(tmp_path, data, 2), "--steps", 1, "--frozen-weights", "teacher=x")
    second.save_pretrained(tmp_path / "second")
    overwriting = (
        "--frozen-weights",
        f"second={tmp_path / 'second'}",
        "--save-weights",
        tmp_path / "second/model.safetensors",
    )
    assert "would overwrite the frozen model" in fail(*command_for(tmp_path, data, 2), "--steps", 1, *overwriting)
    actual = run_executable(tmp_path, data, 2, STEPS, "--frozen-weights", f"second={tmp_path / 'second'}")
    assert_same_run(actual, *oracle_of("dpo", 2))


def test_a_second_model_must_be_declared_and_cannot_be_trained():
    case, teacher = distilling()
    with pytest.raises(fsdpc.CaptureError, match="pass that one in frozen="):
        fsdpc.Trainer(*case.build(), case.data(BATCH), case.loss_fn)
    model = case.build()[0]
    with pytest.raises(fsdpc.CaptureError, match="not a parameter of the model"):
        fsdpc.Trainer(
            model, [adamw(model), adamw(teacher)], case.data(BATCH), case.loss_fn, frozen={"teacher": teacher}
        )
    with pytest.raises(ValueError, match="is the trained model itself"):
        fsdpc.Trainer(model, adamw(model), case.data(BATCH), case.loss_fn, frozen={"teacher": model})
