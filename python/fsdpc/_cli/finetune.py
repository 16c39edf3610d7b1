"""Fine-tunes a Hugging Face language model on texts or chats."""

from __future__ import annotations

import argparse
from pathlib import Path

import torch

from .._compile.options import QUANTIZED_FORMATS
from .._frontends.trainer import STRATEGIES
from ..errors import Error
from . import ranks
from .arguments import above_zero, amount, is_hub_name, positive, share, whole

NAME = "finetune"


def declare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example: fsdpc finetune distilbert/distilgpt2 --data notes.txt -o tuned. Run it again to resume."
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face hub, or a folder")
    add("--data", required=True, help="a text, JSON, JSONL, CSV or Parquet file, a folder, or a data set on the hub")
    add("--field", metavar="KEY", help="the key of the text in each record")
    add("--ignore-key", action="append", metavar="KEY", help="read records and messages without it; may be repeated")
    add("--format", choices=("text", "json", "csv", "plain-tsv"), help="of the data (default: by the file's name)")
    add("--special-tokens", choices=("parse", "text"), help="that the data spells out (default: refused)")
    add("--split", metavar="NAME", help="of a folder or a data set (default: train)")
    add("--subset", metavar="NAME", help="of a data set that has several")
    add("-o", "--output", type=Path, default=Path("finetuned"), metavar="DIR", help="default: %(default)s")

    training = parser.add_argument_group(
        "training", "By default, a resume keeps the run's own duration, --global-batch, optimizer and checkpoint flags."
    )
    duration = training.add_mutually_exclusive_group().add_argument
    duration("--epochs", type=above_zero, metavar="X", help="passes over the data (default: 1)")
    duration("--steps", type=positive, metavar="N", help="the step to train up to")
    add = training.add_argument
    add("--length", type=positive, metavar="N", help="tokens in a sample (default: 512, or the model's maximum)")
    add("--global-batch", type=positive, metavar="N", help="samples in a step (default: 8, or a batch for each rank)")
    add("--batch", type=positive, default=1, metavar="N", help="samples that a rank takes at once (default: 1)")
    add("--optimizer", choices=("adamw", "adamw8bit"), help="the latter has a quarter of the state (default: adamw)")
    add("--lr", type=above_zero, metavar="X", help="the peak rate (default: 5e-5, or 2e-4 with --lora)")
    add("--warmup-steps", type=whole, metavar="N", help="before the cosine fall (default: 5%% of the steps)")
    add("--weight-decay", type=amount, metavar="X", help="for matrices (default: 0)")
    add("--max-grad-norm", type=amount, metavar="X", help="0 does not clip (default: 1)")
    add("--validation-share", type=share, default=0.05, metavar="X", help="held out, up to 64 samples (default: 0.05)")
    add("--seed", type=whole, default=0, metavar="N", help="of shuffling and dropout (default: 0)")

    add = parser.add_argument_group("adapters").add_argument
    add("--lora", type=positive, metavar="RANK", help="train only a LoRA adapter, and write that")
    add("--lora-alpha", type=above_zero, metavar="X", help="the adapter is scaled by X / RANK (default: 2 * RANK)")
    add("--lora-targets", metavar="NAMES", help="layers, as in q_proj,v_proj (default: all linear ones but the head)")
    add("--quantize-frozen", choices=QUANTIZED_FORMATS, help="hold the base's linear layers in this format")
    add("--merge", action="store_true", help="also write the base with the adapter added, into DIR/merged")

    add = parser.add_argument_group("running").add_argument
    add("--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU")
    add("--ranks", type=positive, metavar="N", help="without a launcher (default: each GPU, or 2)")
    add("--precision", choices=("fp32", "bf16", "bf16-params"), help="default: bf16 on a GPU, and fp32 on the CPU")
    add("--strategy", choices=[name for name in STRATEGIES if name != "hybrid_shard"], default="full_shard")
    add("--mesh", metavar="AXIS=N,...|auto", help="ranks along tensor, context and expert (default: all data-parallel)")
    add("--memory-budget", metavar="SIZE", help="for each rank, such as 6GiB (default: what the machine has to spare)")
    add("--offload-to", action="append", metavar="host|DIR", help="a place for what does not fit; may be repeated")
    add("--checkpoint-every", type=positive, metavar="N", help="steps (default: 100)")
    add("--checkpoint-keep", type=positive, metavar="N", help="default: 2")
    add("--timeout", type=above_zero, default=1800, metavar="SECONDS", help="for a silent rank (default: %(default)s)")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    if not Path(options.data).exists() and not is_hub_name(options.data):
        raise Error(f"{options.data} is not a file or a folder. A data set on the Hugging Face hub is OWNER/NAME")
    for flag in ("--lora-alpha", "--lora-targets", "--quantize-frozen", "--merge"):
        if not options.lora and vars(options)[flag[2:].replace("-", "_")] not in (None, False):
            raise Error(f"{flag} needs --lora, since without that all weights are trained")
    options.device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    options.precision = options.precision or ("bf16" if options.device == "cuda" else "fp32")
    if not ranks.is_launched():
        return ranks.run_on_ranks(options.ranks or ranks.default_size(options.device))
    try:
        # Here, because these take seconds, and only a rank needs them.
        from .tuning import tune
    except ImportError as error:
        raise Error(f"fsdpc finetune needs a package that is missing: {error}") from error
    tune(options)
    return 0
