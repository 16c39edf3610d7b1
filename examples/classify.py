"""Fits a pretrained image classifier to new classes: first its head alone, then the backbone too.

    .venv/bin/torchrun --nproc-per-node 2 examples/classify.py

The images are scikit-learn's copy of the handwritten digits that E. Alpaydin and C. Kaynak collected.
"""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from pathlib import Path

import timm
import torch
from safetensors.torch import save_file
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional

import fsdpc
from common import from_hub, positive, run_example

BATCH = 16
HELD_OUT = 256


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default="resnet18.a1_in1k", help="a timm model that takes small images (default: %(default)s)")
    add("--steps", type=positive, default=60, help="(default: %(default)s)")
    add("--unfreeze-after", type=positive, default=20, help="steps that train the head alone (default: %(default)s)")
    add("--output", type=Path, default=Path("runs/classify"), help="(default: %(default)s)")
    return parser.parse_args()


def loss_fn(model: nn.Module, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    images = functional.interpolate(batch["images"][:, None] / 8 - 1, size=48, mode="bilinear")
    logits = model(images.expand(-1, 3, -1, -1))
    return {
        "loss": functional.cross_entropy(logits, batch["labels"]),
        "accuracy": (logits.argmax(1) == batch["labels"]).float().mean(),
    }


def main() -> None:
    options = parse_options()
    torch.manual_seed(0)
    digits = load_digits()
    data = {"images": torch.tensor(digits.images, dtype=torch.float32), "labels": torch.tensor(digits.target)}
    held_out, training = torch.randperm(len(digits.target)).tensor_split([HELD_OUT])

    def batch_of(samples: Tensor) -> dict[str, Tensor]:
        return {key: tensor[samples] for key, tensor in data.items()}

    model = from_hub(timm.create_model, options.model, pretrained=True, num_classes=10).train()
    model.requires_grad_(False)
    head = list(model.get_submodule(model.pretrained_cfg["classifier"]).requires_grad_().parameters())
    backbone = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    optimizer = torch.optim.AdamW([{"params": head, "lr": 5e-3}, {"params": backbone, "lr": 5e-4}])

    trainer = fsdpc.Trainer(model, optimizer, batch_of(training[:BATCH]), loss_fn)
    rank, ranks = trainer.rank, trainer.world_size
    for step in range(1, options.steps + 1):
        trainer.step(batch_of(training[torch.randint(len(training), (ranks, BATCH))[rank]]))
        if step % 10 == 0 or step in (options.unfreeze_after, options.steps):
            result = trainer.evaluate([batch_of(samples) for samples in held_out.split(BATCH)[rank::ranks]])
            if rank == 0:
                trained = "the head" if step <= options.unfreeze_after else "everything"
                scores = f"held-out loss {result.loss:.3f}, accuracy {result.metrics['accuracy']:.3f}"
                print(f"step {step}, training {trained}: {scores}", flush=True)
        if step == options.unfreeze_after:
            model.requires_grad_(True)

    if weights := trainer.state_dict(rank0_only=True):
        options.output.mkdir(parents=True, exist_ok=True)
        save_file(weights, options.output / "model.safetensors")
        print(f"saved the weights to {options.output / 'model.safetensors'}")


if __name__ == "__main__":
    run_example(main)
