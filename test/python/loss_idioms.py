"""Losses as people write them: with weights from the batch, Python loops, guards, tables and gradient penalties."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.functional import l1_loss

from losses import CLASSES, ce, confident, errors, l2, masked


class WithLoss(nn.Module):
    """Computes the loss in its own forward."""

    def __init__(self, model, loss_fn):
        super().__init__()
        self.model, self.loss_fn = model, loss_fn

    def forward(self, batch):
        return self.loss_fn(self.model, batch)


def per_sample(m, b):
    return errors(m, b).mean(1)


def weighted(weights_of):
    return lambda m, b: (per_sample(m, b) * weights_of(b["w"])).sum()


def labels(b):
    return b["y"].clamp(min=0)


def shares(b):
    return (b["w"] / b["w"].sum())[:, None]


def frequencies(b):
    return F.one_hot(labels(b), CLASSES).sum((0, 1)).to(b["x"].dtype)


def errors_by_class(m, b):
    return b["x"].new_zeros(CLASSES).scatter_add(0, labels(b).flatten(), errors(m, b).flatten())


def bce(m, b, **options):
    return F.binary_cross_entropy_with_logits(m(b["x"])[..., 0], b["mask"].to(b["x"].dtype), **options)


def standardised(x):
    return (x - x.mean()) / (x.std() + 1e-3)


def similarities(m, b):
    return m(b["x"]).mean(1) @ b["target"].mean(1).T


def dcrnn(m, b):
    mask = b["mask"].to(b["x"].dtype)
    mask /= mask.mean()
    loss = errors(m, b) * mask
    loss[loss != loss] = 0
    return loss.mean()


def in_chunks(chunks_of):
    def loss(m, b):
        pairs = zip(chunks_of(m(b["x"])), chunks_of(b["y"]), strict=True)
        sums = (F.cross_entropy(x.reshape(-1, CLASSES), y.flatten(), reduction="sum") for x, y in pairs)
        return sum(sums) / (b["y"] != -100).sum()

    return loss


def gradient_penalty(loss_of):
    def loss(m, b):
        x = b["x"].clone().requires_grad_()
        (gradient,) = torch.autograd.grad(loss_of(m(x), b["target"]), x, create_graph=True)
        return (100 * gradient.square().sum((1, 2)) - 1).square().mean()

    return loss


def penalty_on_weights(m, b):
    loss = errors(m, b).mean()
    return loss + torch.autograd.grad(loss, m.head.weight, create_graph=True)[0].square().sum()


def accumulated(add, start=lambda m: 0):
    def loss(m, b):
        total = start(m)
        for row in errors(m, b):
            total = add(total, row, len(b["x"]))
        return total

    return loss


def added_in_place(m, b):
    total = 0
    for row in errors(m, b):
        total += row.mean()
    return total / len(b["x"])


def written_one_by_one(m, b):
    each = b["x"].new_zeros(len(b["x"]))
    for number, row in enumerate(errors(m, b)):
        each[number] = row.mean()
    return each.sum()


def dice(m, b):
    predicted, true = m(b["x"]).softmax(-1), F.one_hot(labels(b), CLASSES)
    return 1 - (2 * (predicted * true).sum((0, 1)) / (predicted.sum((0, 1)) + true.sum((0, 1)) + 1)).mean()


GLOBAL = {
    "l1 with a weight": lambda m, b: F.l1_loss(m(b["x"]), b["target"], weight=b["target"].abs()),
    "l1 imported": lambda m, b: l1_loss(m(b["x"]), b["target"], reduction="sum", weight=b["target"].abs()),
    "shares in bce": lambda m, b: bce(m, b, weight=shares(b), reduction="sum"),
    "shares gathered": lambda m, b: (errors(m, b) * (b["mask"] / b["mask"].sum()).gather(1, labels(b))).sum(),
    "shares without NaN": lambda m, b: (errors(m, b) * (b["mask"] / b["mask"].sum()).nan_to_num()).sum(),
    "shares chosen": lambda m, b: (errors(m, b) * torch.where(b["mask"], shares(b), 0.01)).sum(),
    "shares repeated": lambda m, b: (errors(m, b) * shares(b).repeat(1, 6)).sum(),
    "shares padded": lambda m, b: (errors(m, b) * F.pad(shares(b), (0, 5))).sum(),
    "shares clamped": weighted(lambda w: F.normalize(w, p=1, dim=0).clamp(max=0.15)),
    "pos_weight": lambda m, b: bce(m, b, pos_weight=(~b["mask"]).sum() / b["mask"].sum()),
    "balanced classes": lambda m, b: (errors(m, b) / (frequencies(b) + 1)[labels(b)]).mean(),
    "above the mean": weighted(lambda w: w > w.mean()),
    "advantages": lambda m, b: (errors(m, b) * standardised(b["target"][..., 0])).mean(),
    "means of classes": lambda m, b: (
        ((errors(m, b)[..., None] * F.one_hot(labels(b), CLASSES)).sum((0, 1)) / frequencies(b)).nan_to_num().mean()
    ),
    "penalty of a mean": gradient_penalty(lambda x, target: (x - target).square().mean()),
    "penalty of mse": gradient_penalty(F.mse_loss),
    "trace": lambda m, b: similarities(m, b).trace(),
    "squared norm": lambda m, b: (m(b["x"]) - b["target"]).norm() ** 2 / b["x"].shape[0],
    "nan_to_num": lambda m, b: ce(m, b).nan_to_num(),
    "isnan": lambda m, b: torch.where((loss := ce(m, b)).isnan(), 0, loss),
    "any": lambda m, b: torch.where(b["mask"].any(), masked(m, b) / b["mask"].sum(), 0) + ce(m, b),
    "dcrnn": dcrnn,
    "lerp": lambda m, b: torch.lerp(ce(m, b), errors(m, b).mean(), 0.3),
    "chunks of positions": in_chunks(lambda x: x.chunk(3, 1)),
    "chunks of tokens": in_chunks(lambda x: x.flatten(0, 1).chunk(3)),
}

# These fix the number of samples.
GLOBAL_WITH_LEN = {
    "added in place": added_in_place,
    "over len in the loop": accumulated(lambda total, row, size: total + row.mean() / size),
    "two additions": accumulated(lambda total, row, size: total + row.mean() + row.sqrt().sum()),
    "written one by one": written_one_by_one,
    "full": weighted(lambda w: torch.full((len(w),), 1 / len(w))),
    "filled": weighted(lambda w: torch.empty_like(w).fill_(1 / len(w))),
    "listed": weighted(lambda w: torch.tensor([1 / len(w)] * len(w))),
    "chosen": weighted(lambda w: torch.where(w > 0.5, 1 / len(w), 0.0)),
    "chunks of one size": in_chunks(lambda x: x.flatten(0, 1).split(4)),
}

WITH_TABLES = {
    "indexed": lambda m, b: (errors(m, b) * b["table"][labels(b), 0]).sum(),
    "prototypes": lambda m, b: (m(b["x"]) @ b["table"].T).square().sum() + l2(m),
    "normalised": lambda m, b: (errors(m, b) * (b["table"] / b["table"].sum())[labels(b), 0]).sum() / b["x"].shape[0],
}

# Each is a mean over samples that interact.
LOCAL = {
    "standardised inputs": lambda m, b: F.mse_loss(m(standardised(b["x"])), b["target"]),
    "inputs over their maximum": lambda m, b: F.mse_loss(m(b["x"] / b["x"].abs().max()), b["target"]),
    "centred outputs": lambda m, b: F.mse_loss(m(b["x"]) - m(b["x"]).mean((0, 1)), b["target"]),
    "negatives": lambda m, b: F.cross_entropy(similarities(m, b), torch.arange(b["x"].shape[0])),
    "negatives by hand": lambda m, b: -((s := similarities(m, b).exp()).diagonal() / s.sum(1)).log().mean(),
    "sum of pairs over samples": lambda m, b: similarities(m, b).square().sum() / b["x"].shape[0],
    "listwise": lambda m, b: -(per_sample(m, b).log_softmax(0) * b["w"]).mean(),
}

# Each with the operator that its refusal names.
REFUSED = {
    "softmax": ("_softmax", weighted(lambda w: w.softmax(0).clamp(max=0.9))),
    "exp of log_softmax": ("_log_softmax", weighted(lambda w: w.log_softmax(0).exp())),
    "softmax of outputs by hand": ("exp", lambda m, b: ((e := per_sample(m, b)) * (e - e.logsumexp(0)).exp()).sum()),
    "unit norm": ("linalg_vector_norm", weighted(lambda w: F.normalize(w, dim=0))),
    "renorm": ("renorm", weighted(lambda w: w[None].renorm(1, 0, 1.0)[0])),
    "over the maximum": ("max", weighted(lambda w: w / w.max())),
    "running sum": ("cumsum", weighted(lambda w: w.sum() - w.cumsum(0))),
    "shares of outputs": ("div", lambda m, b: (errors(m, b) * ((c := confident(m, b)) / c.sum()).nan_to_num()).sum()),
    "class weights in ce": ("div", lambda m, b: F.cross_entropy(m(b["x"]).mT, b["y"], weight=1 / (frequencies(b) + 1))),
    "a number over a mean": ("div", lambda m, b: torch.div(2.0, errors(m, b).mean())),
    "scatter_add": ("scatter_add", lambda m, b: errors_by_class(m, b).sum()),
    "norms of columns": ("linalg_vector_norm", lambda m, b: ce(m, b) + m(b["x"]).softmax(-1).norm(dim=0).mean()),
    "dice": ("div", lambda m, b: ce(m, b) + dice(m, b)),
    "hardest three": ("topk", lambda m, b: ce(m, b) + errors(m, b).flatten().topk(3)[0].mean()),
    "hardest half": ("topk", lambda m, b: errors(m, b).flatten().topk(b["y"].numel() // 2)[0].mean()),
    "penalty on weights": ("pow", penalty_on_weights),
}

REFUSED_WITH_LEN = {
    "len - 1": lambda m, b: per_sample(m, b).sum() / max(len(b["x"]) - 1, 1),
    "len beside a constant": lambda m, b: (
        torch.stack([per_sample(m, b).sum(), ce(m, b)]) / torch.tensor([len(b["x"]), 1])
    ).sum(),
    "decaying loop": accumulated(lambda total, row, size: 0.9 * total + row.mean()),
    "loop from a term": accumulated(lambda total, row, size: total + row.mean(), start=l2),
}


class Mixture(nn.Module):
    """Its experts are the last layers, so that the router's scores reach no further one."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(7, 3), nn.Linear(7, 3 * CLASSES)

    def forward(self, b):
        gates = self.router(b["x"]).softmax(-1)
        outputs = (gates[..., None] * self.experts(b["x"]).unflatten(-1, (3, CLASSES))).sum(-2)
        importance = gates.mean((0, 1))
        return F.mse_loss(outputs, b["target"]) + importance.var() / importance.mean() ** 2
