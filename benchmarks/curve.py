"""Fine-tunes distilgpt2 with fsdpc on two ranks and with plain PyTorch in one process, and plots both losses."""

from __future__ import annotations

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from matplotlib import pyplot

import fsdpc
from harness import describe_machine, on_ranks
from learning import FP32, Tolerance, check_learning
from workloads import RANKS

MODEL = "distilbert/distilgpt2"
MICRO_BATCHES = 2
LENGTH = 32
MAX_GRAD_NORM = 1.0
MAX_DIFFERENCE = 0.01


def start(steps: int) -> tuple[Any, torch.optim.Optimizer, Any]:
    no_dropout = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, **no_dropout).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    return model, optimizer, transformers.get_cosine_schedule_with_warmup(optimizer, steps // 10, steps)


def samples_for(steps: int) -> torch.Tensor:
    """[step, rank, micro-batch, token], drawn from Python's language reference.

    One more step at the end repeats the first one's samples, to show how far their loss fell.
    """
    text = "\n\n".join(dict.fromkeys(topics.values()))
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"])
    samples = tokens.unfold(0, LENGTH, LENGTH)
    drawn = torch.randint(len(samples), (steps, RANKS, MICRO_BATCHES), generator=torch.Generator().manual_seed(0))
    return samples[torch.cat([drawn, drawn[:1]])]


def batch_of(ids: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"input_ids": ids.view(-1, LENGTH), "labels": ids.view(-1, LENGTH)}


def train_with_fsdpc(rank: int, steps: int) -> list[float]:
    (model, optimizer, scheduler), samples, losses = start(steps), samples_for(steps), []
    trainer = fsdpc.Trainer(model, optimizer, batch_of(samples[0, 0, 0]), max_grad_norm=MAX_GRAD_NORM)
    for step in samples:
        losses.append(trainer.step([batch_of(ids) for ids in step[rank]]).loss.item())
        scheduler.step()
    return losses


def train_with_pytorch(steps: int) -> list[float]:
    (model, optimizer, scheduler), losses = start(steps), []
    for step in samples_for(steps):
        optimizer.zero_grad()
        loss = model(**batch_of(step)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    return losses


def plot(path: Path, ours: list[float], theirs: list[float], differences: list[float]) -> None:
    steps = range(1, len(ours) + 1)
    figure, (above, below) = pyplot.subplots(
        2, sharex=True, figsize=(7, 4.5), height_ratios=(2, 1), layout="constrained"
    )
    above.plot(steps, theirs, color="#b8b8b8", linewidth=3.5, label="PyTorch, one process")
    above.plot(steps, ours, color="#0b5cad", linewidth=1, label=f"fsdpc, {RANKS} ranks")
    above.set(ylabel="loss", title=f"Fine-tuning {MODEL}")
    above.legend(frameon=False)
    below.plot(steps, differences, ".", color="#0b5cad", markersize=3)
    below.axhline(MAX_DIFFERENCE, color="#b8b8b8", linestyle="--")
    below.set(xlabel="step", ylabel="relative difference", yscale="log", ylim=(1e-8, 0.1))
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev bench curve", description=__doc__)
    parser.add_argument("--steps", type=int, default=200, help="(default: %(default)s)")
    parser.add_argument("--plot", type=Path, default=Path("loss-curve.png"), help="(default: %(default)s)")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    theirs = train_with_pytorch(options.steps)
    ours = on_ranks(RANKS, train_with_fsdpc, options.steps)[0]
    differences = [abs(a / b - 1) for a, b in zip(ours, theirs, strict=True)]
    plot(options.plot, ours[:-1], theirs[:-1], differences[:-1])
    print(describe_machine())
    print(f"loss {ours[0]:.4f} to {ours[-2]:.4f}; largest relative difference from PyTorch: {max(differences):.1e}")
    check_learning({"PyTorch": theirs, "fsdpc": ours}, "PyTorch", Tolerance(loss=MAX_DIFFERENCE, fall=FP32.fall))


if __name__ == "__main__":
    main()
