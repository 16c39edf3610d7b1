"""Fine-tunes a pretrained language model with LoRA, on batches that are padded to their longest text.

    .venv/bin/torchrun --nproc-per-node 2 examples/lora.py [text.txt]

Each paragraph of the text is a sample. PEFT then loads the adapter, and checks it on held-out ones.
"""

from __future__ import annotations

import argparse
import random
import sys
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import Tensor

import fsdpc
from common import from_hub, positive, read_text, run_example

HELD_OUT_BATCHES = 4


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("text", nargs="?", type=Path, help="a UTF-8 text file (default: Python's language reference)")
    add(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a Hugging Face name or folder (default: %(default)s)",
    )
    add("--steps", type=positive, default=20, help="(default: %(default)s)")
    add("--batch", type=positive, default=2, help="samples for each rank and step (default: %(default)s)")
    add("--length", type=positive, default=96, help="the most tokens in a sample (default: %(default)s)")
    add("--output", type=Path, default=Path("runs/lora"), help="(default: %(default)s)")
    return parser.parse_args()


def make_batches(options: argparse.Namespace) -> list[dict[str, Tensor]]:
    tokenizer = from_hub(transformers.AutoTokenizer.from_pretrained, options.model)
    paragraphs = [" ".join(part.split()) for part in read_text(options.text).split("\n\n") if len(part.split()) > 1]
    random.Random(0).shuffle(paragraphs)
    if len(paragraphs) <= HELD_OUT_BATCHES * options.batch:
        sys.exit(
            f"error: the text has {len(paragraphs)} paragraphs, and needs more than {HELD_OUT_BATCHES * options.batch}"
        )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batches = []
    for first in range(0, len(paragraphs), options.batch):
        texts = paragraphs[first : first + options.batch]
        batch = tokenizer(
            texts, padding=True, padding_side="right", truncation=True, max_length=options.length, return_tensors="pt"
        )
        ids, mask = batch["input_ids"], batch["attention_mask"]
        batches.append({"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)})
    return batches


def load_base(name: str) -> Any:
    return from_hub(transformers.AutoModelForCausalLM.from_pretrained, name, dtype=torch.float32)


@torch.no_grad()
def mean_loss(model: Any, batches: list[dict[str, Tensor]]) -> float:
    counts = [int((batch["labels"][:, 1:] != -100).sum()) for batch in batches]
    return sum(float(model(**batch).loss) * count for batch, count in zip(batches, counts, strict=True)) / sum(counts)


def main() -> None:
    options = parse_options()
    batches = make_batches(options)
    held_out, batches = batches[:HELD_OUT_BATCHES], batches[HELD_OUT_BATCHES:]
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(load_base(options.model), config).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 1, options.steps)

    trainer = fsdpc.Trainer(
        model, optimizer, held_out[0], max_grad_norm=1.0, max_shapes={"input_ids": (options.batch, options.length)}
    )
    rank, ranks = trainer.rank, trainer.world_size
    before = trainer.evaluate(held_out[rank::ranks]).loss
    for step in range(options.steps):
        batch = batches[(step * ranks + rank) % len(batches)]
        result = trainer.step(batch)
        scheduler.step()
        if rank == 0:
            print(
                f"step {step + 1}/{options.steps}  loss {result.loss:.4f}  shape {list(batch['input_ids'].shape)}",
                flush=True,
            )
    after = trainer.evaluate(held_out[rank::ranks]).loss
    adapter = trainer.state_dict(rank0_only=True, trainable_only=True)

    if rank == 0:
        model.save_pretrained(str(options.output), state_dict=adapter, save_embedding_layers=False)
        loaded = peft.PeftModel.from_pretrained(load_base(options.model), options.output).eval()
        print(f"held-out loss: {before:.4f} before, {after:.4f} after, {mean_loss(loaded, held_out):.4f} in PEFT")
        print(f"PeftModel.from_pretrained loads the adapter from {options.output}")


if __name__ == "__main__":
    run_example(main)
