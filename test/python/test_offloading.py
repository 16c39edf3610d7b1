"""Wherever the state and the activations lie, a step gives the same numbers."""

import json
import sys
import textwrap

import pytest
import torch

import fsdpc
from models import (
    BATCH,
    Case,
    assert_identical,
    assert_same_curve,
    assert_same_weights,
    dealt,
    numbers,
    oracle_on_ranks,
    predict_tokens,
    tokens,
)
from own_optimizers import PYTORCHS, USERS
from plans import plan_of, smallest_budget
from programs import succeed
from ranks import run_ranks
from runs import assert_same_run, run_executable, train
from scenarios import muon
from test_device_offloading import ATTENDER, STEPS, all_in, steps_for
from zoo import ZOO

OPTIMIZERS = {
    "muon": muon,
    "adafactor": lambda model: PYTORCHS["adafactor"](model.parameters()),
    "shampoo": lambda model: USERS["shampoo"](model.parameters()),
    "lamb": lambda model: USERS["lamb"](model.parameters()),
    "sgd": lambda model: PYTORCHS["sgd"](model.parameters()),
    "adamw8bit": lambda model: fsdpc.optim.AdamW8bit(model.parameters()),
    "bf16": ATTENDER.make_optimizer,
}


def train_in_both_ways(rank, size, name, folder):
    case, runs = Case(ATTENDER.make_model, tokens, predict_tokens, OPTIMIZERS[name]), []
    for options in ({}, {"pins": all_in("disk"), "offload_to": folder}):
        options |= {"precision": "bf16" if name == "bf16" else "fp32", "max_grad_norm": 0.1, "stress": True}
        trainer, curve = train(rank, case, steps_for(size, {}), **options)
        runs.append((curve, trainer.state_dict(), trainer.optimizer_state_dict()["state"]))
    assert_identical(*runs)


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.soak(but="muon-2")
def test_any_optimizer_gives_the_same_bits_from_the_disk(name, size, tmp_path):
    run_ranks(size, train_in_both_ways, name, tmp_path)


def freeze(model, step):
    model.layers.requires_grad_(step in (1, 2))


def train_with_changes(rank, size, folder):
    with torch.device("meta"):
        model, optimizer = ATTENDER.build()
    freeze(model, 0)
    start = {"weights": folder / "weights.safetensors", "offload_to": folder, "machine": "cpu", "bucket_bytes": 0}
    budget = smallest_budget(folder, size, f"--offload-to={folder}", "--bucket-bytes=0", "--rank-threads=1")
    trainer = fsdpc.Trainer(
        model, optimizer, ATTENDER.data(BATCH), predict_tokens, memory_budget=budget + (60 << 10), threads=1, **start
    )
    curve, places = [], []
    for number, step in enumerate(dealt(ATTENDER.data(4 * size * BATCH), 4, size)):
        freeze(model, number)
        curve.append(numbers(trainer.step(step[rank])))
        places.append([(each["weights"], each["optimizer"]) for each in trainer.plan().data["segments"]])
    weights = trainer.state_dict()
    logits = trainer.predict(ATTENDER.data(BATCH), lambda model, batch: model(batch["input_ids"]))
    trainer.load_state_dict({key: tensor + 1 for key, tensor in weights.items()})
    assert_identical(trainer.state_dict(), {key: tensor + 1 for key, tensor in weights.items()})
    return curve, weights, logits, places


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.soak(but="2")
def test_the_state_follows_each_new_plan(size, tmp_path):
    model, optimizer = ATTENDER.build()
    fsdpc.export(model, optimizer, ATTENDER.data(BATCH), tmp_path, predict_tokens, precision="fp32")
    expected = []
    for number, step in enumerate(dealt(ATTENDER.data(4 * size * BATCH), 4, size)):
        freeze(model, number)
        expected += oracle_on_ranks(ATTENDER, model, optimizer, [step])
    curve, weights, logits, places = run_ranks(size, train_with_changes, tmp_path)[-1]
    assert_same_curve(curve, expected)
    assert_same_weights(weights, model.state_dict())
    torch.testing.assert_close(logits, model(ATTENDER.data(BATCH)["input_ids"]))
    assert places[0] != places[1]


