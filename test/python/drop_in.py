"""What the tests of `fully_shard` share: a small model, its batches, and a count of what ran compiled."""

import contextlib
import warnings
from collections import Counter
from unittest import mock

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn import functional as F

from fsdpc._capture.calls.trace import Trace
from fsdpc._compile.call_programs import Choice
from ranks import join_process_group, run_ranks

VOCABULARY, WIDTH = 37, 10


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 23), nn.Linear(23, WIDTH)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self, blocks=None):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(blocks or [Block(), Block()])
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def features(self, ids):
        x = self.embedding(ids)
        for layer in self.layers:
            x = layer(x)
        return x

    def forward(self, ids):
        return self.head(self.features(ids))


def ids_of(step, rank, length=6, samples=3, vocabulary=VOCABULARY):
    return torch.randint(vocabulary, (samples, length), generator=torch.Generator().manual_seed(100 * step + rank))


def token_loss(logits, ids):
    return F.cross_entropy(logits.flatten(0, 1).float(), ids.flatten())


def shard_blocks(api, model, blocks=None, **options):
    for block in model.layers if blocks is None else blocks:
        api.fully_shard(block, **options)
    return api.fully_shard(model, **options)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu().clone()


def weights_of(model):
    return {name: whole(tensor) for name, tensor in model.state_dict().items()}


def gradients_of(model):
    return {name: None if p.grad is None else whole(p.grad) for name, p in model.named_parameters()}


@contextlib.contextmanager
def counting():
    """Yields the numbers of "traces" and of compiled "forwards", and has fsdpc's warnings under `.warnings`."""
    counts = Counter()

    def counted(owner, method, name):
        original = getattr(owner, method)
        return mock.patch.object(owner, method, lambda *given: (original(*given), counts.update([name]))[0])

    with counted(Trace, "__init__", "traces"), counted(Choice, "forward", "forwards"):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield counts
        counts.warnings = [str(each.message) for each in caught if str(each.message).startswith("fsdpc")]


def _in_group(rank, size, store, function, arguments):
    join_process_group(rank, size, store)
    try:
        return function(rank, size, *arguments)
    finally:
        torch.distributed.destroy_process_group()


def run_in_group(size, folder, function, *arguments, **options):
    return run_ranks(size, _in_group, folder / f"store-{len(list(folder.iterdir()))}", function, arguments, **options)
