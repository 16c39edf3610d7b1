"""Offloaded steps give PyTorch's numbers on GPUs, on their stand-in, and on the CPU when it behaves as they do.

It needs no transformers.
"""

import pytest
import torch

import fsdpc
from fsdpc._cli import probe
from fsdpc._cli.calibrate_tiers import measure_host
from models import (
    BATCH,
    LENGTH,
    Attender,
    Case,
    FrozenWeights,
    assert_identical,
    assert_same_curve,
    assert_same_optimizer_state,
    assert_same_weights,
    dealt,
    numbers,
    optimizer_state_of,
    oracle_on_ranks,
    predict_tokens,
    tokens,
)
from places import PLACES
from ranks import run_ranks
from runs import train

STEPS = 3
ATTENDER = Case(lambda: Attender(layers=3), tokens, predict_tokens)
STORES = "weights", "gradients", "optimizer", "activations"
# Each store is in each space for some module.
MIXED = {
    "layers.0": {"weights": "disk", "gradients": "host", "activations": "disk"},
    "layers.1": {"weights": "host", "optimizer": "disk", "activations": "host"},
    "layers.2": {"gradients": "disk", "optimizer": "host"},
    "head": {"weights": "disk", "gradients": "disk", "optimizer": "disk"},
}


def all_in(space, *left_out):
    return {"*": {store: space for store in STORES if store not in left_out}}


def ragged_steps(size):
    """Ranks have other numbers of micro-batches, or none, and each of those has another length."""
    torch.manual_seed(2)
    counts = [(3, 1, 2, 1), (1, 1, 1, 1), (2, 0, 3, 1)]
    return [[[tokens(BATCH, LENGTH - each) for each in range(count)] for count in step[:size]] for step in counts]


def steps_for(size, options):
    return ragged_steps(size) if "max_shapes" in options else dealt(ATTENDER.data(STEPS * size * BATCH), STEPS, size)


RAGGED = {"max_shapes": dict.fromkeys(("input_ids", "labels"), (BATCH, LENGTH))}
RUNS = {
    "stress-early-1": (1, "stress", {"pins": all_in("disk")}),
    "stress-early-3": (3, "stress", {"pins": MIXED, "layout": "per_param"}),
    "stress-clipped-1": (1, "stress", {"pins": MIXED, "max_grad_norm": 0.1}),
    "stress-clipped-2": (2, "stress", {"pins": all_in("disk"), "max_grad_norm": 0.1, "bucket_bytes": None}),
    "stress-ragged-3": (3, "stress", {"pins": MIXED, "max_grad_norm": 0.1, **RAGGED}),
    "stress-hybrid-4": (4, "stress", {"pins": all_in("disk"), "strategy": "hybrid_shard", "shard_size": 2, **RAGGED}),
    "stress-zero2-2": (2, "stress", {"pins": all_in("disk"), "strategy": "shard_grad_op"}),
    "stress-zero1-3": (3, "stress", {"pins": all_in("disk", "weights"), "strategy": "shard_optimizer", **RAGGED}),
    "stress-ddp-2": (2, "stress", {"pins": all_in("disk", "weights"), "strategy": "no_shard"}),
    **{
        f"{where}-{name}": (size, where, options)
        for where in ("standin", "cuda")
        for name, (size, options) in {
            "early-1": (1, {"pins": MIXED}),
            "replayed-2": (2, {"pins": all_in("host"), "max_grad_norm": 0.1}),
            "host-update-1": (1, {"pins": {"*": all_in("host")["*"] | {"update": "host"}}, "max_grad_norm": 0.1}),
            "ragged-3": (
                3,
                {"pins": MIXED | {"head": MIXED["head"] | {"update": "host"}}, "max_grad_norm": 0.1, **RAGGED},
            ),
        }.items()
    },
}


def train_offloaded(rank, size, folder, options):
    steps = steps_for(size, options)
    trainer, curve = train(rank, ATTENDER, steps[:-1], offload_to=["host", folder], **options)
    trainer.save(folder / "run", wait=False)
    last = numbers(trainer.step(steps[-1][rank]))
    state = trainer.state_dict(), trainer.optimizer_state_dict()["state"]
    trainer.load(folder / "run")
    assert numbers(trainer.step(steps[-1][rank])) == last
    assert_identical((trainer.state_dict(), trainer.optimizer_state_dict()["state"]), state)
    return [*curve, last], *state, trainer.evaluate(ATTENDER.data(BATCH)).loss.item(), trainer.plan().data["offloaded"]


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.soak(but="stress-early-1|stress-ragged-3|standin-ragged-3|cuda")
def test_offloaded_steps_match_pytorch(name, tmp_path):
    size, where, options = RUNS[name]
    place = PLACES[where]
    place.require(size)
    model, optimizer = ATTENDER.build()
    expected = oracle_on_ranks(ATTENDER, model, optimizer, steps_for(size, options), options.get("max_grad_norm"))
    results = run_ranks(size, train_offloaded, tmp_path, options | place.options, variables=place.variables)
    curve, weights, state, held_out, offloaded = results[-1]
    assert_same_curve(curve, expected)
    assert_same_weights(weights, model.state_dict())
    assert_same_optimizer_state(state, optimizer_state_of(model, optimizer))
    assert held_out == pytest.approx(predict_tokens(model, ATTENDER.data(BATCH)).item(), rel=2e-5)
    assert all(offloaded["host"][part] + offloaded["disk"][part] for part in ("optimizer state", "activations"))
    has_shards = "max_shapes" in options or "max_grad_norm" in options
    assert any(tier["gradient shards"] for tier in offloaded.values()) == has_shards
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def read_quantized(_rank, _size, form, options):
    torch.manual_seed(0)
    model, batch = FrozenWeights(torch.bfloat16), {"x": torch.ones(1)}
    trainer = fsdpc.Trainer(
        model, torch.optim.SGD([model.scale]), batch, model.loss, quantize_frozen={"layers": form}, **options
    )
    stored = [tensor for key, tensor in trainer.state_dict().items() if key != "scale"]
    assert_identical([tensor.cpu() for tensor in trainer.predict(batch)], stored)


@pytest.mark.parametrize("where", ["standin", "cuda"])
@pytest.mark.parametrize("form", ["nf4", "int8"])
@pytest.mark.soak(but="cuda")
def test_a_gpu_dequantises_as_the_host_does(form, where):
    PLACES[where].require(1)
    run_ranks(1, read_quantized, form, PLACES[where].options, variables=PLACES[where].variables)


def measure_small_host(_rank, _size):
    probe.SIZES["cuda"] = probe.Sizes(64, 8, 1)
    return measure_host(1)


@pytest.mark.parametrize("where", ["standin", "cuda"])
@pytest.mark.soak(but="cuda")
def test_calibration_measures_a_gpus_host(where):
    PLACES[where].require(1)
    (rates,) = run_ranks(1, measure_small_host, variables=PLACES[where].variables)
    assert all(0 < rates[key] < 1e13 for key in ("copy_bytes_per_second", "update_bytes_per_second"))