def test_an_ample_budget_offloads_nothing(exported, tmp_path):
    plans = [plan_of(exported("llama"), 2, "--memory-budget=1t", *more) for more in ([], [f"--offload-to={tmp_path}"])]
    assert plans[1]["simulated"]["step_seconds"] == pytest.approx(plans[0]["simulated"]["step_seconds"], rel=1e-3)
    assert not any(plans[1]["offloaded"]["disk"].values())


@pytest.mark.parametrize(
    ("name", "size"), [("t5", 3), ("resnet", 2), ("lora", 1), ("switch", 2), ("gpt2", 2), ("bert", 3)]
)
@pytest.mark.soak(but="lora")
def test_an_executable_at_its_smallest_budget_matches_pytorch(name, size, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    case, flags = ZOO[name], ["--machine=cpu", "--offload-to=compiled", "--disable=update-early"]
    fsdpc.export(*case.build(), case.data(BATCH), tmp_path, case.loss_fn, precision="fp32")
    flags.append(f"--memory-budget={smallest_budget(tmp_path, size, '--bucket-bytes=0', *flags)}")
    assert plan_of(tmp_path, size, "--bucket-bytes=0", *flags)["offloaded"]["disk"]["weights"] > 0
    data = case.data(STEPS * size * BATCH)
    model, optimizer = case.build()
    curve = oracle_on_ranks(case, model, optimizer, dealt(data, STEPS, size))
    assert_same_run(run_executable(tmp_path, data, size, STEPS, "--offload-to=a b", compiler_flags=flags), curve, model)
    assert not any((tmp_path / "a b").iterdir())
    assert not (tmp_path / "compiled").exists()


def test_what_cannot_be_offloaded_is_refused(tmp_path):
    def start(**options):
        return fsdpc.Trainer(*ATTENDER.build(), ATTENDER.data(BATCH), predict_tokens, **options)

    with pytest.raises(fsdpc.CompileError, match="needs a folder among the places to offload to"):
        start(pins=all_in("disk"), offload_to="host")
    with pytest.raises(fsdpc.CompileError, match="offloads weights, which this strategy keeps whole"):
        start(pins=all_in("disk"), offload_to=tmp_path, strategy="no_shard")
    with pytest.raises(ValueError, match="offload_to can have one folder, not 2"):
        start(offload_to=["a", "b"])
    with pytest.raises(ValueError, match="takes 'host' for the CPU's memory"):
        start(offload_to="cpu")
    (tmp_path / "file").touch()
    for folder, reason in ((tmp_path / "file", "file"), ("/dev/shm", "it lies in memory")):
        with pytest.raises(fsdpc.Error, match=reason):
            start(pins=all_in("disk"), offload_to=folder)


MEASURE = """
    import json, re, sys, torch, fsdpc
    from transformers import LlamaConfig, LlamaForCausalLM

    def resident(field):
        return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read()).group(1)) << 10

    idle, ids = resident("VmRSS"), torch.randint(512, (1, 32))
    config = LlamaConfig(vocab_size=512, hidden_size=512, intermediate_size=2048, num_hidden_layers=12, use_cache=False)
    with torch.device("meta"):
        model = LlamaForCausalLM(config).train()
    batch, options = {"input_ids": ids, "labels": ids}, {"memory_budget": "180MiB", "offload_to": sys.argv[1]}
    trainer = fsdpc.Trainer(model, torch.optim.AdamW(model.parameters()), batch, init=True, max_grad_norm=1, **options)
    trainer.step(batch)
    trainer.save(sys.argv[1], wait=False)
    trainer.load(sys.argv[1])
    trainer.step(batch)
    trainer.evaluate(batch)
    print(json.dumps([resident("VmHWM") - idle, sum(p.numel() for p in model.parameters())]))
"""


@pytest.mark.soak
def test_three_times_the_budget_trains_saves_and_loads_within_it(tmp_path):
    peak, elements = json.loads(succeed(sys.executable, "-c", textwrap.dedent(MEASURE), tmp_path).stdout)
    assert 12 * elements > 3 * (180 << 20)
    assert peak <= 180 << 20
