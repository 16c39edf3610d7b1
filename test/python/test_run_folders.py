"""What a run's folder keeps, and what a resume takes from it, after a NaN, a rewind or another run."""

import json
import math
import shutil
import warnings

import pytest
import torch
import xxhash
from safetensors.torch import load_file
from torch import nn

import fsdpc
from models import assert_identical
from programs import BIN, ROOT, fail, succeed
from ranks import run_ranks

CKPT = BIN / "fsdp-ckpt"
X = {"x": torch.linspace(-1, 1, 10).view(2, 5)}
NAN = {"x": X["x"] * math.nan}


class Counting(nn.Module):
    """Its mask is infinite by design."""

    def __init__(self, width):
        super().__init__()
        self.layer = nn.Linear(5, width)
        self.register_buffer("mask", torch.tensor([0, -math.inf]))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.layer(x).square().mean() * self.mask.exp().sum()


def start(width=7):
    model = Counting(width)
    return fsdpc.Trainer(model, torch.optim.AdamW(model.parameters()), X, lambda model, batch: model(batch["x"]))


def train(trainer, run, *batches, **options):
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        for batch in batches:
            trainer.step(batch)
            trainer.save(run, **options)
    trainer.wait_for_save()
    return trainer


def names_in(run):
    """Those of checkpoints, without the leading zeros, and with a star if they are superseded."""
    return [path.name[5:].lstrip("0") + "*" * (path / "superseded").exists() for path in sorted(run.glob("step-*"))]


def drop_records(run):
    """Makes the checkpoints like those of the first release, which recorded neither lineage nor NaN."""
    for folder in run.iterdir():
        manifest = json.loads((folder / "manifest.json").read_text())
        del manifest["lineage"], manifest["inputs"]
        for file in manifest["files"]:
            del file["nonfinite"]
        (folder / "manifest.json").write_text(json.dumps(manifest))
        (folder / "manifest.xxh3").write_text(xxhash.xxh3_64_hexdigest(json.dumps(manifest).encode()) + "\n")


@pytest.fixture(scope="module")
def trainer():
    """For tests that begin with a load."""
    return start()


@pytest.fixture(scope="module")
def three_steps(tmp_path_factory):
    run = tmp_path_factory.mktemp("three")
    train(start(), run, X, X, X)
    return run


@pytest.fixture(params=["recorded", "unrecorded"])
def run(request, three_steps, tmp_path):
    run = shutil.copytree(three_steps, tmp_path / "run")
    if request.param == "unrecorded":
        drop_records(run)
    return run


@pytest.mark.parametrize("wait", [True, False])
def test_the_newest_finite_checkpoint_survives_and_is_resumed(wait, run, trainer):
    trainer.load(run)
    finite = trainer.state_dict()
    train(trainer, run, NAN, X, X, keep=2, wait=wait)
    assert names_in(run) == ["3", "5", "6"]
    trainer.load(run, step=6)
    train(trainer, run, X, keep=1, wait=wait)
    assert names_in(run) == ["3", "7"]

    assert "with NaN in 'weights/" in succeed(CKPT, "inspect", run).stdout
    assert "step-00000007 is not finite" in succeed(CKPT, "export", run).stderr
    assert_identical(load_file(run / "export" / "model.safetensors"), dict(finite))
    with pytest.warns(UserWarning, match="step-00000007 is not finite: it has NaN in .*step-00000003 instead"):
        assert trainer.load(run).step == 3
    train(trainer, run, *[X] * 5, keep=2, wait=wait)
    assert names_in(run) == ["7", "8"]


def test_later_steps_that_the_first_release_left_after_a_rewind_are_named(three_steps, trainer, tmp_path):
    run = shutil.copytree(three_steps, tmp_path / "run")
    (run / "step-00000002" / "rank-00000.safetensors").touch()
    with warnings.catch_warnings(action="error"):
        trainer.load(run)
    drop_records(run)
    with pytest.warns(UserWarning, match="step-00000003, but .*step-00000002 was written after it"):
        trainer.load(run)


def test_a_checkpoint_that_does_not_record_its_nan_is_read(three_steps, trainer, tmp_path):
    trainer.load(three_steps)
    train(trainer, tmp_path, X, NAN, X)
    drop_records(tmp_path)
    with pytest.warns(UserWarning, match="is not finite"):
        assert trainer.load(tmp_path).step == 4
    trainer.load(tmp_path, step=6)
    train(trainer, tmp_path, X, keep=1)
    assert names_in(tmp_path) == ["4", "7"]
    shutil.rmtree(tmp_path / "step-00000004")
    with pytest.warns(UserWarning, match="step-00000007 is not finite.*no older checkpoint is better"):
        assert trainer.load(tmp_path).step == 7


