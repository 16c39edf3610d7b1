"""A stack of blocks that are alike, apart from what a test makes them do."""

import torch
from torch import nn
from torch.nn import functional as F

from fsdpc._capture.graph import Variant
from fsdpc._capture.program import Capture, Example
from fsdpc._model.inventory import Inventory

DEPTH, WIDTH, CLASSES = 5, 5, 3


def samples(count):
    return {"x": torch.randn(count, WIDTH), "y": torch.randint(CLASSES, (count,))}


def residual(block, h):
    return h + block.second(block.first(h).tanh())


def in_turn(model, h):
    for block in model.blocks:
        h = block(h)
    return h


class Scaled(torch.autograd.Function):
    """It scales the gradient, and calls no torch function in forward."""

    factor = -1.0

    @staticmethod
    def forward(ctx, h):
        ctx.mark_dirty(h)
        return h

    @staticmethod
    def backward(_ctx, gradient):
        return gradient * Scaled.factor


class Block(nn.Module):
    def __init__(self, number, function):
        super().__init__()
        self.number, self.function = number, function
        self.first, self.second = nn.Linear(WIDTH, 7), nn.Linear(7, WIDTH, bias=False)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Stack(nn.Module):
    """`inside` is a block's forward, and `around` calls the blocks."""

    def __init__(self, inside=residual, around=in_turn, prepare=lambda model: None):
        super().__init__()
        self.around = around
        self.stem, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.blocks = nn.ModuleList(Block(number, inside) for number in range(DEPTH))
        prepare(self)

    def forward(self, x):
        return self.head(self.around(self, self.stem(x)))


def classify(model, batch):
    loss = F.cross_entropy(model(batch["x"]), batch["y"])
    terms = [vars(block).pop("term") for block in model.blocks if "term" in vars(block)]
    return loss + sum(terms) if terms else loss


def program_of(model, batch, loss_fn=classify, store=None, variant=None, max_shapes=None):
    """Its text, and the state that its guards are made of."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    capture = Capture(Inventory(model), optimizer, Example.fixed(batch), loss_fn, max_shapes)
    return capture.program(variant or Variant(), frozenset(), (), store=store)
