"""Checkpoints, from `Trainer`, from executables and through `fsdp-ckpt`."""

import json
import os
import random
import resource
import shutil
import signal

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import fsdpc
from models import (
    BATCH,
    CASES,
    Case,
    assert_identical,
    assert_same_curve,
    assert_same_optimizer_state,
    assert_same_weights,
    gpt2,
    numbers,
    optimizer_state_of,
    oracle,
    oracle_step,
    points,
    rows,
    squared_error,
    tokens,
)
from programs import BIN, compile_executable, fail, read_curve, read_metrics, succeed
from ranks import run_ranks

MLP, GPT2 = CASES["mlp"], CASES["gpt2"]
CKPT = BIN / "fsdp-ckpt"


class Drift(nn.Module):
    """Its buffer is outside the state dict, differs between ranks, and shapes the loss."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.mean.lerp_(x.detach().mean(), 0.5)
        return x - self.mean


STATEFUL = Case(
    lambda: nn.Sequential(nn.Linear(7, 9), nn.BatchNorm1d(9), nn.Dropout(0.3), Drift(), nn.Linear(9, 1)),
    points,
    squared_error,
)


def steps_in(run):
    return sorted(path.name for path in run.iterdir())


def train_stateful(rank, size, run, until, wait):
    (model, optimizer), data = STATEFUL.build(), STATEFUL.data(6 * size * 4)
    model[0].bias.requires_grad_(False)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=7)
    # A resumed run gets its seed from the checkpoint.
    trainer = fsdpc.Trainer(model, optimizer, rows(data, 0, 4), STATEFUL.loss_fn, seed=99 if run.exists() else 3)
    loaded = trainer.load(run, missing_ok=True)
    if loaded.step:
        scheduler.load_state_dict(loaded.extra["scheduler"])
        assert loaded.extra["rank"].tolist() == [rank]
    curve = []
    for step in range(loaded.step, until):
        curve.append(numbers(trainer.step(rows(data, (step * size + rank) * 4, 4))))
        scheduler.step()
        trainer.save(run, {"scheduler": scheduler.state_dict(), "rank": np.array([rank])}, keep=2, wait=wait)
    trainer.wait_for_save()
    assert trainer.completed_steps == until
    return curve, trainer.state_dict(), trainer.optimizer_state_dict()["state"]


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.soak(but="False")
def test_a_resumed_trainer_is_bit_identical(wait, tmp_path):
    straight = run_ranks(2, train_stateful, tmp_path / "straight", 6, True)[0]
    first, second = (run_ranks(2, train_stateful, tmp_path / "a rün", until, wait)[0] for until in (3, 6))
    assert first[0] + second[0] == straight[0]
    assert_identical(second[1:], straight[1:])
    assert steps_in(tmp_path / "a rün") == ["step-00000005", "step-00000006"]


def train_two_steps(rank, size, name, run, options):
    case = CASES[name]
    data, share = case.data(12 * 12), 12 // size
    trainer = fsdpc.Trainer(*case.build(), rows(data, 0, share), case.loss_fn, **options)
    first = trainer.load(run, missing_ok=True).step
    curve = [numbers(trainer.step(rows(data, step * 12 + rank * share, share))) for step in (first, first + 1)]
    trainer.save(run)
    return curve, trainer.state_dict(), trainer.optimizer_state_dict()["state"]


@pytest.mark.parametrize("name", ["mlp", "gpt2"])
@pytest.mark.soak(but="mlp")
def test_a_run_moves_between_world_sizes_strategies_layouts_and_executables(name, exported, tmp_path):
    case = CASES[name]
    run, data, curve = tmp_path / "run", case.data(12 * 12), []
    curve += run_ranks(2, train_two_steps, name, run, {})[0][0]
    curve += run_ranks(3, train_two_steps, name, run, {"layout": "per_param"})[0][0]
    curve += run_ranks(2, train_two_steps, name, run, {"strategy": "no_shard"})[0][0]
    key, first = next(case.build()[0].named_parameters())
    assert load_file(run / "step-00000006" / "rank-00000.safetensors")[f"state/exp_avg/{key}"].shape == first.shape
    curve += run_ranks(4, train_two_steps, name, run, {"strategy": "hybrid_shard", "shard_size": 2})[0][0]
    save_file(data, tmp_path / "data")
    succeed(
        *(compile_executable(exported(name), 3), "--data", tmp_path / "data", "--no-shuffle", "--global-batch", 12),
        *("--steps", 10, "--checkpoint-dir", run, "--metrics", tmp_path / "m"),
    )
    last = run_ranks(3, train_two_steps, name, run, {"strategy": "shard_optimizer"})[2]

    model, optimizer = case.build()
    expected = [oracle_step(model, optimizer, case.loss(model, rows(data, 12 * step, 12))) for step in range(12)]
    assert_same_curve(curve + read_curve(tmp_path / "m") + last[0], expected)
    assert_same_weights(last[1], model.state_dict())
    assert_same_optimizer_state(last[2], optimizer_state_of(model, optimizer))


def test_a_resumed_executable_is_bit_identical_and_needs_no_flag_again(tmp_path):
    case = Case(lambda: gpt2(dropout=0.1), tokens)
    fsdpc.export(*case.build(), case.data(BATCH), tmp_path, precision="fp32")
    save_file(case.data(23), tmp_path / "data")
    first_time = "--weights", tmp_path / "weights.safetensors", "--seed", 4, "--global-batch", 5, "--lr", 0.004

    def train(name, steps, *flags):
        outputs = (
            "--checkpoint-dir",
            tmp_path / name,
            "--metrics",
            tmp_path / f"{name}.m",
            "--save-weights",
            tmp_path / f"{name}.w",
        )
        return succeed(
            compile_executable(tmp_path, 2), "--data", tmp_path / "data", "--steps", steps, *outputs, *flags
        ).stdout

    train("straight", 8, *first_time)
    train("stopped", 3, *first_time)
    assert "resuming after step 3" in train("stopped", 8, "--checkpoint-every", 2, "--checkpoint-keep", 2)
    assert read_curve(tmp_path / "stopped.m") == read_curve(tmp_path / "straight.m")
    assert (tmp_path / "stopped.w").read_bytes() == (tmp_path / "straight.w").read_bytes()
    assert steps_in(tmp_path / "stopped") == ["step-00000006", "step-00000008"]
    train("stopped", 8)
    assert [record["step"] for record in read_metrics(tmp_path / "stopped.m")] == list(range(1, 9))


@pytest.mark.soak
def test_an_executable_resumed_on_other_ranks_sees_the_same_batches(exported, tmp_path):
    save_file(GPT2.data(24), tmp_path / "data")
    common = "--data", tmp_path / "data", "--checkpoint-dir", tmp_path / "run", "--metrics", tmp_path / "m"
    assert "--weights is required" in fail(compile_executable(exported("gpt2"), 2), *common, "--steps", 3)
    weights = exported("gpt2") / "weights.safetensors"
    succeed(compile_executable(exported("gpt2"), 2), *common, "--steps", 3, "--weights", weights, "--no-shuffle")
    succeed(
        compile_executable(exported("gpt2"), 3, "--strategy=shard_grad_op", "--layout=per_param"), *common, "--steps", 6
    )
    curve, expected = oracle(GPT2, GPT2.data(24), 6, 4)
    assert_same_curve(read_curve(tmp_path / "m"), curve)

    listing = succeed(CKPT, "inspect", tmp_path / "run").stdout
    assert "step-00000006: step 6, 3 rank(s)" in listing
    assert "24 samples done, 4 in a step" in listing
    assert "6 updates, state (exp_avg, exp_avg_sq, step), tied to lm_head.weight" in listing
    assert succeed(CKPT, "verify", tmp_path / "run").stdout.count("is whole") == 2
    succeed(CKPT, "export", tmp_path / "run", "-o", tmp_path / "model")
    assert_same_weights(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model").state_dict(), expected)


def start(**options):
    return fsdpc.Trainer(*MLP.build(), MLP.data(BATCH), MLP.loss_fn, **options)


def save_two(_rank, _size, run):
    trainer, weights = start(), []
    for step in (1, 2):
        trainer.step(MLP.data(BATCH))
        trainer.save(run, extra=step)
        weights.append(trainer.state_dict())
    return weights


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    run = tmp_path_factory.mktemp("pristine")
    return run, run_ranks(2, save_two, run)[0]


@pytest.fixture
def run(pristine, tmp_path):
    """Checkpoints of steps 1 and 2, from two ranks."""
    return shutil.copytree(pristine[0], tmp_path / "run")


def flip_a_bit(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


DAMAGES = {
    "truncated": lambda folder: os.truncate(folder / "rank-00001.safetensors", 1000),
    "missing file": lambda folder: (folder / "rank-00001.safetensors").unlink(),
    "flipped data": lambda folder: flip_a_bit(folder / "rank-00001.safetensors", 3000),
    "flipped header": lambda folder: flip_a_bit(folder / "rank-00000.safetensors", 20),
    "truncated manifest": lambda folder: os.truncate(folder / "manifest.json", 200),
    "edited manifest": lambda folder: (folder / "manifest.json").write_text(
        (folder / "manifest.json").read_text().replace('"step": 2', '"step": 3')
    ),
    "missing manifest": lambda folder: (folder / "manifest.json").unlink(),
}


def load_past_the_damage(_rank, _size, run):
    trainer = start()
    before = trainer.state_dict()
    with pytest.raises(fsdpc.StateError, match="step-00000002 is damaged"):
        trainer.load(run, step=2, missing_ok=True)
    assert_identical(trainer.state_dict(), before)
    with pytest.warns(UserWarning, match="step-00000002 is damaged.*loading .*step-00000001 instead"):
        assert trainer.load(run) == fsdpc.Checkpoint(1, 1)
    return trainer.state_dict()


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.soak(but="flipped data|missing file")
def test_a_damaged_checkpoint_is_passed_over_with_a_warning(damage, run, pristine):
    DAMAGES[damage](run / "step-00000002")
    assert_identical(run_ranks(2, load_past_the_damage, run), [pristine[1][0]] * 2)
    assert "step-00000002 is damaged" in fail(CKPT, "verify", run)
    assert "exported step 1" in succeed(CKPT, "export", run).stdout
    assert_identical(load_file(run / "export" / "model.safetensors"), pristine[1][0])


def test_verify_finds_a_flipped_bit_anywhere(run):
    generator = random.Random(0)
    for path in sorted((run / "step-00000002").iterdir()):
        for position in generator.sample(range(path.stat().st_size), 3):
            flip_a_bit(path, position)
            assert "step-00000002" in fail(CKPT, "verify", run, "--step", 2), (path, position)
            flip_a_bit(path, position)


def test_an_executable_passes_over_damage_but_never_starts_afresh(run, exported, tmp_path):
    save_file(MLP.data(8), tmp_path / "data")
    command = compile_executable(exported("mlp"), 2), "--weights", exported("mlp") / "weights.safetensors"
    command += "--data", tmp_path / "data", "--checkpoint-dir", run, "--steps", 2
    DAMAGES["flipped data"](run / "step-00000002")
    result = succeed(*command)
    assert result.stderr.count("step-00000002 is damaged") == 1
    assert "resuming after step 1" in result.stdout
    # The run has replaced the damaged checkpoint.
    succeed(CKPT, "verify", run)
    for folder in run.iterdir():
        DAMAGES["truncated"](folder)
    assert "has no whole checkpoint" in fail(*command)


def test_an_executable_says_what_is_odd_about_a_resume(run, exported, tmp_path):
    save_file(MLP.data(8), tmp_path / "data")
    program, data = compile_executable(exported("mlp"), 2), ("--data", tmp_path / "data")
    assert "is already past step 1" in fail(program, *data, "--checkpoint-dir", run, "--steps", 1)
    assert "is one checkpoint" in fail(program, *data, "--checkpoint-dir", run / "step-00000001", "--steps", 3)
    assert succeed(program, *data, "--checkpoint-dir", run, "--steps", 3).stderr == ""
    other = compile_executable(exported("mlp"), 2, "--freeze=0.*@9")
    assert "another freeze schedule" in succeed(other, *data, "--checkpoint-dir", run, "--steps", 4).stderr


def test_a_checkpoint_that_was_being_replaced_still_loads(run):
    (run / "step-00000002").rename(run / "step-00000002.replaced")
    trainer = start()
    assert trainer.load(run).step == 2
    trainer.save(run)
    assert steps_in(run) == ["step-00000001", "step-00000002"]


def test_a_newer_version_is_refused_with_both_versions(run):
    manifest = run / "step-00000002" / "manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 7}))
    message = "format version 7, but this release of fsdpc reads versions 1 to 2"
    with pytest.raises(fsdpc.StateError, match=message):
        start().load(run)
    assert message in fail(CKPT, "export", run)


def test_another_model_or_optimizer_is_refused_by_name(run):
    model, _ = MLP.build()
    with pytest.raises(
        fsdpc.StateError, match=r"it has 2 optimizer group.*\s+'0.bias' was in group 1, but is now in group 0"
    ):
        fsdpc.Trainer(model, torch.optim.AdamW(model.parameters()), MLP.data(BATCH), MLP.loss_fn).load(run)

    model, _ = MLP.build()
    model[3], model[5] = nn.PReLU(), nn.Linear(11, 1, bias=False)
    model.append(nn.Linear(1, 1, bias=False))
    with pytest.raises(fsdpc.StateError) as refusal:
        fsdpc.Trainer(model, torch.optim.AdamW(model.parameters()), MLP.data(BATCH), MLP.loss_fn).load(run)
    assert str(refusal.value).splitlines()[1:] == [
        "  '3.weight' is float32 [11], but the model's is float32 [1]",
        "  '6.weight' is missing",
        "  '3.bias' is not in the model",
        "  '5.bias' is not in the model",
    ]


def test_a_run_without_checkpoints(run, tmp_path):
    trainer = start()
    assert trainer.load(tmp_path / "nowhere", missing_ok=True) == fsdpc.Checkpoint(0, None)
    with pytest.raises(fsdpc.StateError, match="has no checkpoint of step 5"):
        trainer.load(run, step=5)
    assert trainer.load(run / "step-00000001").step == 1
    assert "nowhere: No such file or directory" in fail(CKPT, "inspect", tmp_path / "nowhere")
    assert "has no checkpoint" in fail(CKPT, "verify", tmp_path)


def test_extra_that_would_not_load_is_refused_when_it_is_saved(tmp_path):
    with pytest.raises(fsdpc.StateError, match="extra holds an object that cannot be loaded without running code"):
        start().save(tmp_path / "run", extra={"generator": random.Random(0)})
    assert not (tmp_path / "run").exists()


def test_keep_does_not_count_a_damaged_checkpoint(run):
    trainer = start()
    trainer.load(run)
    DAMAGES["truncated"](run / "step-00000002")
    trainer.step(MLP.data(BATCH))
    trainer.save(run, keep=2)
    assert steps_in(run) == ["step-00000001", "step-00000002", "step-00000003"]


def fail_to_save(rank, _size, run, fault):
    trainer = start()
    trainer.load(run)
    trainer.step(MLP.data(BATCH))
    if rank == 1:
        # Past the limit a write fails, as on a full disk; with the signal, the process dies in it.
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fault == "death" else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, resource.RLIM_INFINITY))
    trainer.save(run, keep=1, wait=False)
    with pytest.raises(
        fsdpc.Error, match="rank 1 died" if fault == "death" else "rank 1: the checkpoint was not saved"
    ):
        trainer.wait_for_save()
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    return True


@pytest.mark.parametrize("fault", ["error", "death"])
def test_a_save_that_fails_leaves_the_earlier_checkpoints(fault, run):
    assert run_ranks(2, fail_to_save, run, fault, dying={1: -signal.SIGXFSZ} if fault == "death" else None)[0]
    assert succeed(CKPT, "verify", run).stdout.count("is whole") == 2
    trainer = start()
    assert trainer.load(run).step == 2
    trainer.save(run)
    assert steps_in(run) == ["step-00000001", "step-00000002"]
