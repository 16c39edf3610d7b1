"""Holds the simulator against published training runs on H100s, or fits its free figures to some of them."""

from __future__ import annotations

import argparse
import json
import math
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

import fsdpc

ROOT = Path(__file__).resolve().parents[1]
H100 = json.loads((ROOT / "planner" / "machines" / "h100.json").read_text())
DEMANDS_WATTS = range(700, 781, 20)
# Attention stays well below the rate of matmuls.
ATTENTION_TFLOPS = range(300, 601, 100)

FULL = ("--pin=model.layers.*:recompute=all",)
# torchtitan keeps attention's result and every other matmul's. Here the keys and attention's projection are kept too,
# which are 1% of the step.
SELECTIVE = (*FULL, *(f"--pin=*.{name}:recompute=none" for name in ("self_attn", "gate_proj", "down_proj")))
SERIAL_TENSOR = ("--mesh=tensor=8", "--disable=chunk-matmuls")


def llama(hidden: int, intermediate: int, layers: int) -> Callable[[], Any]:
    sizes: dict[str, Any] = {"hidden_size": hidden, "intermediate_size": intermediate, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": hidden // 128, "num_key_value_heads": 8, "vocab_size": 128256}
    return lambda: transformers.LlamaConfig(**sizes, use_cache=False)


def qwen3_moe() -> Any:
    sizes: dict[str, Any] = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 48}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151936}
    return transformers.Qwen3MoeConfig(**sizes, num_experts=128, num_experts_per_tok=8, use_cache=False)


CONFIGS = {"Llama 3 8B": llama(4096, 14336, 32), "Llama 3 70B": llama(8192, 28672, 80), "Qwen3-30B-A3B": qwen3_moe}


@dataclass(frozen=True)
class Run:
    model: str
    gpus: int
    layout: str
    # The samples and the length of a micro-batch.
    batch: tuple[int, int]
    flags: Sequence[str]
    tokens_per_second: float
    # Whether it ran on torchtitan's H100s, and not on NeMo's.
    is_capped: bool = True
    is_fitted: bool = False


# The fitted runs were chosen before any was simulated: one for each of the axes shard, tensor and context.
RUNS = (
    Run("Llama 3 8B", 8, "FSDP, selective", (2, 8192), SELECTIVE, 6667, is_fitted=True),
    Run("Llama 3 8B", 128, "FSDP, selective", (2, 8192), SELECTIVE, 6514),
    Run(
        "Llama 3 8B",
        64,
        "tensor 8, selective",
        (12, 8192),
        (*SELECTIVE, *SERIAL_TENSOR, "--busy-ranks=8"),
        4378,
        is_fitted=True,
    ),
    Run("Llama 3 70B", 256, "tensor 8, full", (16, 8192), (*FULL, *SERIAL_TENSOR, "--busy-ranks=32"), 597.3),
    Run("Llama 3 8B", 8, "FSDP, full; in fp8", (1, 32768), FULL, 3890),
    Run("Llama 3 8B", 8, "context 8, full; in fp8", (1, 262144), (*FULL, "--mesh=context=8", "--busy-ranks=1"), 548),
    Run(
        "Llama 3 70B",
        64,
        "context 2, full, 4 accumulated",
        (1, 8192),
        (*FULL, "--mesh=context=2", "--micro-batches=2"),
        866.77,
        is_capped=False,
        is_fitted=True,
    ),
    Run(
        "Qwen3-30B-A3B",
        8,
        "expert 8, full, 16 accumulated",
        (4, 4096),
        (*FULL, "--mesh=expert=8", "--micro-batches=16"),
        12040,
        is_capped=False,
    ),
)


def capped(machine: Mapping[str, Any]) -> dict[str, Any]:
    """torchtitan's H100s have 96 GB at 2.4 TB/s, and a limit of 500 W. It used FlashAttention-2, and not cuDNN."""
    machine = {**machine, "attention_flops": machine["attention_flops"] | {"bf16": 300e12}, "window_share": 1}
    rates = dict.fromkeys(("stream_bytes_per_second", "update_bytes_per_second"), 0.9 * 2.4e12)
    return {**machine, **rates, "memory": "94GiB", "power": machine["power"] | {"limit_watts": 500}}


def export(run: Run, root: Path) -> Path:
    folder = root / f"{run.model} {run.batch}"
    if not folder.exists():
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(CONFIGS[run.model]()).train()
        tokens, optimizer = torch.zeros(run.batch, dtype=torch.long), torch.optim.AdamW(model.parameters())
        batch = {"input_ids": tokens, "labels": tokens}
        fsdpc.export(model, optimizer, batch, folder, precision="bf16-params", max_grad_norm=1.0)
    return folder / "model.mlir"


def simulate(runs: Sequence[Run], machine: Mapping[str, Any], root: Path) -> list[float]:
    """The tokens that each GPU trains on in a second."""

    def one(run: Run, model: Path) -> float:
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
            print(json.dumps(capped(machine) if run.is_capped else machine), file=file, flush=True)
            flags = f"--world-size={run.gpus}", f"--machine={file.name}", *run.flags, "--plan-only", "--json=-"
            plan = json.loads(subprocess.check_output([ROOT / "build" / "bin" / "fsdp-compile", model, *flags]))
        return float(plan["simulated"]["tokens_per_second"])

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(one, runs, [export(run, root) for run in runs]))


def fit(root: Path) -> None:
    """Fits the power that full speed would take to torchtitan's runs, and then the rate of attention to NeMo's."""

    def best(is_capped: bool, candidates: Sequence[dict[str, Any]], machine: dict[str, Any]) -> dict[str, Any]:
        runs = [run for run in RUNS if run.is_fitted and run.is_capped == is_capped]

        def squares(fields: dict[str, Any]) -> float:
            tokens = simulate(runs, machine | fields, root)
            errors = [simulated / run.tokens_per_second - 1 for run, simulated in zip(runs, tokens, strict=True)]
            print(f"{fields}: {', '.join(f'{error:+.1%}' for error in errors)}", flush=True)
            return sum(math.log1p(error) ** 2 for error in errors)

        return min(candidates, key=squares)

    power = best(True, [{"power": H100["power"] | {"demand_watts": watts}} for watts in DEMANDS_WATTS], H100)
    rates = [{"attention_flops": H100["attention_flops"] | {"bf16": 1e12 * rate}} for rate in ATTENTION_TFLOPS]
    print(f"the best are {power | best(False, rates, H100 | power)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit", action="store_true", help="print the figures that suit the fitted runs best")
    parser.add_argument("--folder", type=Path, help="where to keep the exported models")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = options.folder or Path(scratch)
        if options.fit:
            fit(root)
            return
        print("| Model | GPUs | Layout, recomputation | Batch, length | Published | Simulated | Error | Fitted |")
        print("|---|--:|---|--:|--:|--:|--:|---|")
        for run, tokens in zip(RUNS, simulate(RUNS, H100, root), strict=True):
            figures = f"{run.tokens_per_second:,.0f} | {tokens:,.0f} | {tokens / run.tokens_per_second - 1:+.1%}"
            job = f"{run.model} | {run.gpus} | {run.layout} | {run.batch[0]}, {run.batch[1]}"
            print(f"| {job} | {figures} | {'yes' * run.is_fitted} |")


if __name__ == "__main__":
    main()
