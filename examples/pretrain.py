"""Pre-trains a small Llama on a token file, as a compiled executable.

    .venv/bin/python examples/pretrain.py [tokens.bin --vocabulary 50257]

The model is built on meta. Muon trains its matrices and AdamW the rest. Run it again with more
--steps, or on other --ranks, and it resumes.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
import transformers

import fsdpc
from common import COMPILER, positive, read_text, run, run_example, write_tokens


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add(
        "tokens",
        nargs="?",
        type=Path,
        help="as nanoGPT or llm.c write them (default: the bytes of Python's language reference)",
    )
    add("--validation", type=Path, help="a second token file, to evaluate on")
    add("--vocabulary", type=positive, default=256, help="(default: %(default)s)")
    add("--ranks", type=positive, default=2, help="processes (default: %(default)s)")
    add("--steps", type=positive, default=100, help="(default: %(default)s)")
    add("--length", type=positive, default=128, help="tokens in a sample (default: %(default)s)")
    add("--precision", choices=("fp32", "bf16"), default="fp32", help="(default: %(default)s)")
    add("--output", type=Path, default=Path("runs/pretrain"), help="(default: %(default)s)")
    return parser.parse_args()


def export(options: argparse.Namespace) -> None:
    config = transformers.LlamaConfig(
        vocab_size=options.vocabulary,
        hidden_size=128,
        intermediate_size=352,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=options.length,
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    in_blocks = {parameter for parameter in model.model.layers.parameters() if parameter.dim() == 2}
    optimizers = [
        torch.optim.Muon([p for p in model.parameters() if p in in_blocks], lr=3e-3, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([p for p in model.parameters() if p not in in_blocks], lr=3e-3, weight_decay=0),
    ]
    example = torch.zeros(2, options.length, dtype=torch.int64)
    batch = {"input_ids": example, "labels": example}
    fsdpc.export(
        model.train(), optimizers, batch, options.output, precision=options.precision, max_grad_norm=1.0, init=True
    )


def main() -> None:
    options = parse_options()
    output = options.output.absolute()
    export(options)
    if options.tokens is None:
        text = list(read_text(None).encode())
        options.tokens, options.validation = output / "train.bin", options.validation or output / "validation.bin"
        write_tokens(options.tokens, text[: len(text) * 9 // 10])
        write_tokens(output / "validation.bin", text[len(text) * 9 // 10 :])

    validation = "--validation-data", options.validation, "--validate-every", 25, "--validation-samples", 32
    run(COMPILER, output / "model.mlir", "--world-size", options.ranks, "-o", output / "train")
    run(
        *(output / "train", "--weights", output / "weights.safetensors", "--data", options.tokens),
        *("--steps", options.steps, "--global-batch", 8, "--warmup-steps", 10, "--schedule", "cosine"),
        *("--checkpoint-dir", output / "run", "--checkpoint-every", 25, "--checkpoint-keep", 2),
        *("--metrics", output / "metrics.jsonl", "--log-every", 5, *(validation if options.validation else ())),
    )
    run(COMPILER.with_name("fsdp-ckpt"), "export", output / "run", "-o", output / "model")
    print(f"from_pretrained loads the trained model from {output / 'model'}")


if __name__ == "__main__":
    run_example(main)
