"""A call that repeats in a trace gets what fake tensors would have given it."""

import pytest
import torch
from torch import nn

import fsdpc
from fsdpc._capture import repeats
from zoo import ZOO


def exports(model, batch, loss_fn, folder, monkeypatch):
    """The text of an export, and that of one in which every call is inferred anew."""
    made, make = [], repeats._Result.make
    monkeypatch.setattr(repeats._Result, "make", lambda *arguments: made.append(1) or make(*arguments))
    texts = []
    for name in ("repeating", "inferring"):
        fsdpc.export(model, torch.optim.SGD(model.parameters()), batch, folder / name, loss_fn, precision="fp32")
        texts.append((folder / name / "model.mlir").read_text())
        monkeypatch.setattr(repeats, "_may_repeat", lambda _: False)
    assert made
    return texts


@pytest.mark.parametrize("name", ["llama", "bert", "resnet", "mixtral", "t5"])
@pytest.mark.soak(but="llama")
def test_a_model_is_exported_the_same(name, tmp_path, monkeypatch):
    case = ZOO[name]
    repeating, inferring = exports(case.build()[0], case.data(3), case.loss_fn, tmp_path, monkeypatch)
    assert repeating == inferring


def test_calls_that_only_look_alike_are_kept_apart(tmp_path, monkeypatch):
    def loss_fn(model, batch):
        x, total = model(batch["x"]), 0
        whole = x.detach().long()
        for _ in range(2):
            written = x.clone()
            written[:, 1:].mul_(2).add_(x[:, :-1])
            views = [x[:, :2].t(), x[:, 2:].t(), *x.split(2, 1), x.detach().view(torch.int32).float()]
            by_scalars = [whole + 1, whole + 1.0, whole + True]
            by_data = [x[x > 0], x[x < 1], x * (torch.tensor(2) + 1).item(), x * (torch.tensor(3) + 1).item()]
            total += sum(each.sum() for each in (written, *views, *by_scalars, *by_data))
        return total, 1

    repeating, inferring = exports(nn.Linear(4, 4), {"x": torch.randn(5, 4)}, loss_fn, tmp_path, monkeypatch)
    assert repeating == inferring
