"""Runs of executables, each with its files and what PyTorch gives. The GPU bundle carries them ready-made."""

import copy
import dataclasses
from dataclasses import dataclass

import torch
from safetensors.torch import save_file

import fsdpc
from models import (
    BATCH,
    CASES,
    MUON_DRAWS,
    Attender,
    Case,
    oracle_on_ranks,
    predict_tokens,
    rows,
    tokens,
    with_last_bits_changed,
)

STEPS = 6


@dataclass(frozen=True)
class Scenario:
    model: str
    ranks: int
    compiler_flags: str = ""
    micro_batches: int = 1
    max_grad_norm: float | None = None
    precision: str = "fp32"
    has_muon: bool = False


SCENARIOS = {
    "gpt2": Scenario("gpt2", 1),
    "llama": Scenario("llama", 1, micro_batches=2, max_grad_norm=0.5),
    "resnet": Scenario("resnet", 1),
    "bf16": Scenario("attender", 1, precision="bf16"),
    "llama-full_shard": Scenario("llama", 2, "--prefetch=2"),
    "gpt2-shard_grad_op": Scenario("gpt2", 3, "--strategy=shard_grad_op", micro_batches=2),
    "bert-shard_optimizer": Scenario("bert", 2, "--strategy=shard_optimizer --layout=per_param", max_grad_norm=0.5),
    "llama-hybrid_shard": Scenario("llama", 4, "--strategy=hybrid_shard --shard-size=2"),
    "attender-no_shard": Scenario("attender", 2, "--strategy=no_shard"),
    "gpt2-bf16": Scenario("gpt2", 2, precision="bf16"),
    "muon": Scenario("mlp", 3, has_muon=True),
}


def muon(model):
    matrices = [p for p in model.parameters() if p.dim() == 2]
    others = [p for p in model.parameters() if p.dim() != 2]
    return [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(others, eps=1e-5)]


def case_of(scenario):
    from zoo import ZOO

    case = {**CASES, **ZOO, "attender": Case(Attender, tokens, predict_tokens)}[scenario.model]
    return dataclasses.replace(case, make_optimizer=muon) if scenario.has_muon else case


def prepare(scenario, folder):
    """Writes the export, the data, and `expected`: the first weights, and runs of PyTorch in both precisions."""
    case, in_step = case_of(scenario), scenario.ranks * scenario.micro_batches
    data = case.data(STEPS * in_step * BATCH)
    options = {"precision": scenario.precision, "max_grad_norm": scenario.max_grad_norm}
    fsdpc.export(*case.build(), rows(data, 0, BATCH), folder, case.loss_fn, **options)
    save_file({key: tensor.contiguous() for key, tensor in data.items()}, folder / "data")

    batches = [rows(data, number * BATCH, BATCH) for number in range(STEPS * in_step)]
    steps = [
        [batches[step * in_step + rank : (step + 1) * in_step : scenario.ranks] for rank in range(scenario.ranks)]
        for step in range(STEPS)
    ]
    expected = {"start": copy.deepcopy(case.build()[0].state_dict())}

    def run_of(draw, autocast=False):
        model, optimizer = case.build()
        with_last_bits_changed(model, draw)
        return oracle_on_ranks(case, model, optimizer, steps, scenario.max_grad_norm, autocast), model.state_dict()

    # One rounding in Muon can send PyTorch's own run down another path.
    expected["fp32"] = [run_of(draw) for draw in range(MUON_DRAWS if scenario.has_muon else 1)]
    expected["bf16"] = run_of(0, autocast=True) if scenario.precision == "bf16" else None
    torch.save(expected, folder / "expected")
