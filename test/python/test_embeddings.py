"""`sparse`, `max_norm` and `scale_grad_by_freq` mean on any number of ranks what they do on the global batch."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fsdpc
from models import BATCH, Case, assert_same_optimizer_state, dealt, global_batch_of, optimizer_state_of, rows
from ranks import run_ranks
from repeats import combinations
from runs import assert_same_run, run_executable, train

ROWS, WIDTH, LENGTH = 41, 5, 4


class Net(nn.Module):
    """It ignores the last token, whose row is looked up but has a gradient of zero."""

    def __init__(self, kind=nn.Embedding, **options):
        super().__init__()
        self.table, self.head = kind(ROWS, WIDTH, **options), nn.Linear(WIDTH, 3)
        self.places = nn.Embedding(LENGTH, WIDTH, scale_grad_by_freq=True)

    def forward(self, ids):
        if isinstance(self.table, nn.EmbeddingBag):
            return self.head(self.table(ids) + self.places.weight[0])
        return self.head((self.table(ids) + self.places(torch.arange(LENGTH) // 2))[:, :-1].tanh().sum(1))


def data(samples):
    return {"ids": (torch.rand(samples, LENGTH) ** 2 * ROWS).long(), "labels": torch.randint(3, (samples,))}


def classify(model, batch):
    return F.cross_entropy(model(batch["ids"]), batch["labels"])


def look_up_twice(model, batch):
    return classify(model, batch) + model.table(batch["labels"] + 30).square().mean()


def sgd(model):
    return [torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)]


def adamw(model):
    return [torch.optim.AdamW(model.parameters(), lr=0.05)]


def adagrad(model):
    return [torch.optim.Adagrad(model.parameters(), lr=0.1, initial_accumulator_value=0.1)]


def sparse_adam(model):
    others = [*model.head.parameters(), model.places.weight]
    return [torch.optim.SparseAdam([model.table.weight], lr=0.05), torch.optim.SGD(others, lr=0.1)]


def case(optimizer, loss=classify, **options):
    return Case(lambda: Net(**options), data, loss, optimizer)


CASES = {
    "by_frequency": case(sgd, look_up_twice, scale_grad_by_freq=True, padding_idx=1),
    "max_norm": case(adamw, look_up_twice, max_norm=1.5, padding_idx=1),
    "max_norm_1": case(sgd, max_norm=2.5, norm_type=1.0, scale_grad_by_freq=True),
    "sparse_sgd": case(sgd, sparse=True),
    "sparse_adagrad": case(adagrad, sparse=True),
    "sparse_adam": case(sparse_adam, sparse=True, max_norm=2.0, padding_idx=0),
    "bag": case(sparse_adam, kind=nn.EmbeddingBag, sparse=True, max_norm=1.5),
}


def uneven_steps(size):
    """A rank has no, one or two micro-batches."""
    pool = CASES["bag"].data(12 * size)
    steps = [
        [[rows(pool, 3 * (step * size + rank) + at, 2 - at // 2) for at in (0, 2)] for rank in range(size)]
        for step in range(4)
    ]
    steps[1][0].pop()
    steps[2][-1] = steps[2][-1] if size == 1 else []
    return steps


def oracle(case, steps):
    """PyTorch's own norm takes no sparse gradients."""
    (model, optimizers), curve = case.build(), []
    for step in steps:
        model.zero_grad()
        loss = case.loss(model, global_batch_of(step))
        loss.backward()
        norm = torch.nn.utils.get_total_norm([p.grad.to_dense() for p in model.parameters()])
        curve.append((loss.item(), norm.item()))
        for optimizer in optimizers:
            optimizer.step()
    return curve, model, optimizers


def train_all(rank, size):
    runs = {name: train(rank, case, uneven_steps(size)) for name, case in CASES.items()}
    return {name: (curve, each.state_dict(), each.optimizer_state_dict()) for name, (each, curve) in runs.items()}


@pytest.mark.parametrize("size", combinations([1, 2, 3], quick=[(3,)]))
def test_each_option_matches_pytorch(size):
    for name, (actual, weights, state) in run_ranks(size, train_all)[0].items():
        print(name)
        curve, model, optimizers = oracle(CASES[name], uneven_steps(size))
        assert_same_run((actual, weights), curve, model)
        if name == "sparse_adam":
            assert_same_optimizer_state(state["state"], optimizer_state_of(model, optimizers[0]))


def test_an_executable_does_too(tmp_path):
    both = case(adamw, max_norm=1.5, scale_grad_by_freq=True)
    samples = both.data(3 * 2 * BATCH)
    fsdpc.export(*both.build(), both.data(BATCH), tmp_path, both.loss_fn, precision="fp32")
    assert_same_run(run_executable(tmp_path, samples, 2, 3), *oracle(both, dealt(samples, 3, 2))[:2])


def tied(model, batch):
    return classify(model, batch) + F.linear(model.places.weight, model.table.weight).mean()


def in_a_function(model, batch):
    return F.embedding(batch["ids"], model.table.weight, max_norm=0.5).mean()


@pytest.mark.parametrize(
    ("loss", "message"), [(tied, "a parameter of its own"), (in_a_function, "through an nn.Embedding")]
)
def test_max_norm_is_refused_where_the_update_cannot_make_up_for_it(loss, message):
    with pytest.raises(fsdpc.CaptureError, match=rf"test_embeddings.py:\d+.*'table.weight'.*{message}"):
        train(0, case(sgd, loss, max_norm=1.5), [])
