"""Fine-tunes a chat model with TRL's SFTTrainer, and then tunes it to preferences with DPOTrainer.

    .venv/bin/torchrun --nproc-per-node 2 examples/preferences.py

The model learns to answer sums with the number alone, and to prefer the right number. Without the two calls of
`fsdpc.prepare`, this is a plain TRL script that runs under DDP.
"""

from __future__ import annotations

import argparse
import copy
import random
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl

import fsdpc
from common import from_hub, positive, run_example

HELD_OUT = 8


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a Hugging Face name or folder (default: %(default)s)",
    )
    add("--steps", type=positive, default=10, help="in each of the two stages (default: %(default)s)")
    add("--batch", type=positive, default=4, help="samples for each rank and step (default: %(default)s)")
    add("--output", type=Path, default=Path("runs/preferences"), help="(default: %(default)s)")
    return parser.parse_args()


def make_pairs() -> Any:
    def said(role: str, content: object) -> list[dict[str, str]]:
        return [{"role": role, "content": str(content)}]

    choices = random.Random(0)
    rows = [
        {
            "prompt": said("user", f"What is {one} plus {other}?"),
            "chosen": said("assistant", one + other),
            "rejected": said("assistant", one + other + choices.choice([-2, -1, 1, 2])),
        }
        for one in range(1, 16)
        for other in range(1, 16)
    ]
    return datasets.Dataset.from_list(rows).train_test_split(HELD_OUT, seed=0)


def main() -> None:
    options, pairs = parse_options(), make_pairs()
    tokenizer = from_hub(transformers.AutoTokenizer.from_pretrained, options.model)
    model = from_hub(transformers.AutoModelForCausalLM.from_pretrained, options.model, dtype=torch.float32)
    has_gpu = torch.cuda.is_available()
    settings = {
        "max_steps": options.steps,
        "per_device_train_batch_size": options.batch,
        "per_device_eval_batch_size": options.batch,
        "eval_strategy": "steps",
        "eval_steps": options.steps,
        "eval_on_start": True,
        "logging_steps": 1,
        "save_strategy": "no",
        "activation_checkpointing": False,
        "use_cpu": not has_gpu,
        "bf16": has_gpu,
    }

    answers = pairs.remove_columns("rejected").rename_column("chosen", "completion")
    config = trl.SFTConfig(str(options.output), learning_rate=5e-5, **settings)
    sft = trl.SFTTrainer(
        model, config, train_dataset=answers["train"], eval_dataset=answers["test"], processing_class=tokenizer
    )
    fsdpc.prepare(sft)
    sft.train()

    config = trl.DPOConfig(str(options.output), learning_rate=5e-6, **settings)
    dpo = trl.DPOTrainer(
        model,
        copy.deepcopy(model),
        config,
        train_dataset=pairs["train"],
        eval_dataset=pairs["test"],
        processing_class=tokenizer,
    )
    fsdpc.prepare(dpo)
    dpo.train()
    dpo.save_model()

    if dpo.is_world_process_zero():
        for name, trainer in (("SFT", sft), ("DPO", dpo)):
            before, after = (entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry)
            print(f"{name}: held-out loss {before:.4f} before, {after:.4f} after")
        print(f"AutoModelForCausalLM.from_pretrained loads the model from {options.output}")


if __name__ == "__main__":
    run_example(main)
