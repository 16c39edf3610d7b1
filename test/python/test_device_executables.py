"""Executables give PyTorch's numbers on GPUs, and on the CPU when it behaves as they do."""

import functools
import shutil

import pytest
import torch
from safetensors.torch import load_file

from models import BATCH, assert_same_curve, assert_same_weights
from places import PLACES
from programs import ROOT, compile_executable, read_curve, read_metrics, succeed
from runs import distance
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
    succeed(
        compile_executable(folder, scenario.ranks, *compiler_flags),
        *("--weights", folder / "weights.safetensors", "--data", folder / "data", "--no-shuffle"),
        *("--global-batch", scenario.ranks * scenario.micro_batches * BATCH, "--timeout", 120),
        *("--metrics", output / "metrics", "--save-weights", output / "out", *place.flags, *flags),
        env=place.environment,
    )
    return read_curve(output / "metrics"), load_file(output / "out")


def assert_as_expected(scenario, folder, curve, weights):
    expected = torch.load(folder / "expected")
    exact_curve, exact = min(expected["fp32"], key=lambda run: distance(weights, run[1]))
    if scenario.precision == "bf16":
        rounded = expected["bf16"][1]
        assert 0.1 < distance(weights, exact) / distance({key: rounded[key] for key in weights}, exact) <= 2
        torch.testing.assert_close(torch.tensor(curve)[:, 0], torch.tensor(exact_curve)[:, 0], rtol=2**-8, atol=0)
    elif scenario.has_muon:
        # It rounds to bfloat16, so the last bit of a gradient can move an element of its update by a part in 256.
        torch.testing.assert_close(torch.tensor(curve), torch.tensor(exact_curve), rtol=2**-8, atol=0)
        assert distance(weights, exact) < 2**-7 * distance(expected["start"], exact)
    else:
        assert_same_curve(curve, exact_curve)
        assert_same_weights(weights, {key: exact[key] for key in weights})


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize("name", SCENARIOS)
def test_matches_pytorch(name, where, prepared, tmp_path):
    scenario, place = SCENARIOS[name], PLACES[where]
    place.require(scenario.ranks)
    folder = prepared(name)
    assert_as_expected(scenario, folder, *train(scenario, folder, place, tmp_path, "--steps", STEPS))
    replayed = [record.get("replayed", False) for record in read_metrics(tmp_path / "metrics")]
    assert replayed == [False, False, *[place.replays] * (STEPS - 2)]


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize("name", ["resnet", "llama-full_shard"])
def test_saves_in_the_background_and_resumes_without_graphs(name, where, prepared, tmp_path):
    scenario, place = SCENARIOS[name], PLACES[where]
    place.require(scenario.ranks)
    folder, saving = prepared(name), ("--checkpoint-dir", tmp_path / "run")
    curve, _ = train(scenario, folder, place, tmp_path, *saving, "--steps", 4, "--checkpoint-every", 3)
    shutil.rmtree(max((tmp_path / "run").glob("step*")))
    (tmp_path / "metrics").unlink()
    rest, weights = train(scenario, folder, place, tmp_path, *saving, "--steps", STEPS, "--no-cuda-graphs")
    assert_as_expected(scenario, folder, curve[:3] + rest, weights)
    assert not any("replayed" in record for record in read_metrics(tmp_path / "metrics"))
