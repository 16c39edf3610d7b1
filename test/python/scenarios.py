"""Runs of executables, each with its files and what PyTorch gives. The GPU bundle carries them ready-made."""

from dataclasses import dataclass
from functools import partial

import torch
from safetensors.torch import save_file

import fsdpc
from bounds import bound_for_bf16, bound_for_muon, pytorchs_run
from models import BATCH, CASES, Attender, Case, Gated, clouds, predict_tokens, rows, squared_error, tokens

STEPS = 6


@dataclass(frozen=True)
class Scenario:
    model: str
    ranks: int
    compiler_flags: str = ""
    micro_batches: int = 1
    max_grad_norm: float | None = None
    precision: str = "fp32"


SCENARIOS = {
    "gpt2": Scenario("gpt2", 1),
    "llama": Scenario("llama", 1, micro_batches=2, max_grad_norm=0.5),
    "resnet": Scenario("resnet", 1),
    "bf16": Scenario("attender", 1, precision="bf16"),
    "bf16-params": Scenario("llama", 1, precision="bf16-params"),
    "llama-full_shard": Scenario("llama", 2, "--prefetch=2"),
    "gpt2-shard_grad_op": Scenario("gpt2", 3, "--strategy=shard_grad_op", micro_batches=2),
    "bert-shard_optimizer": Scenario("bert", 2, "--strategy=shard_optimizer --layout=per_param", max_grad_norm=0.5),
    "llama-hybrid_shard": Scenario("llama", 4, "--strategy=hybrid_shard --shard-size=2"),
    "attender-no_shard": Scenario("attender", 2, "--strategy=no_shard"),
    "gpt2-bf16": Scenario("gpt2", 2, precision="bf16"),
    "muon": Scenario("muon", 3),
}


def muon(model):
    matrices = [p for p in model.parameters() if p.dim() == 2]
    others = [p for p in model.parameters() if p.dim() != 2]
    return [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(others, eps=1e-5)]


def case_of(scenario):
    from zoo import ZOO

    own = {"attender": Case(Attender, tokens, predict_tokens), "muon": Case(Gated, clouds, squared_error, muon)}
    return {**CASES, **ZOO, **own}[scenario.model]


def prepare(scenario, folder):
    """Writes the export, the data, and `expected`: PyTorch's curve and weights, or a `Bound` if the run rounds."""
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
    expect = pytorchs_run if scenario.precision == "fp32" else partial(bound_for_bf16, precision=scenario.precision)
    expect = bound_for_muon if case.make_optimizer is muon else expect
    torch.save(expect(case, steps, scenario.max_grad_norm), folder / "expected")
