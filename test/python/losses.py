"""Loss functions of every form, random ones too, and one process's gradients of them on the whole batch."""

import copy
import random

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fsdpc
from models import rows

CLASSES, LENGTH, SAMPLES = 5, 6, 8


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(7, 9), nn.Linear(9, CLASSES)
        self.log_variance = nn.Parameter(torch.tensor(0.3))
        self.register_buffer("class_weights", torch.linspace(0.5, 2, CLASSES))

    def forward(self, x):
        return self.head(self.body(x).tanh())


def tagged():
    """Sample 3 has no label and no unmasked position, and the later ones have few."""
    torch.manual_seed(1)
    y, other = torch.randint(CLASSES, (2, SAMPLES, LENGTH))
    mask = torch.rand(SAMPLES, LENGTH) < torch.linspace(0.9, 0.3, SAMPLES)[:, None]
    y[4:, 1:], other[:3, 2:], y[3], mask[3] = -100, -100, -100, False
    x, target = torch.randn(SAMPLES, LENGTH, 7), torch.randn(SAMPLES, LENGTH, CLASSES)
    return {"x": x, "y": y, "other": other, "mask": mask, "target": target, "w": torch.rand(SAMPLES) + 0.1}


def ce(m, b, key="y", **options):
    return F.cross_entropy(m(b["x"]).flatten(0, 1), b[key].flatten(), **options)


def errors(m, b):
    return (m(b["x"]) - b["target"]).square().sum(-1)


def l2(m):
    return sum(p.square().sum() for p in m.parameters())


def masked(m, b):
    return (errors(m, b) * b["mask"]).sum()


def confident(m, b):
    return m(b["x"]).softmax(-1).amax(-1) > 0.3


def added_in_place(m, b):
    parts = torch.zeros(2)
    parts[0] += ce(m, b)
    parts[1] = errors(m, b).mean()
    loss = parts.sum()
    loss /= 3
    return loss


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -0.5 * gradient


def with_hook(hook):
    def loss(m, b):
        logits = m(b["x"])
        logits.register_hook(hook)
        return F.cross_entropy(logits.flatten(0, 1), b["y"].flatten())

    return loss


DERIVED = {
    "ce.mean()": lambda m, b: ce(m, b).mean(),
    "ce + l2": lambda m, b: ce(m, b) + 0.01 * l2(m),
    "ce sum": lambda m, b: ce(m, b, reduction="sum"),
    "ce by hand": lambda m, b: ce(m, b, reduction="none").sum() / (b["y"] != -100).sum(),
    "ce weighted and smoothed": lambda m, b: ce(m, b, weight=m.class_weights, label_smoothing=0.1) * 2,
    "two counts": lambda m, b: (ce(m, b) + 0.5 * ce(m, b, "other")) / 2,
    "stacked": lambda m, b: torch.stack([ce(m, b), errors(m, b).mean(), errors(m, b).sum() / 50]).mean(),
    "in place": added_in_place,
    "clamped count": lambda m, b: masked(m, b) / b["mask"].sum().clamp(min=1),
    "count + eps": lambda m, b: masked(m, b) / (b["mask"].sum() + 1e-3) / 4,
    "guarded count": lambda m, b: torch.where(b["mask"].sum() > 0, masked(m, b) / b["mask"].sum().clamp(min=1), 0),
    "mean over mean": lambda m, b: (errors(m, b) * b["mask"]).mean() / b["mask"].float().mean(),
    "normalised weights": lambda m, b: (errors(m, b).mean(1) * (b["w"] / b["w"].sum())).sum(),
    "dot": lambda m, b: errors(m, b).mean(1) @ b["w"] / b["w"].sum(),
    "count of ones_like": lambda m, b: errors(m, b).sum() / (torch.ones_like(errors(m, b)).sum() + 1),
    "count from the outputs": lambda m, b: (errors(m, b) * confident(m, b)).sum() / confident(m, b).sum(),
    "the same, clamped": lambda m, b: (errors(m, b) * confident(m, b)).sum() / confident(m, b).sum().clamp(min=1),
    "a count for each position": lambda m, b: ((errors(m, b) * b["mask"]).sum(0) / (b["mask"].sum(0) + 1)).mean(),
    "mean of samples' means": lambda m, b: ((errors(m, b) * b["mask"]).sum(1) / (b["mask"].sum(1) + 1)).mean(),
    "sum, then mean": lambda m, b: errors(m, b).sum(0).mean(),
    "mean, then sum": lambda m, b: errors(m, b).mean(0).sum(),
    "over shape[0]": lambda m, b: errors(m, b).sum() / b["x"].shape[0],
    "over numel, inside": lambda m, b: (errors(m, b) / b["y"].numel()).sum() + ce(m, b),
    "times shape[0]": lambda m, b: errors(m, b).mean() * b["x"].shape[0],
    "batchmean": lambda m, b: F.kl_div(m(b["x"]).log_softmax(-1), b["target"].softmax(-1), reduction="batchmean"),
    "soft labels": lambda m, b: F.cross_entropy(m(b["x"])[:, 0], b["target"][:, 0].softmax(-1)) + ce(m, b),
    "library losses": lambda m, b: (
        F.mse_loss(m(b["x"]), b["target"], reduction="sum")
        + F.l1_loss(m(b["x"]), b["target"])
        + F.huber_loss(m(b["x"]), b["target"])
        + F.binary_cross_entropy_with_logits(m(b["x"])[..., 0], b["mask"].float())
        + F.cross_entropy(m(b["x"]).transpose(1, 2), b["y"])
    ),
    "learned coefficient": lambda m, b: ce(m, b) * (-m.log_variance).exp() + m.log_variance,
    "weights alone": lambda m, b: l2(m),
    "a mean in each sample": lambda m, b: (errors(m, b).mean(1) + m(b["x"]).abs().mean()).mean(),
    "checkpointed": lambda m, b: checkpoint(ce, m, b, use_reentrant=False),
    "checkpointed sum": lambda m, b: checkpoint(masked, m, b, use_reentrant=False) / b["mask"].sum() + l2(m),
    "custom function": lambda m, b: (Reverse.apply(errors(m, b)) * b["mask"]).sum() / b["mask"].sum() + ce(m, b),
    "clipped activation gradient": with_hook(lambda gradient: gradient.clamp(-0.01, 0.01)),
}

