"""What the planner says, and what it refuses."""

import json
import os
import random
import sys

import pytest
import torch
from torch import nn

import fsdpc
from fsdpc._cli import main, probe
from models import llama, tokens
from plans import plan_of, smallest_budget
from programs import BIN, ROOT, fail, run, succeed
from ranks import run_ranks

CHOICES = {
    "recompute": ["all", "none"],
    "gathered": ["pass", "backward", "step"],
    "reduce": ["each", "last"],
    "bucket": ["new", "joined"],
    "prefetch": [0, 1, 3],
    "lag": [0, 1, 3],
}
STRATEGIES = ["full_shard", "shard_grad_op", "shard_optimizer", "no_shard", "hybrid_shard --shard-size=2"]


def refusal(folder, *flags):
    return fail(BIN / "fsdp-compile", folder / "model.mlir", "--plan-only", *flags)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.soak(but="^[235]$")
def test_every_plan_passes_the_verifier_and_fits(seed, exported):
    """The compiler verifies each schedule, its arena against the budget included."""
    draw = random.Random(seed)
    folder, size = exported(draw.choice(["gpt2", "llama"])), draw.choice([2, 4, 6])
    flags = [
        *f"--strategy={draw.choice(STRATEGIES[:2] * 2 + STRATEGIES)}".split(),
        f"--layout={draw.choice(['flat', 'per_param'])}",
        f"--micro-batches={draw.choice([1, 2, 5])}",
        f"--machine={draw.choice(['cpu', 'a100'])}",
        "--bucket-bytes=0",
        *(f"--pin=*.{draw.randrange(3)}:{name}={draw.choice(CHOICES[name])}" for name in draw.sample(list(CHOICES), 2)),
    ]
    ample = plan_of(folder, size, "--memory-budget=1t", *flags)
    least, most = ample["memory"]["smallest_budget_bytes"], ample["memory"]["peak_bytes"]
    for budget in (least, draw.randint(least, max(least, most))):
        plan = plan_of(folder, size, f"--memory-budget={budget}", *flags)
        assert plan["memory"]["peak_bytes"] == sum(plan["memory"]["parts"].values()) <= budget
        assert plan["simulated"]["step_seconds"] == pytest.approx(sum(plan["simulated"]["parts"].values()))
        assert plan["simulated"]["step_seconds"] >= 0.97 * ample["simulated"]["step_seconds"]


def test_a_refusal_names_the_smallest_budget_and_what_fills_it(exported):
    folder = exported("llama")
    least = smallest_budget(folder, 2)
    message = refusal(folder, "--world-size=2", "--machine=cpu", f"--memory-budget={least - 1}")
    assert f"({least} bytes)" in message
    assert all(f"\n  {name}: " in message for name in ("weights", "optimizer state", "activations", "workspace"))


def test_each_stage_of_a_freeze_schedule_must_fit(exported):
    folder, flags = exported("llama"), ("--machine=cpu", "--freeze=*.layers.*")
    budget = f"--memory-budget={smallest_budget(folder, 1, *flags)}"
    assert "from step 9 on, a memory budget" in refusal(folder, *flags, "--unfreeze=*@9", budget)


def test_pins_hold_against_the_planner(exported):
    flags = (
        "--memory-budget=1t",
        "--micro-batches=4",
        "--pin=model.layers.0:gathered=pass",
        "--pin=*.1.mlp:recompute=all",
    )
    plan = plan_of(exported("llama"), 2, *flags)
    assert [segment["gathered"] for segment in plan["segments"][1:]] == ["pass", "step", "step"]
    assert plan_of(exported("llama"), 2, *flags[:2])["segments"][1]["gathered"] == "step"
    repeated = {span["where"] for span in plan["simulated"]["rounds"][0]["spans"] if span.get("pass") == "repeat"}
    assert "model.layers.1.mlp.up_proj" in repeated
    assert not any("self_attn" in where or "layers.2" in where for where in repeated)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--memory-budget=6 gigs"], "the memory budget '6 gigs' is not a size"),
        (["--memory-budget="], "is not a size"),
        (["--workspace=-1"], "the workspace '-1' is not a size"),
        (["--micro-batches=0"], "micro-batches must be from 1"),
        (["--machine=h200"], "the machine 'h200' is not cpu, a100, h100, rtx4090 or local"),
        (["--machine=h100", "--target=cpu"], "the machine 'h100' is not one for the target cpu"),
        (["--pin=*:recompute=yes"], "recompute must be one of none, all"),
        (["--pin=decoder.*:recompute=all"], "matches no module"),
        (["--trace=nothing.json"], "a trace is shown only by --report or --json"),
        (["--trace=nothing.json", "--json=-"], "nothing.json"),
        ([f"--trace={ROOT / 'CMakePresets.json'}", "--json=-"], "has no step of rank 0"),
        (["--report=/nowhere/plan.html"], "/nowhere/plan.html"),
    ],
)
def test_bad_input_is_named(flags, cause, exported):
    assert cause in refusal(exported("mlp"), *flags)


