"""Seeded graphs of the operators that fuse, with views, broadcasts, odd sizes and special values in between."""

import math
import random

import torch
from torch import nn
from torch.nn import functional as F

SAMPLES = 3
SPECIAL_VALUES = (math.nan, math.inf, -math.inf, 0.0, -0.0)

UNARY = {
    "neg": torch.neg,
    "abs": torch.abs,
    "exp": lambda x: x.clamp(max=3).exp(),
    "log": lambda x: (x.abs() + 0.5).log(),
    "tanh": torch.tanh,
    "erf": torch.erf,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "sqrt": lambda x: (x * x + 1).sqrt(),
    "rsqrt": lambda x: (x**2 + 1).rsqrt(),
    "cube": lambda x: x.tanh() ** 3,
    "reciprocal": lambda x: (x.abs() + 1).reciprocal(),
    "affine": lambda x: (1 - x) * 0.7 + 0.2,
    "masked": lambda x: x.masked_fill(x > 0.3, -1.0),
    "double": lambda x: (x.double() * 1.5).to(x.dtype),
}
ALONG_ROWS = {
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:], eps=0.1),
    "centred": lambda x: x - x.mean(-1, keepdim=True),
    "sum": lambda x: x.sum(-1, keepdim=True) * 0.1,
    "amax": lambda x: x.amax(-1).unsqueeze(-1),
}
VIEWS = {
    "transposed": lambda x: x.transpose(1, 2),
    "strided": lambda x: x[..., ::2],
    "sliced": lambda x: x[:, 1:, 2:],
    "reshaped": lambda x: x.reshape(x.shape[0], x.shape[2], x.shape[1]),
    "rotated": lambda x: torch.cat([-x[..., x.shape[2] // 2 :], x[..., : x.shape[2] // 2]], -1),
    "stacked": lambda x: torch.cat([x, x * 2], 1),
    "broadcast": lambda x: x[:, :1].expand(x.shape),
    "first_column": lambda x: x[..., :1],
    "with_empty": lambda x: torch.cat([x[..., :0].exp() * 2, x], -1),
}
BINARY = {
    "add": lambda x, y: torch.add(x, y, alpha=0.5),
    "sub": torch.sub,
    "mul": lambda x, y: x * y.tanh(),
    "div": lambda x, y: x / (y * y + 1),
    "maximum": lambda x, y: torch.maximum(x, y + 0.01),
    "where": lambda x, y: torch.where(y < 0.1, x, y),
}


def broadcasts(x, y):
    return all(a == b or 1 in (a, b) for a, b in zip(x.shape[1:], y.shape[1:], strict=True))


class Graph(nn.Module):
    """`shift` gets the input's gradient, and `out` the last value, each summed over the batch."""

    def __init__(self, seed, length=9):
        super().__init__()
        self.seed, self.length = seed, length
        draw = random.Random(seed)
        self.shape = draw.choice([1, 2, 5]), draw.choice([3, 16, 37, 70])
        self.shift = nn.Parameter(torch.zeros(self.shape))
        self.gain = nn.Parameter(torch.randn(self.shape[1]))
        self.register_buffer("out", self.compute(torch.zeros(1, *self.shape)).detach()[0].clone())

    def compute(self, x):
        draw, values = random.Random(self.seed), [x + self.shift, x * self.gain]
        for _ in range(self.length):
            table = draw.choice([UNARY, UNARY, BINARY, BINARY, ALONG_ROWS, VIEWS, VIEWS])
            function, last = table[draw.choice(list(table))], values[-1]
            others = [draw.choice([each for each in values if broadcasts(last, each)])] if table is BINARY else []
            value = function(last, *others)
            values += [value] if math.prod(value.shape[1:]) else []
        return values[-1]

    def forward(self, x):
        y = self.compute(x)
        self.out.copy_(y.detach().sum(0))
        return (y * torch.linspace(-1, 2, y.shape[2])).sum()

    def example(self, samples, is_special):
        x = torch.randn(samples, *self.shape)
        for value in SPECIAL_VALUES if is_special else ():
            x[0].view(-1)[torch.randint(x[0].numel(), ())] = value
        return x


def graphs(seed, count=5):
    torch.manual_seed(seed)
    return nn.ModuleList(Graph(seed * count + number) for number in range(count))


def batch_for(model, samples=SAMPLES, is_special=False):
    return {str(number): graph.example(samples, is_special) for number, graph in enumerate(model)}


def total(model, batch):
    return sum(graph(batch[str(number)]) for number, graph in enumerate(model))