# These fix the number of samples, so that only a second trace shows what depends on it.
WITH_FIXED_SIZE = {
    "over len": lambda m, b: errors(m, b).sum() / len(b["x"]),
    "over a constant": lambda m, b: errors(m, b).sum() / 2 + 0 * len(b["x"]),
    "times 1 / size": lambda m, b: errors(m, b).sum() * (1 / len(b["x"])) + ce(m, b),
    "over a tensor of len": lambda m, b: errors(m, b).sum() / torch.tensor(len(b["x"])),
    "loop, then mean": lambda m, b: sum(each.mean() for each in errors(m, b)) / len(b["x"]),
    "loop, then sum": lambda m, b: torch.stack([each.mean() for each in errors(m, b)]).sum(),
}

NOT_DERIVED = {
    "root": lambda m, b: errors(m, b).mean().sqrt(),
    "product of means": lambda m, b: ce(m, b) * errors(m, b).mean(),
    "maximum": lambda m, b: errors(m, b).max(),
    "variance": lambda m, b: errors(m, b).var(),
    "norm": lambda m, b: m(b["x"]).norm(),
    "dice": lambda m, b: 1 - ((m(b["x"]) * b["target"]).sum((0, 1)) / (m(b["x"]).exp().sum((0, 1)) + 1)).mean(),
    "first sample": lambda m, b: errors(m, b)[0].mean(),
    "clamped loss": lambda m, b: ce(m, b).clamp(max=5),
    "over size + 1": lambda m, b: errors(m, b).sum() / (b["x"].shape[0] + 1),
    "a ratio in each sample": lambda m, b: (errors(m, b).mean(1) + ce(m, b)).mean(),
    "weights from the outputs": lambda m, b: (errors(m, b) * (confident(m, b) / confident(m, b).sum())).sum(),
    "late count and l2": lambda m, b: (errors(m, b) * confident(m, b)).sum() / confident(m, b).sum() + l2(m),
    "normalised activation gradient": with_hook(lambda gradient: gradient / gradient.norm()),
    "largest as a metric": lambda m, b: {"loss": ce(m, b), "largest": errors(m, b).max()},
}