def test_a_report_overwrites_no_input(exported):
    assert "would overwrite the model" in refusal(exported("mlp"), f"--report={exported('mlp') / 'model.mlir'}")


def test_a_trainer_names_bad_options(tmp_path):
    def start(**options):
        model = nn.Linear(2, 1)
        optimizer, batch = torch.optim.AdamW(model.parameters()), {"x": torch.ones(2, 2)}
        fsdpc.Trainer(model, optimizer, batch, lambda model, batch: model(batch["x"]).mean(), **options)

    (tmp_path / "mine.json").write_text('{"version": 1, "target": "cpu"}')
    with pytest.raises(fsdpc.CompileError, match=r"mine\.json is not valid: 'name' is missing"):
        start(memory_budget="1g", machine=tmp_path / "mine.json")
    with pytest.raises(fsdpc.CompileError, match="run fsdpc calibrate"):
        start(memory_budget="1g", machine="local")
    with pytest.raises(fsdpc.CompileError, match="'-5' is not a size"):
        start(memory_budget=-5)
    with pytest.raises(TypeError, match="pins must map"):
        start(pins={"*": "recompute"})


def test_a_meta_model_is_planned_for_a_cluster(tmp_path):
    with torch.device("meta"):
        model = llama()
    fsdpc.export(model, torch.optim.AdamW(model.parameters()), tokens(2), tmp_path, precision="bf16")
    flags = "--world-size=1024", "--machine=h100", "--memory-budget=70GiB", "--plan-only"
    table = succeed(BIN / "fsdp-compile", tmp_path / "model.mlir", *flags, cwd=tmp_path).stdout
    assert "Simulated step" in table
    assert "of 70.00 GiB" in table
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.mlir", "weights.safetensors"]
    segments = plan_of(tmp_path, 1024, "--machine=h100")["segments"]
    assert all(segment["elements"] % 1024 == 0 for segment in segments)
    assert sum(s["elements"] - s["padding_elements"] for s in segments) == sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_of_a_machine_opens(version, exported):
    sample, built_in = ROOT / "test" / "formats" / f"machine-v{version}.json", plan_of(exported("mlp"), 2)["machine"]
    # Version 1 gets its tiers from the built-in machine.
    expected = {key: built_in[key] for key in ("host", "disk")} | json.loads(sample.read_text()) | {"version": 2}
    assert plan_of(exported("mlp"), 2, f"--machine={sample}")["machine"] == expected


def calibrate_with_a_small_probe(_rank, _size, folder):
    probe.SIZES["cpu"] = probe.Sizes(128, 64, 3)
    sys.argv = ["fsdpc", "calibrate", f"--offload-to={folder}"]
    assert main.main() == 0


@pytest.mark.parametrize("is_small", [True, pytest.param(False, marks=pytest.mark.soak)])
def test_calibration_becomes_the_default_machine(is_small, exported, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path / "a folder"))
        variables = dict(os.environ)
        if is_small:
            run_ranks(2, calibrate_with_a_small_probe, tmp_path)
        else:
            succeed(sys.executable, "-m", "fsdpc", "calibrate", "--ranks=2", "--offload-to", tmp_path)
            assert run(sys.executable, "-m", "fsdpc", "calibrate", "--ranks=0").returncode == 2
    command = BIN / "fsdp-compile", exported("mlp") / "model.mlir", "--plan-only", "--json=-"
    local, built_in = (
        json.loads(succeed(*command, env=variables).stdout)["machine"],
        plan_of(exported("mlp"), 1)["machine"],
    )
    assert (local["name"], local["ranks_per_host"]) == ("local", 2)
    assert all(local[key] != built_in[key] for key in ("product_flops", "attention_flops", "inside_host", "disk"))
    assert local["between_hosts"] == built_in["between_hosts"]
