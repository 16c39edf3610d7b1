"""Fine-tunes a language model on English text, as a compiled executable, and checks what it learned.

The steps are those of any fsdpc executable: export, compile, train, and load the weights back.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import fsdpc
from common import COMPILER, from_hub, positive, read_text, run, run_example, write_tokens

HELD_OUT_SHARE = 0.1
MAX_HELD_OUT_SAMPLES = 32

Tokenize = Callable[[str], list[int]]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/dev train", description=__doc__)
    add = parser.add_argument
    add("text", nargs="?", type=Path, help="a UTF-8 text file (default: Python's language reference)")
    add("--model", default="distilbert/distilgpt2", help="a Hugging Face name or folder (default: %(default)s)")
    add("--from-scratch", action="store_true", help="train a small byte-level Llama instead; works offline")
    add("--ranks", type=positive, default=2, help="processes (default: %(default)s)")
    add("--steps", type=positive, default=40, help="(default: %(default)s)")
    add("--batch", type=positive, default=2, help="samples for each rank and step (default: %(default)s)")
    add("--length", type=positive, default=128, help="tokens in a sample (default: %(default)s)")
    add("--lr", type=float, help="(default: 1e-4, or 2e-3 from scratch)")
    add("--output", type=Path, default=Path("runs/finetune"), help="(default: %(default)s)")
    return parser.parse_args()


def load_pretrained(name: str, output: Path) -> tuple[Any, Tokenize]:
    advice = "Without the hub, `tools/dev train --from-scratch` trains a small model offline."
    model = from_hub(transformers.AutoModelForCausalLM.from_pretrained, name, advice, dtype=torch.float32)
    tokenizer = from_hub(transformers.AutoTokenizer.from_pretrained, name, advice)
    tokenizer.save_pretrained(output)
    return model, lambda text: list(tokenizer(text, verbose=False)["input_ids"])


def build_from_scratch(length: int) -> tuple[Any, Tokenize]:
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=352,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=length,
    )
    return transformers.LlamaForCausalLM(config), lambda text: list(text.encode())


@torch.no_grad()
def mean_loss(model: Any, samples: torch.Tensor) -> float:
    model.eval()
    return float(np.mean([model(input_ids=row, labels=row).loss.item() for row in samples.split(1)]))


def main() -> None:
    options = parse_options()
    torch.manual_seed(0)
    output, trained, length = options.output.absolute(), options.output.absolute() / "model", options.length

    text = read_text(options.text)
    model, tokenize = build_from_scratch(length) if options.from_scratch else load_pretrained(options.model, trained)
    if not 2 <= length <= getattr(model.config, "max_position_embeddings", length):
        sys.exit(f"error: --length must be from 2 to {model.config.max_position_embeddings}, not {length}")
    tokens = tokenize(text)
    samples = len(tokens) // length
    if samples < 2:
        sys.exit(f"error: {options.text} has {len(tokens)} tokens; training and checking need {2 * length}")
    split = (samples - max(1, int(samples * HELD_OUT_SHARE))) * length
    held_out = torch.tensor(tokens[split : samples * length]).view(-1, length)[:MAX_HELD_OUT_SAMPLES]
    before = mean_loss(model, held_out)

    lr = options.lr or (2e-3 if options.from_scratch else 1e-4)
    example = torch.zeros(options.batch, length, dtype=torch.int64)
    fsdpc.export(
        model.train(),
        torch.optim.AdamW(model.parameters(), lr),
        {"input_ids": example, "labels": example},
        output,
        precision="fp32",
    )
    model.config.save_pretrained(trained)
    del model
    write_tokens(output / "tokens.bin", tokens[:split])
    (output / "metrics.jsonl").unlink(missing_ok=True)

    run(COMPILER, output / "model.mlir", "--world-size", options.ranks, "-o", output / "train")
    run(
        *(output / "train", "--weights", output / "weights.safetensors", "--data", output / "tokens.bin"),
        *(
            "--steps",
            options.steps,
            "--metrics",
            output / "metrics.jsonl",
            "--save-weights",
            trained / "model.safetensors",
        ),
    )

    after = mean_loss(transformers.AutoModelForCausalLM.from_pretrained(trained), held_out)
    print(f"held-out loss, measured by transformers: {before:.4f} before, {after:.4f} after")
    print(f"from_pretrained loads the trained model from {trained}")
    if not after < before:
        sys.exit("error: the held-out loss did not fall; try more text, or a lower --lr")


if __name__ == "__main__":
    run_example(main)