def with_metrics(m, b):
    right, labelled = m(b["x"]).argmax(-1) == b["y"], b["y"] != -100
    loss = ce(m, b)
    return {
        "loss": loss + 0.01 * l2(m) + masked(m, b) / b["mask"].sum(),
        "ce": loss,
        "perplexity": loss.exp(),
        "accuracy": right.sum() / labelled.sum(),
        "as a pair": (right.sum(), labelled.sum()),
        "labels": labelled.sum(),
        "samples": b["x"].shape[0],
        "rmse": errors(m, b).mean().sqrt(),
        "per sample": (errors(m, b).sum() / b["x"].shape[0]).log() + m.log_variance,
        "by position": (right.sum(0) / labelled.sum(0)).mean(),
        "l2": l2(m),
    }


def random_loss(seed):
    """Returns the source of a function of `m` and `b`."""
    draw = random.Random(seed)

    def per_token():
        choices = ["errors(m, b)", "m(b['x']).logsumexp(-1)", "ce(m, b, reduction='none').view_as(b['y'])"]
        return draw.choice(choices) + draw.choice(["", "", ".mul(b['mask'])", ".mul(b['w'][:, None])", ".div(3)"])

    def count():
        total = draw.choice(["b['mask'].sum()", "(b['y'] >= 0).sum()", "b['w'].sum()", "confident(m, b).sum()"])
        sizes = ["b['x'].shape[0]", "b['y'].numel()", "b['w'].mean()", "7"]
        return draw.choice([total, total, f"{total}.clamp(min=1)", f"({total} + 0.5)", draw.choice(sizes)])

    def term(depth):
        if depth and draw.random() < 0.75:
            a, b = term(depth - 1), term(depth - 1)
            linear = [f"({a} + {b})", f"({a} - 0.3 * {b})", f"({a} * m.log_variance)", f"({a} / {count()})"]
            linear += [f"torch.stack([{a}, {b}]).{draw.choice(['sum', 'mean'])}()", f"({a} + 1).mean()"]
            others = [
                f"torch.mul({a}, {b})",
                f"{a}.abs().sqrt()",
                f"({a} / ({b}.abs() + 1))",
                f"torch.maximum({a}, {b})",
            ]
            return draw.choice(others if draw.random() < 0.15 else linear)
        reductions = [
            ".mean()",
            ".sum()",
            ".sum(1).mean()",
            ".sum(0).mean()",
            ".mean(0).sum()",
            ".mean(0).square().sum()",
        ]
        plain = ["ce(m, b)", "ce(m, b, 'other')", "l2(m)", per_token() + draw.choice(reductions)]
        return draw.choice([*plain, f"({per_token()}.sum() / {count()})", f"({per_token()} / {count()}).sum()"])

    return f"lambda m, b: {term(2)}"


def split(data, sizes):
    return [rows(data, sum(sizes[:number]), size) for number, size in enumerate(sizes)]


def start(loss_fn, example, build=Tagger, **options):
    """Returns a trainer whose step subtracts the gradient, and a float64 copy of its model."""
    torch.manual_seed(0)
    model = build()
    reference = copy.deepcopy(model).double()
    return fsdpc.Trainer(model, torch.optim.SGD(model.parameters(), lr=1), example, loss_fn, **options), reference


def assert_step_is_global(trainer, reference, loss_fn, own, whole):
    """`own` are this rank's micro-batches, and `whole` is the global batch."""
    expected = loss_fn(reference, {key: t.double() if t.is_floating_point() else t for key, t in whole.items()})
    expected = dict(expected) if isinstance(expected, dict) else {"loss": expected}
    expected = {k: torch.as_tensor(v[0] / v[1] if isinstance(v, tuple) else v).double() for k, v in expected.items()}
    expected["loss"].backward()
    result, after = trainer.step(own), trainer.state_dict()
    actual = {name: value.double() for name, value in {"loss": result.loss, **result.metrics}.items()}
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)
    gradients = {n: torch.zeros_like(p) if p.grad is None else p.grad for n, p in reference.named_parameters()}
    largest = max(gradient.abs().max().item() for gradient in gradients.values())
    steps = {name: parameter.detach() - after[name] for name, parameter in reference.named_parameters()}
    torch.testing.assert_close(steps, gradients, rtol=0, atol=1e-5 * largest + 1e-6)
    return result
