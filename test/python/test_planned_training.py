"""Whatever is planned or pinned, a step gives PyTorch's numbers, and keeps to its budget."""

import json
import re
import sys
import textwrap

import pytest
import torch

import fsdpc
from models import (
    BATCH,
    CASES,
    LENGTH,
    Attender,
    Case,
    assert_identical,
    assert_same_curve,
    assert_same_weights,
    dealt,
    gpt2,
    llama,
    numbers,
    oracle,
    oracle_on_ranks,
    predict_tokens,
    rows,
    tokens,
)
from places import PLACES
from plans import plan_of, smallest_budget
from programs import fail, read_curve, succeed
from ranks import run_ranks
from runs import assert_same_run, command_for, run_executable, train
from zoo import ZOO

STEPS = 3
LLAMA = CASES["llama"]
ATTENDER = Case(lambda: Attender(layers=3), tokens, predict_tokens)
KEEP_ALL = {"*": {"gathered": "step", "reduce": "last"}}


@pytest.mark.parametrize(
    ("name", "size", "flags"),
    [("t5", 3, "--layout=per_param"), ("resnet", 2, "--strategy=shard_grad_op"), ("lora", 1, "--strategy=full_shard")],
)
@pytest.mark.soak(but="resnet")
def test_the_smallest_budget_matches_pytorch(name, size, flags, tmp_path):
    case, flags = ZOO[name], [flags, "--machine=cpu"]
    fsdpc.export(*case.build(), case.data(BATCH), tmp_path, case.loss_fn, precision="fp32")
    flags.append(f"--memory-budget={smallest_budget(tmp_path, size, '--bucket-bytes=0', *flags)}")
    assert plan_of(tmp_path, size, "--bucket-bytes=0", *flags)["repeated_calls"] > 0
    data = case.data(STEPS * size * BATCH)
    model, optimizer = case.build()
    curve = oracle_on_ranks(case, model, optimizer, dealt(data, STEPS, size))
    assert_same_run(run_executable(tmp_path, data, size, STEPS, compiler_flags=flags), curve, model)


@pytest.mark.parametrize("where", ["stress", "standin", "cuda"])
def test_what_is_kept_across_micro_batches_survives_replays(where, exported, tmp_path):
    size, steps, place = 2, 6, PLACES[where]
    place.require(size)
    pins = "--pin=*:gathered=step", "--pin=*:reduce=last", "--pin=*.1:reduce=each", "--pin=*.layers.*:recompute=all"
    data = LLAMA.data(steps * size * 3 * BATCH)
    command = command_for(exported("llama"), data, size, f"--target={place.target}", *pins)
    flags = "--steps", steps, "--global-batch", size * 3 * BATCH, "--metrics", tmp_path / "metrics"
    succeed(*command, *flags, *place.flags, env=place.environment)
    assert_same_curve(read_curve(tmp_path / "metrics"), oracle(LLAMA, data, steps, size * 3 * BATCH)[0])


def ragged_steps(size):
    """Ranks have other numbers of micro-batches, or none, and each of those has another length."""
    torch.manual_seed(2)
    counts = [(3, 1, 2), (1, 1, 1), (2, 0, 4)]
    return [[[tokens(BATCH, LENGTH - each) for each in range(count)] for count in step[:size]] for step in counts]


def train_ragged(rank, size):
    options = {"max_shapes": dict.fromkeys(("input_ids", "labels"), (BATCH, LENGTH)), "stress": True}
    trainer, curve = train(rank, LLAMA, ragged_steps(size), pins=KEEP_ALL, **options)
    return (curve, trainer.state_dict()), trainer.counters()


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.soak(but="3")
def test_ragged_steps_gather_and_reduce_once(size):
    model, optimizer = LLAMA.build()
    run, counters = run_ranks(size, train_ragged)[-1]
    assert_same_run(run, oracle_on_ranks(LLAMA, model, optimizer, ragged_steps(size)), model)
    # Four segments, in each step and for the state dict.
    assert (counters["all_gather"], counters["reduce_scatter"]) == (4 * (STEPS + 1), 4 * STEPS)


def test_recomputation_repeats_dropout_bit_for_bit():
    case, runs = Case(lambda: gpt2(dropout=0.3, layers=2), tokens), []
    for choice in ("none", "all"):
        trainer, curve = train(
            0, case, dealt(case.data(STEPS * BATCH), STEPS, 1), pins={"*.h.*": {"recompute": choice}}
        )
        runs.append((curve, trainer.state_dict()))
    spans = trainer.plan().data["simulated"]["rounds"][0]["spans"]
    assert {"aten.native_dropout", "fsdpc.attention"} <= {s["name"] for s in spans if s.get("pass") == "repeat"}
    assert_identical(*runs)


@pytest.mark.soak
def test_a_models_own_checkpointing_stays_whatever_the_budget(tmp_path):
    plans = []
    for checkpoints in (False, True):
        model = llama(use_cache=False).train()
        if checkpoints:
            model.activation_checkpointing_enable()
        fsdpc.export(model, torch.optim.AdamW(model.parameters()), tokens(64), tmp_path, precision="fp32")
        plans.append(plan_of(tmp_path, 2, "--memory-budget=1t"))
    plain, own = (
        [s["name"] for s in plan["simulated"]["rounds"][0]["spans"]].count("fsdpc.attention") for plan in plans
    )
    assert (plain, own) == (3, 6)
    assert plans[1]["memory"]["parts"]["activations"] < 0.7 * plans[0]["memory"]["parts"]["activations"]


