"""Executables give PyTorch's numbers on GPUs, on their stand-in, and on the CPU when it behaves as they do."""

import functools
import itertools
import re
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from bounds import Bound
from models import BATCH, assert_same_curve, assert_same_weights
from places import PLACES, REAL_PLACES
from programs import ROOT, compile_executable, read_curve, read_metrics, succeed
from repeats import combinations
from scenarios import SCENARIOS, STEPS, prepare


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    @functools.cache
    def folder_of(name):
        folder, ready_made = tmp_path_factory.mktemp(name), ROOT / "scenarios" / name
        if ready_made.exists():
            shutil.copytree(ready_made, folder, dirs_exist_ok=True)
        else:
            prepare(SCENARIOS[name], folder)
        return folder

    return folder_of


def train(scenario, folder, place, output, *flags):
    compiler_flags = f"--target={place.target}", "--bucket-bytes=0", *scenario.compiler_flags.split()
    result = succeed(
        compile_executable(folder, scenario.ranks, *compiler_flags),
        *("--weights", folder / "weights.safetensors", "--data", folder / "data", "--no-shuffle"),
        *("--global-batch", scenario.ranks * scenario.micro_batches * BATCH, "--timeout", 120),
        *("--metrics", output / "metrics", "--save-weights", output / "out", *place.flags, *flags),
        env=place.environment,
    )
    (output / "log").write_text(result.stderr)
    return read_curve(output / "metrics"), load_file(output / "out")


def assert_as_expected(folder, curve, weights):
    expected = torch.load(folder / "expected", weights_only=False)
    if isinstance(expected, Bound):
        expected.check(curve, weights)
    else:
        assert_same_curve(curve, expected[0])
        assert_same_weights(weights, {key: expected[1][key] for key in weights})


# The stand-in is slow, so a few scenarios reach all of the back end's collectives and kernels.
QUICK = [
    *itertools.product(SCENARIOS, REAL_PLACES),
    *itertools.product(["llama", "bf16-params", "gpt2-bf16", "attender-no_shard", "muon"], ["standin"]),
    ("attender-no_shard", "standin-shared"),
    ("muon", "standin-staged"),
]


@pytest.mark.parametrize(("name", "where"), combinations(SCENARIOS, PLACES, quick=QUICK))
def test_matches_pytorch(name, where, prepared, tmp_path):
    scenario, place = SCENARIOS[name], PLACES[where]
    place.require(scenario.ranks)
    folder = prepared(name)
    assert_as_expected(folder, *train(scenario, folder, place, tmp_path, "--steps", STEPS))
    replayed = [record.get("replayed", False) for record in read_metrics(tmp_path / "metrics")]
    assert replayed == [False, False, *[place.replays] * (STEPS - 2)]


RESUMED = ["resnet", "llama-full_shard"]
QUICK_RESUMED = [*itertools.product(RESUMED, REAL_PLACES), ("llama-full_shard", "standin")]


@pytest.mark.parametrize(("name", "where"), combinations(RESUMED, PLACES, quick=QUICK_RESUMED))
def test_saves_in_the_background_and_resumes_without_graphs(name, where, prepared, tmp_path):
    scenario, place = SCENARIOS[name], PLACES[where]
    place.require(scenario.ranks)
    folder, saving = prepared(name), ("--checkpoint-dir", tmp_path / "run")
    curve, _ = train(scenario, folder, place, tmp_path, *saving, "--steps", 4, "--checkpoint-every", 3)
    shutil.rmtree(max((tmp_path / "run").glob("step*")))
    (tmp_path / "metrics").unlink()
    rest, weights = train(scenario, folder, place, tmp_path, *saving, "--steps", STEPS, "--no-cuda-graphs")
    assert_as_expected(folder, curve[:3] + rest, weights)
    assert not any("replayed" in record for record in read_metrics(tmp_path / "metrics"))


@pytest.mark.parametrize(
    ("call", "rule"), [("cudaStreamWaitEvent", "stream-order|group-order"), ("cuKernelGetFunction", "lazy-loading")]
)
def test_the_standin_ends_a_run_that_leaves_out_a_call(call, rule, prepared, tmp_path):
    scenario, place = SCENARIOS["attender-no_shard"], replace(PLACES["standin"], faults=f"skip:{call}")
    place.require(scenario.ranks)
    with pytest.raises(AssertionError, match=f"the rule `({rule})` is broken"):
        train(scenario, prepared("attender-no_shard"), place, tmp_path, "--steps", STEPS)


@pytest.mark.parametrize("fault", ["wait:aten::mm@1", "wait:aten::mm"], ids=["one-rank", "all-ranks"])
def test_a_broken_capture_on_the_standin_falls_back_on_all_ranks(fault, prepared, tmp_path):
    """Matmuls wait for the GPU where sync debug mode does not see it."""
    scenario, place = SCENARIOS["attender-no_shard"], replace(PLACES["standin"], faults=fault)
    place.require(scenario.ranks)
    folder = prepared("attender-no_shard")
    assert_as_expected(folder, *train(scenario, folder, place, tmp_path, "--steps", STEPS))
    assert not any("replayed" in record for record in read_metrics(tmp_path / "metrics"))
    assert re.fullmatch(
        r"warning: the step cannot be a CUDA graph.*\.py:\d+.* aten.mm failed: .*capture\n",
        (tmp_path / "log").read_text(),
    )
