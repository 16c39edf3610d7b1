"""`fully_shard` gives PyTorch's gradients on GPUs, on their stand-in, and on the CPU when it behaves as they do.

It needs no transformers.
"""

import copy

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

import fsdpc
from drop_in import Block, Net, counting, ids_of, run_in_group, token_loss
from fsdpc._sharded.tensors import rows_of
from places import PLACES

JOBS = [
    pytest.param(where, size, marks=[pytest.mark.soak] if place.is_stand_in and place.shares_gpus else [])
    for where, place in PLACES.items()
    for size in ((3,) if place.shares_gpus else (1, 3))
]


class Skipping(Net):
    """A rank leaves the middle block out if its first token is odd."""

    def __init__(self):
        super().__init__([Block(), Block(), Block()])

    def forward(self, ids):
        x = self.embedding(ids)
        for layer in self.layers[:: 1 + int(ids[0, 0]) % 2]:
            x = layer(x)
        return self.head(x)


class WithLoss(Net):
    def forward(self, ids):
        logits = super().forward(ids)
        return token_loss(logits, ids), logits


class Autocasting(Net):
    def forward(self, ids):
        with torch.autocast(self.device_type, torch.bfloat16):
            return super().forward(ids)


def loss_of(model, ids, step):
    """One step reads and trains an output that the others have left deferred."""
    result = model(ids)
    loss, logits = result if isinstance(result, tuple) else (token_loss(result, ids.to(result.device)), result)
    return loss + logits.float().square().mean() if step == 2 else loss


def train(rank, size, place, offloads=False):
    if place.target == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    mesh = init_device_mesh(place.target, (size,), backend_override={0: "gloo"})
    options = {"mesh": mesh, "share_gpus": place.shares_gpus, "stress": place.target == "cpu"}
    options["offload_policy"] = fsdpc.CPUOffloadPolicy() if offloads else fsdpc.OffloadPolicy()
    for kind, tolerance in ((WithLoss, 1e-5), (Skipping, 1e-5), (Autocasting, 2**-6)):
        torch.manual_seed(0)
        model = kind()
        oracle = copy.deepcopy(model)
        model.device_type, oracle.device_type = place.target, "cpu"
        for module in (*model.layers, model):
            fsdpc.fully_shard(module, **options)
        optimizers = [torch.optim.SGD(each.parameters(), lr=0.1, foreach=False) for each in (model, oracle)]
        with counting() as counts:
            for step in range(4):
                loss_of(model, ids_of(step, rank, length=5 + rank), step).backward()
                for other in range(size):
                    (loss_of(oracle, ids_of(step, other, length=5 + other), step) / size).backward()
                for own, expected in zip(model.parameters(), oracle.parameters(), strict=True):
                    assert own.to_local().device.type == ("cpu" if offloads else place.target)
                    assert (own.grad is None) == (expected.grad is None)
                    if own.grad is not None:
                        limit = tolerance * float(expected.grad.abs().max())
                        torch.testing.assert_close(
                            own.grad.to_local().cpu(), rows_of(expected.grad, mesh), rtol=0, atol=limit
                        )
                for optimizer in optimizers if step % 2 else ():
                    optimizer.step()
                    optimizer.zero_grad()
        assert counts["forwards"] >= 4, (kind, counts.warnings)
        assert len(counts.warnings) == (kind is Skipping), counts.warnings


@pytest.mark.parametrize(("where", "size"), JOBS)
def test_compiled_calls_and_the_fallback(where, size, tmp_path):
    PLACES[where].require(size)
    run_in_group(size, tmp_path, train, PLACES[where], variables=PLACES[where].variables)


@pytest.mark.parametrize(("where", "size"), [("cuda", 1), ("cuda-shared", 3), ("standin", 1), ("standin", 3)])
@pytest.mark.soak(but="cuda")
def test_shards_and_gradients_in_the_hosts_memory(where, size, tmp_path):
    PLACES[where].require(size)
    run_in_group(size, tmp_path, train, PLACES[where], True, variables=PLACES[where].variables)
