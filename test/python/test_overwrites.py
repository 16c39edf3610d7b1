"""No program replaces files that are not its own, or resumes a run on other inputs, unless a flag asks for it."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F

import fsdpc
from programs import BIN, ROOT, compile_executable, fail, read_metrics, succeed

CKPT, COMPILER = BIN / "fsdp-ckpt", BIN / "fsdp-compile"
FORMATS = ROOT / "test" / "formats"
TOKENS = np.arange(1, 202) ** 2 % 61
BATCH = dict.fromkeys(("ids", "labels"), torch.zeros(1, 5, dtype=torch.int64))


def export(folder, width=3, **options):
    torch.manual_seed(0)
    model, teacher = (nn.Sequential(nn.Embedding(61, width), nn.Linear(width, 61)) for _ in range(2))

    def loss_fn(model, batch):
        return F.cross_entropy((model(batch["ids"]) + teacher(batch["ids"])).flatten(0, 1), batch["labels"].flatten())

    optimizer = torch.optim.SGD(model.parameters())
    fsdpc.export(model, optimizer, BATCH, folder, loss_fn, frozen={"teacher": teacher}, precision="fp32", **options)


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """An export, its executable for two ranks, data, and a run of two steps."""
    folder = tmp_path_factory.mktemp("prepared")
    export(folder)
    compile_executable(folder, 2).rename(folder / "train")
    TOKENS.astype("<u2").tofile(folder / "data")
    succeed(*train(2), "--checkpoint-dir=run", "--checkpoint-every=1", cwd=folder)
    return folder


@pytest.fixture
def folder(prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(prepared, tmp_path, dirs_exist_ok=True))
    return tmp_path


def train(steps, weights="weights.safetensors", data="data"):
    return "./train", f"--weights={weights}", f"--data={data}", f"--steps={steps}"


def save_changed(path, key):
    tensors = load_file("weights.safetensors")
    tensors[key].view(-1)[100] += 1
    save_file(tensors, path)


def test_a_resume_needs_the_same_data_and_weights_wherever_they_are(folder):
    resume = "--checkpoint-dir=run"
    np.where(np.arange(201) == 77, 5, TOKENS).astype("<u2").tofile("edited")
    save_changed("other", "0.weight")
    save_changed("other teacher", "teacher/0.weight")
    before = contents_of(folder / "run")
    assert "edited is not the data that the run in run was trained on" in fail(*train(3, data="edited"), resume)
    assert "--weights are not those that the run in run started from" in fail(*train(3, "other"), resume)
    assert "frozen model 'teacher' are not those" in fail(*train(3, "other teacher"), resume)
    assert "missing: No such file" in fail(*train(3, "missing"), "--frozen-weights=teacher=weights.safetensors", resume)
    assert contents_of(folder / "run") == before

    np.save("moved.npy", TOKENS.astype("<u2"))
    save_file(load_file("weights.safetensors"), "moved", metadata={"written": "again"})
    assert succeed(*train(3, "moved", "moved.npy"), resume).stderr == ""
    succeed(*train(4, "other teacher", "edited"), resume, "--allow-other-data", "--allow-other-weights")
    assert "frozen model 'teacher' are not those" in fail(*train(5, data="edited"), resume)


def test_the_digests_of_a_stored_checkpoint_still_match(folder):
    """The sample is of two ranks, after two steps on the data below, and is never written again."""
    shutil.copytree(FORMATS / "model-v1", folder / "v1")
    shutil.copytree(FORMATS / "checkpoint-v1" / "recorded", folder / "recorded")
    (np.arange(121) ** 2 % 11).astype("<u2").tofile("same")
    (np.arange(121) ** 3 % 11).astype("<u2").tofile("other")
    command = compile_executable(folder / "v1", 1), "--weights=v1", "--checkpoint-dir=recorded", "--steps=3"
    assert "other is not the data" in fail(*command, "--data=other")
    assert succeed(*command, "--data=same", "--checkpoint-keep=1").stderr == ""
    assert [path.name for path in (folder / "recorded").iterdir()] == ["step-00000003"]


def test_a_checkpoint_export_replaces_only_its_own_runs(folder):
    succeed(*train(2), "--checkpoint-dir=twin", "--lr=0.5")
    succeed(CKPT, "export", "twin", "-o", "theirs")
    shutil.copytree(FORMATS / "finetune-v1" / "model", "base")
    (folder / "sharded").mkdir()
    (folder / "sharded" / "model.safetensors.index.json").write_text("{}")
    before = contents_of(folder)
    for output in ("theirs", "base", "sharded"):
        assert "pass --overwrite" in fail(CKPT, "export", "run", "-o", output)
    assert contents_of(folder) == before

    succeed(CKPT, "export", "run", "-o", "theirs", "--overwrite")
    succeed(CKPT, "export", "run", "-o", "theirs", "--step=1")
    succeed(*train(3), "--checkpoint-dir=run", "--checkpoint-keep=1", "--save-weights=out")
    succeed(CKPT, "export", "run", "-o", "theirs")
    assert (folder / "theirs" / "model.safetensors").read_bytes() == (folder / "out").read_bytes()
    shutil.copy("weights.safetensors", "theirs/model.safetensors")
    assert "not an export of this run" in fail(CKPT, "export", "run", "-o", "theirs")


def test_an_export_without_a_record_is_known_by_its_contents(tmp_path):
    command = CKPT, "export", FORMATS / "finetune-v1" / "finetuned" / "checkpoints", "-o", tmp_path
    succeed(*command)
    (tmp_path / ".fsdpc-export").unlink()
    succeed(*command)
    (tmp_path / "config.json").write_text("{}")
    assert "would replace " + str(tmp_path / "config.json") in fail(*command)


def test_an_executables_outputs_replace_only_their_like(folder):
    shutil.copy("weights.safetensors", "base")
    (folder / "link").hardlink_to("data")
    (folder / "model.safetensors.index.json").write_text("{}")
    outputs = "--save-weights=out", "--metrics=metrics", "--trace=trace"
    succeed(*train(1), *outputs)
    before = contents_of(folder)
    for flag, message in [
        ("--save-weights=base", "not an earlier output for this model"),
        ("--save-weights=model.safetensors", "mixed with the model in"),
        ("--metrics=model.mlir", "does not hold metrics"),
        ("--metrics=link", "which another flag names too"),
        ("--trace=base", "is not a trace"),
    ]:
        assert message in fail(*train(1), flag)
    in_place = *train(1, "out"), "--frozen-weights=teacher=base", "--save-weights=out"
    assert "the weights that the run starts from" in fail(*in_place)
    assert contents_of(folder) == before
    succeed(*train(1), *outputs)
    succeed(*in_place, "--overwrite")
    assert len(read_metrics(folder / "metrics")) == 2


def test_the_compilers_outputs_replace_only_their_like(folder):
    before = contents_of(folder)
    for flags in ("-o=weights.safetensors", "--report=data", "--json=run/step-00000002/manifest.json"):
        assert "pass --overwrite" in fail(COMPILER, "model.mlir", flags)
    assert contents_of(folder) == before
    succeed(COMPILER, "model.mlir", "--plan-only", "--report=page", "--json=data", "--overwrite")
    succeed(COMPILER, "model.mlir", "-o=train", "--report=page", "--json=data")


def test_an_export_replaces_only_an_export_of_the_same_model(folder):
    before = contents_of(folder)
    with pytest.raises(fsdpc.StateError, match=r"weights.safetensors, which is another model's"):
        export(folder, width=4)
    assert contents_of(folder) == before
    export(folder)
    (folder / "model.mlir").unlink()
    with pytest.raises(fsdpc.StateError, match="not part of an earlier export"):
        export(folder)
    export(folder, width=4, overwrite=True)
    assert load_file("weights.safetensors")["0.weight"].shape == (61, 4)


def test_token_bits_settles_a_width_but_not_against_the_validation_data(folder):
    np.zeros(202, "<u4").tofile("zeros")
    assert "--token-bits" in fail(*train(1, data="zeros"))
    assert "--token-bits" in fail(*train(1), "--validation-data=zeros")
    assert "of 40 samples" in succeed(*train(1, data="zeros"), "--token-bits=32", "--validation-data=zeros").stdout
    TOKENS[:200].astype("<u2").tofile("data")
    assert "reads as tokens of 16 bits" in fail(*train(1, data="zeros"), "--token-bits=32", "--validation-data=data")
