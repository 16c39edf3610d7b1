"""Distils a language model into a copy that has only its first few layers.

    .venv/bin/torchrun --nproc-per-node 2 examples/distill.py [text.txt]

Both models are built on meta and sharded, and each rank reads only its own part of their files.
"""

from __future__ import annotations

import argparse
import copy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from torch import Tensor
from torch.nn import functional

import fsdpc
from common import from_hub, positive, read_text, run_example

BATCH = 2
HELD_OUT = 8
TEMPERATURE = 2.0


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("text", nargs="?", type=Path, help="a UTF-8 text file (default: Python's language reference)")
    add("--teacher", default="distilbert/distilgpt2", help="a Hugging Face name or folder (default: %(default)s)")
    add("--layers", type=positive, default=2, help="of the student (default: %(default)s)")
    add("--steps", type=positive, default=20, help="(default: %(default)s)")
    add("--length", type=positive, default=64, help="tokens in a sample (default: %(default)s)")
    add("--output", type=Path, default=Path("runs/distill"), help="(default: %(default)s)")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    folder = options.teacher
    if not Path(folder).is_dir():
        folder = from_hub(snapshot_download, folder, allow_patterns=["*.json", "*.txt", "model*.safetensors"])
    tokenizer = from_hub(transformers.AutoTokenizer.from_pretrained, folder)
    tokens = torch.tensor(tokenizer(read_text(options.text), verbose=False)["input_ids"])
    if len(tokens) < (HELD_OUT + BATCH) * options.length:
        sys.exit(f"error: the text has {len(tokens)} tokens, and needs {(HELD_OUT + BATCH) * options.length}")
    held_out, samples = tokens.unfold(0, options.length, options.length).tensor_split([HELD_OUT])

    config = from_hub(transformers.AutoConfig.from_pretrained, folder)
    smaller = copy.deepcopy(config)
    smaller.num_hidden_layers = options.layers
    with torch.device("meta"):
        teacher = transformers.AutoModelForCausalLM.from_config(config).eval()
        student = transformers.AutoModelForCausalLM.from_config(smaller).train()

    def loss_fn(model: Any, batch: Mapping[str, Tensor]) -> dict[str, Any]:
        ids = batch["input_ids"]
        output = model(ids, labels=ids)
        with torch.no_grad():
            targets = (teacher(ids).logits / TEMPERATURE).softmax(-1)
        divergence = functional.kl_div((output.logits / TEMPERATURE).log_softmax(-1), targets, reduction="sum")
        return {"loss": (divergence * TEMPERATURE**2, ids.numel()), "next_token": output.loss}

    optimizer = torch.optim.AdamW(student.parameters(), lr=2e-4)
    trainer = fsdpc.Trainer(
        student,
        optimizer,
        {"input_ids": samples[:BATCH]},
        loss_fn,
        frozen={"teacher": teacher},
        weights={"model": folder, "teacher": folder},
        # The student takes the teacher's first layers, and drops the others.
        unused_weights=["*"],
        max_grad_norm=1.0,
    )
    rank, ranks = trainer.rank, trainer.world_size
    checks = [{"input_ids": ids} for ids in held_out.split(BATCH)[rank::ranks]]
    before, generator = trainer.evaluate(checks), torch.Generator().manual_seed(rank)
    for step in range(options.steps):
        result = trainer.step({"input_ids": samples[torch.randint(len(samples), (BATCH,), generator=generator)]})
        if rank == 0:
            scores = f"divergence {result.loss:.4f}  next-token loss {result.metrics['next_token']:.4f}"
            print(f"step {step + 1}/{options.steps}  {scores}", flush=True)
    after = trainer.evaluate(checks)

    if weights := trainer.state_dict(rank0_only=True):
        student.save_pretrained(options.output, state_dict=weights)
        tokenizer.save_pretrained(options.output)
        print(f"held-out divergence from the teacher: {before.loss:.4f} before, {after.loss:.4f} after")
        print(f"from_pretrained loads the student from {options.output}")


if __name__ == "__main__":
    run_example(main)
