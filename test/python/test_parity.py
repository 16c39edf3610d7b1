"""Ten steps give what single-process PyTorch gives on the same global batch."""

import pytest
from safetensors.torch import load_file, save_file

import fsdpc
from models import (
    BATCH,
    CASES,
    Case,
    assert_identical,
    assert_same_curve,
    assert_same_weights,
    gpt2,
    numbers,
    oracle,
    rows,
    tokens,
)
from programs import compile_executable, read_curve, succeed
from ranks import run_ranks
from repeats import combinations

STEPS = 10
WITH_DROPOUT = Case(lambda: gpt2(dropout=0.1, layers=1), tokens)


def train(rank, size, name, options):
    case = CASES.get(name, WITH_DROPOUT)
    data = case.data(STEPS * size * BATCH)
    trainer = fsdpc.Trainer(*case.build(), rows(data, 0, BATCH), case.loss_fn, **options)
    curve = [numbers(trainer.step(rows(data, (step * size + rank) * BATCH, BATCH))) for step in range(STEPS)]
    return curve, trainer.state_dict()


# A bucket size of 0 gives each block its own collectives, as the blocks of a large model have.
@pytest.mark.parametrize(
    ("name", "size", "bucket_bytes", "stress"),
    combinations(
        CASES,
        [(1, 0, False), (2, 0, True), (3, 0, False), (2, None, False)],
        quick=[("gpt2", 1, 0, False), ("llama", 2, 0, True), ("mlp", 3, 0, False), ("mlp", 2, None, False)],
    ),
)
def test_trainer_matches_pytorch(name, size, bucket_bytes, stress):
    case = CASES[name]
    curve, weights = oracle(case, case.data(STEPS * size * BATCH), STEPS, size * BATCH)
    results = run_ranks(size, train, name, {"bucket_bytes": bucket_bytes, "stress": stress})
    assert_same_curve(results[0][0], curve)
    assert_same_weights(results[0][1], weights)
    for other in results[1:]:
        assert_identical(other, results[0])


@pytest.mark.parametrize(
    ("name", "size", "flags"),
    combinations(
        CASES,
        [(1, ""), (2, "--bucket-bytes=0"), (3, "--bucket-bytes=0"), (3, "--bucket-bytes=0 --prefetch=2")],
        quick=[
            ("mlp", 2, "--bucket-bytes=0"),
            ("gpt2", 3, "--bucket-bytes=0"),
            ("llama", 3, "--bucket-bytes=0 --prefetch=2"),
        ],
    ),
)
def test_executable_matches_pytorch(name, size, flags, exported, tmp_path):
    case, folder = CASES[name], exported(name)
    data = case.data(STEPS * size * BATCH)
    save_file(data, tmp_path / "data.safetensors")
    succeed(
        compile_executable(folder, size, *flags.split()),
        *("--weights", folder / "weights.safetensors", "--data", tmp_path / "data.safetensors", "--no-shuffle"),
        *("--steps", STEPS, "--metrics", tmp_path / "metrics.jsonl", "--save-weights", tmp_path / "out.safetensors"),
    )
    curve, weights = oracle(case, data, STEPS, size * BATCH)
    assert_same_curve(read_curve(tmp_path / "metrics.jsonl"), curve)
    saved = load_file(tmp_path / "out.safetensors")
    assert set(weights) - set(saved) == ({"lm_head.weight"} if name == "gpt2" else set())
    assert_same_weights(saved, {key: weights[key] for key in saved})


@pytest.mark.parametrize("library", ["aten", "onednn"])
def test_a_librarys_gemm_matches_pytorch(library):
    case = CASES["llama"]
    curve, weights = oracle(case, case.data(STEPS * BATCH), STEPS, BATCH)
    actual = train(0, 1, "llama", {"gemm": library})
    assert_same_curve(actual[0], curve)
    assert_same_weights(actual[1], weights)


@pytest.mark.soak
def test_trainer_repeats_bit_for_bit_with_one_seed():
    first, again, other = (run_ranks(3, train, "dropout", {"seed": seed, "bucket_bytes": 0})[0] for seed in (5, 5, 6))
    assert_identical(again, first)
    assert other[0] != first[0]


def test_executable_repeats_bit_for_bit_with_one_seed(tmp_path):
    fsdpc.export(*WITH_DROPOUT.build(), WITH_DROPOUT.data(BATCH), tmp_path, precision="fp32")
    save_file(WITH_DROPOUT.data(25), tmp_path / "data.safetensors")
    program = compile_executable(tmp_path, 3, "--bucket-bytes=0")

    def outcome(run, seed):
        inputs = "--weights", tmp_path / "weights.safetensors", "--data", tmp_path / "data.safetensors"
        outputs = "--metrics", tmp_path / f"{run}.jsonl", "--save-weights", tmp_path / run
        succeed(program, *inputs, *outputs, "--steps", STEPS, "--seed", seed)
        return read_curve(tmp_path / f"{run}.jsonl"), (tmp_path / run).read_bytes()

    first = outcome("first", 5)
    assert outcome("again", 5) == first
    assert outcome("other", 6)[0] != first[0]