def smallest_in(error):
    return int(re.search(r"\((\d+) bytes\)", str(error)).group(1))


def changing_steps(size):
    batches = [rows(ATTENDER.data(40), BATCH * number, BATCH) for number in range(20)]
    return [[[batches.pop() for _ in range(1 if rank else count)] for rank in range(size)] for count in (1, 3, 1, 2)]


def freeze(model, step):
    model.layers[0].requires_grad_(step in (1, 2))


def train_with_changes(rank, size):
    model, optimizer = ATTENDER.build()
    freeze(model, 0)
    trainer = fsdpc.Trainer(model, optimizer, ATTENDER.data(BATCH), predict_tokens, memory_budget="1g", machine="cpu")
    curve, plans = [], []
    for number, step in enumerate(changing_steps(size)):
        freeze(model, number)
        curve.append(numbers(trainer.step(step[rank])))
        plans.append(trainer.plan().data)
    held_out = trainer.evaluate(ATTENDER.data(BATCH)).loss.item()
    return curve, trainer.state_dict(), held_out, plans


@pytest.mark.soak
def test_a_trainer_plans_anew_as_its_steps_change():
    size, curve = 2, []
    model, optimizer = ATTENDER.build()
    for number, step in enumerate(changing_steps(size)):
        freeze(model, number)
        curve += oracle_on_ranks(ATTENDER, model, optimizer, [step])
    results = run_ranks(size, train_with_changes)
    actual, weights, held_out, plans = results[1]
    assert_same_curve(actual, curve)
    assert_same_weights(weights, model.state_dict())
    assert held_out == pytest.approx(predict_tokens(model, ATTENDER.data(BATCH)).item(), rel=2e-5)
    assert [plan["simulated"] for plan in plans] == [plan["simulated"] for plan in results[0][3]]
    assert [plan["micro_batches"] for plan in plans] == [1, 3, 3, 3]
    # What was trained keeps its state when it is frozen again.
    states = [plan["memory"]["parts"]["optimizer state"] for plan in plans]
    assert states[0] < states[1] == states[3]


def test_a_trainer_at_its_smallest_budget_refuses_what_needs_more(tmp_path):
    def start(budget):
        options = {"memory_budget": budget, "machine": "cpu", "bucket_bytes": 0}
        return fsdpc.Trainer(*ATTENDER.build(), ATTENDER.data(BATCH), predict_tokens, **options)

    with pytest.raises(fsdpc.CompileError, match="cannot be met") as refusal:
        start("1 MB")
    trainer, batch = start(smallest_in(refusal.value)), ATTENDER.data(BATCH)
    with pytest.raises(fsdpc.StepError, match=r"with 2 micro-batches in a step: .* cannot be met"):
        trainer.step([batch, batch])
    assert_same_curve([numbers(trainer.step(batch))], oracle(ATTENDER, batch, 1, BATCH)[0])
    assert trainer.evaluate(batch).loss.isfinite()
    # There is no room for a copy of the state, so the checkpoint is whole on return.
    trainer.save(tmp_path, wait=False)
    assert (tmp_path / "step-00000001" / "manifest.json").exists()
    assert trainer.load(tmp_path).step == 1


def test_an_executable_refuses_what_its_budget_was_not_planned_for(exported):
    folder, data = exported("llama"), LLAMA.data(8 * BATCH)
    command = *command_for(folder, data, 1, "--memory-budget=1g"), "--steps=1"
    assert "compile with --micro-batches 2" in fail(*command, "--global-batch", 2 * BATCH)
    assert "--disable=update-early" in fail(*command, "--max-grad-norm=1")
    flags = "--machine=cpu", "--workspace=0"
    tight = f"--memory-budget={smallest_budget(folder, 1, '--bucket-bytes=0', *flags)}"
    message = fail(*command_for(folder, data, 1, *flags, tight), "--steps=1")
    assert re.search(r"its temporaries need at least \d+ bytes, but the memory budget leaves \d+", message)


MEASURE = """
    import json, re, sys, torch, fsdpc
    from transformers import LlamaConfig, LlamaForCausalLM

    def resident(field):
        return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read()).group(1)) << 10

    idle, ids = resident("VmRSS"), torch.randint(512, (8, 256))
    config = LlamaConfig(vocab_size=512, hidden_size=128, intermediate_size=1024, num_hidden_layers=4, use_cache=False)
    model, batch = LlamaForCausalLM(config).train(), {"input_ids": ids, "labels": ids}
    trainer = fsdpc.Trainer(model, torch.optim.AdamW(model.parameters()), batch, memory_budget=sys.argv[1], threads=1)
    for _ in range(3):
        trainer.step(batch)
    print(json.dumps([resident("VmHWM") - idle, trainer.plan().data["repeated_calls"]]))
"""


def test_the_resident_size_keeps_to_the_budget():
    peak, repeated_calls = json.loads(succeed(sys.executable, "-c", textwrap.dedent(MEASURE), "150MiB").stdout)
    assert repeated_calls > 0
    assert 120 << 20 < peak <= 150 << 20