def spoil_one_rank(rank, size, folder):
    trainer = train(start(), folder / "start", X)
    for harm in ("weight", "moment", "calls", "infinite calls"):
        trainer.load(folder / "start")
        run = folder / harm
        train(trainer, run, X)
        state, own = trainer.optimizer_state_dict(), trainer.sharded_state_dict()
        if harm == "moment":
            state["state"]["layer.bias"]["exp_avg_sq"][-1] = math.inf
            trainer.load_optimizer_state_dict(state)
        elif rank == 1:
            spoiled = own["layer.weight" if harm == "weight" else "calls"]
            assert spoiled.numel() > 0
            spoiled.fill_(math.inf if "infinite" in harm else math.nan)
        with pytest.raises(fsdpc.StateError, match=r"not finite.* would replace .*step-00000002"):
            trainer.save(run, keep=1)
        train(trainer, run, X, X, keep=1, wait=False)
        assert names_in(run) == ["2", "4"], harm
        with pytest.warns(UserWarning, match="step-00000004 is not finite"):
            # A buffer may become infinite by design, so that alone does not undo any steps.
            assert trainer.load(run).step == (4 if harm == "infinite calls" else 2)
    return True


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.soak)])
def test_one_ranks_shard_state_or_buffer_counts(size, tmp_path):
    assert all(run_ranks(size, spoil_one_rank, tmp_path))


def test_steps_that_a_rewind_undid_neither_win_nor_vanish(run, trainer, capfd):
    trainer.load(run)
    undone = trainer.state_dict()
    trainer.load(run, step=1)
    other = {"x": X["x"] + 1}
    train(trainer, run, other, keep=1)
    assert "They are now superseded" in capfd.readouterr().err
    assert names_in(run) == ["2", "2.superseded-1*", "3*"]
    redone = trainer.state_dict()

    with pytest.warns(UserWarning, match="step-00000003 is a later step.*step-00000002 instead"):
        assert trainer.load(run).step == 2
    assert_identical(trainer.state_dict(), redone)
    assert "exported step 2" in succeed(CKPT, "export", run).stdout
    train(trainer, run, other, other, keep=1)
    assert names_in(run) == ["2.superseded-1*", "3.superseded-1*", "4"]
    trainer.load(run / "step-00000003.superseded-1")
    assert_identical(trainer.state_dict(), undone)


def test_a_rewind_can_be_taken_back(run, trainer):
    trainer.load(run, step=1)
    trainer.save(run)
    assert names_in(run) == ["1", "2*", "3*"]
    trainer.load(run, step=3)
    train(trainer, run, NAN)
    with pytest.warns(UserWarning, match="is not finite"):
        assert trainer.load(run).step == 3


def test_a_new_run_in_an_old_folder_deletes_nothing_of_the_old(run, capfd):
    trainer = start()
    for _ in range(4):
        trainer.step(X)
    train(trainer, run, X, X, keep=1)
    assert capfd.readouterr().err.count("superseded") == 1
    assert names_in(run) == ["1*", "2*", "3*", "6"]
    shutil.rmtree(run / "step-00000006")
    with pytest.raises(fsdpc.StateError, match="has only superseded checkpoints"):
        trainer.load(run, missing_ok=True)
    (run / "step-00000002" / "superseded").unlink()
    with pytest.warns(UserWarning, match="step-00000003 is a later step"):
        assert trainer.load(run).step == 2


def test_a_run_knows_its_own_checkpoints_in_a_second_folder(three_steps, trainer, tmp_path, capfd):
    trainer.load(three_steps)
    for _ in range(2):
        train(trainer, tmp_path / "best", X, keep=1)
        train(trainer, tmp_path / "last", X, keep=1)
        trainer.load(tmp_path / "last")
    assert (names_in(tmp_path / "best"), names_in(tmp_path / "last")) == (["6"], ["7"])
    assert capfd.readouterr().err == ""


def test_another_models_folder_is_refused(trainer, three_steps, tmp_path):
    run = shutil.copytree(ROOT / "test" / "formats" / "checkpoint-v1" / "trainer", tmp_path / "run")
    trainer.load(three_steps)
    with pytest.raises(fsdpc.StateError, match="step-00000002 is a checkpoint of another model"):
        trainer.save(run, keep=1)
    assert [path.name for path in run.iterdir()] == ["step-00000002"]
    assert names_in(run) == ["2"]


def test_a_folder_with_nothing_to_resume_from_is_not_exported(run):
    for folder in run.iterdir():
        (folder / "superseded").touch()
    assert "has only superseded checkpoints" in fail(CKPT, "export", run)
    assert "exported step 2" in succeed(CKPT, "export", run, "--step", 2).stdout
