"""Fine-tunes a language model on English text, as a compiled executable, and checks what it learned.

The steps are those of any fsdpc executable: export, compile, train, and load the weights back.
"""

from __future__ import annotations

import argparse
import shlex
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers

import fsdpc

COMPILER = Path(__file__).resolve().parents[1] / "build" / "bin" / "fsdp-compile"
HELD_OUT_SHARE = 0.1
MOST_HELD_OUT_SAMPLES = 32

Tokenize = Callable[[str], list[int]]


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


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


def read_text(path: Path | None) -> str:
    if path is None:
        # Several topics repeat the same section, which would leak into the held-out part.
        return "\n\n".join(dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n")))
    try:
        is_utf16 = path.read_bytes()[:2] in (b"\xff\xfe", b"\xfe\xff")
        return path.read_text(encoding="utf-16" if is_utf16 else "utf-8-sig")
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        sys.exit(f"error: {path} is not UTF-8 text: see byte {error.start}")


def load_pretrained(name: str, output: Path) -> tuple[Any, Tokenize]:
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except Exception as error:
        reason = str(error).partition("\n")[0]
        sys.exit(
            f"error: cannot load {name} from the Hugging Face hub or a folder: {reason}\n"
            "Without the hub, `tools/dev train --from-scratch` trains a small model offline."
        )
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


def write_tokens(path: Path, tokens: list[int]) -> None:
    """In llm.c's format, whose 32-bit version holds any vocabulary."""
    header = np.zeros(256, dtype="<u4")
    header[:3] = 20240801, 7, len(tokens)
    np.concatenate([header, np.array(tokens, dtype="<u4")]).tofile(path)


@torch.no_grad()
def mean_loss(model: Any, samples: torch.Tensor) -> float:
    model.eval()
    return float(np.mean([model(input_ids=row, labels=row).loss.item() for row in samples.split(1)]))


def run(*command: object) -> None:
    words = [str(word) for word in command]
    print("$", shlex.join(words), flush=True)
    if status := subprocess.run(words, check=False).returncode:
        sys.exit(status if status > 0 else 1)


def main() -> None:
    options = parse_options()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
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
    held_out = torch.tensor(tokens[split : samples * length]).view(-1, length)[:MOST_HELD_OUT_SAMPLES]
    before = mean_loss(model, held_out)

    lr = options.lr or (2e-3 if options.from_scratch else 1e-4)
    example = torch.zeros(options.batch, length, dtype=torch.int64)
    fsdpc.export(
        model.train(), torch.optim.AdamW(model.parameters(), lr), {"input_ids": example, "labels": example}, output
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
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except (fsdpc.Error, OSError) as failure:
        sys.exit(f"error: {failure}")
