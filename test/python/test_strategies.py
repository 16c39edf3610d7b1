"""Every strategy and layout means the same, with parameters freezing and unfreezing on the way."""

import fnmatch

import pytest
from safetensors.torch import load_file, save_file

import fsdpc
from models import (
    CASES,
    assert_identical,
    assert_same_curve,
    assert_same_optimizer_state,
    assert_same_weights,
    numbers,
    optimizer_state_of,
    oracle_step,
    rows,
)
from programs import compile_executable, read_curve, succeed
from ranks import run_ranks
from repeats import combinations

STEPS = 5
MESHES = [
    *(
        (strategy, size, None)
        for strategy in ("full_shard", "shard_grad_op", "shard_optimizer", "no_shard")
        for size in (1, 2, 3)
    ),
    ("hybrid_shard", 4, 2),
    ("hybrid_shard", 3, 3),
    ("hybrid_shard", 2, 1),
]
QUICK = [
    ("full_shard", 3, None, "flat"),
    ("shard_grad_op", 1, None, "per_param"),
    ("shard_optimizer", 2, None, "per_param"),
    ("no_shard", 2, None, "flat"),
]
# (step, pattern, requires_grad). Block 1 starts frozen, and backward passes through it; one bias of
# block 0 pauses in a segment that goes on training; the final norm's weight is never trained.
SCHEDULE = [
    (1, "*.h.1.*", False),
    (1, "*.ln_f.weight", False),
    (3, "*.h.0.ln_2.bias", False),
    (3, "*.h.1.mlp.*", True),
    (3, "*.h.2.*", False),
    (5, "*.h.0.ln_2.bias", True),
]
GPT2 = CASES["gpt2"]


def follow_schedule(model, step):
    for name, parameter in model.named_parameters():
        for start, pattern, requires_grad in SCHEDULE:
            if start == step and fnmatch.fnmatch(name, pattern):
                parameter.requires_grad_(requires_grad)


def oracle_with_schedule(global_batch):
    (model, optimizer), data, curve = GPT2.build(), GPT2.data(STEPS * global_batch), []
    for step in range(STEPS):
        follow_schedule(model, step + 1)
        curve.append(oracle_step(model, optimizer, GPT2.loss(model, rows(data, step * global_batch, global_batch))))
    return curve, model.state_dict(), optimizer_state_of(model, optimizer)


def train(rank, size, options):
    (model, optimizer), data, curve = GPT2.build(), GPT2.data(STEPS * size * 2), []
    follow_schedule(model, 1)
    trainer = fsdpc.Trainer(model, optimizer, rows(data, 0, 1), bucket_bytes=20_000, **options)
    for step in range(STEPS):
        follow_schedule(model, step + 1)
        curve.append(numbers(trainer.step([rows(data, (step * size + rank) * 2 + n, 1) for n in range(2)])))
    return curve, trainer.state_dict(), trainer.optimizer_state_dict()["state"]


@pytest.mark.parametrize(
    ("strategy", "size", "shard_size", "layout"), combinations(MESHES, ["flat", "per_param"], quick=QUICK)
)
def test_matches_pytorch_in_weights_and_optimizer_state(strategy, size, shard_size, layout):
    curve, weights, state = oracle_with_schedule(size * 2)
    results = run_ranks(size, train, {"strategy": strategy, "shard_size": shard_size, "layout": layout})
    assert_same_curve(results[0][0], curve)
    assert_same_weights(results[0][1], weights)
    assert_same_optimizer_state(results[0][2], state)
    assert {int(each["step"]) for each in state.values()} == {2, 3, 5}
    assert "transformer.ln_f.weight" not in state
    for other in results[1:]:
        assert_identical(other, results[0])


@pytest.mark.parametrize("strategy", ["full_shard", "shard_optimizer"])
@pytest.mark.soak(but="full_shard")
def test_an_executable_follows_its_freeze_schedule_across_a_resume(strategy, tmp_path):
    model, optimizer = GPT2.build()
    model.transformer.h[1].requires_grad_(False)
    fsdpc.export(model, optimizer, GPT2.data(2), tmp_path, precision="fp32")
    save_file(GPT2.data(STEPS * 4), tmp_path / "data")
    rules = [f"--{'unfreeze' if wanted else 'freeze'}={pattern}@{step}" for step, pattern, wanted in SCHEDULE[1:]]
    program = compile_executable(tmp_path, 2, f"--strategy={strategy}", *rules)
    for steps in (3, STEPS):
        succeed(
            *(program, "--weights", tmp_path / "weights.safetensors", "--data", tmp_path / "data", "--no-shuffle"),
            *(
                "--steps",
                steps,
                "--checkpoint-dir",
                tmp_path / "run",
                "--metrics",
                tmp_path / "m",
                "--save-weights",
                tmp_path / "out",
            ),
        )
    curve, weights, _ = oracle_with_schedule(4)
    assert_same_curve(read_curve(tmp_path / "m"), curve)
    saved = load_file(tmp_path / "out")
    assert_same_weights(saved, {key: weights[key] for key in saved})


def count_collectives(_rank, _size, strategy):
    model, optimizer = CASES["llama"].build()
    batch = CASES["llama"].data(1)
    trainer, counts = fsdpc.Trainer(model, optimizer, batch, strategy=strategy, bucket_bytes=0), []
    for frozen in (False, True):
        model.model.layers[1].requires_grad_(not frozen)
        before = trainer.counters()
        trainer.step(batch)
        counts.append(
            tuple(trainer.counters()[name] - before[name] for name in ("all_gather", "reduce_scatter", "all_reduce"))
        )
    return counts


# Four segments. Under full_shard the first two blocks are gathered again for backward. An early update
# sums the count once more. Replicas sum each trained segment by itself.
@pytest.mark.parametrize(
    ("strategy", "all_trained", "one_frozen"),
    [
        ("full_shard", (6, 4, 3), (6, 3, 3)),
        ("shard_grad_op", (4, 4, 3), (4, 3, 3)),
        ("shard_optimizer", (1, 4, 2), (1, 3, 2)),
        ("no_shard", (0, 0, 5), (0, 0, 4)),
    ],
)
@pytest.mark.soak(but="full_shard")
def test_counts_the_collectives_of_a_step(strategy, all_trained, one_frozen):
    assert run_ranks(2, count_collectives, strategy) == [[all_trained, one_frozen]] * 2
