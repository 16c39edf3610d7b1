"""The profile by operator, and the trace."""

import json

import pytest

import fsdpc
from models import BATCH, CASES
from programs import fail, succeed
from runs import command_for

LLAMA = CASES["llama"]


def spans_in(path):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]


def test_an_executable_prints_its_profile_and_traces_every_rank(exported, tmp_path):
    command = *command_for(exported("llama"), LLAMA.data(16), 2), "--steps", 4
    output = succeed(*command, "--profile", "--trace", tmp_path / "trace").stdout
    assert "the mean of 2 step(s)" in output
    assert all(name in output for name in ("aten.mm", "fused_", "all-gather", "waiting for: reduce-scatter"))
    spans = spans_in(tmp_path / "trace")
    assert {(span["pid"], span["tid"]) for span in spans} == {(rank, track) for rank in range(2) for track in range(4)}
    assert all(span["dur"] >= 0 for span in spans)
    assert "model.layers.1.mlp.up_proj" in {span["args"].get("module") for span in spans if span["name"] == "aten.mm"}

    assert "--trace would overwrite" in fail(*command, "--trace", exported("llama") / "weights.safetensors")
    assert "absent" in fail(*command, "--trace", tmp_path / "absent" / "trace")


def test_a_trainer_profiles_only_inside_the_block(tmp_path):
    case = CASES["mlp"]
    batch = case.data(BATCH)
    trainer = fsdpc.Trainer(*case.build(), batch, case.loss_fn, max_grad_norm=1)
    with pytest.raises(fsdpc.StepError), trainer.profile() as abandoned:
        trainer.step({})
    with pytest.raises(fsdpc.StateError, match="only after its `with` block"):
        str(abandoned)
    trainer.step(batch)
    with trainer.profile() as profile:
        trainer.step([batch, batch])
    trainer.step(batch)
    assert str(profile).startswith("the mean of 1 step(s)")
    profile.save_trace(tmp_path / "trace")
    names = [span["name"] for span in spans_in(tmp_path / "trace")]
    assert (names.count("update"), names.count("storing gradients")) == (1, 2)
    assert not {"all-gather", "reduce-scatter"} & set(names)
