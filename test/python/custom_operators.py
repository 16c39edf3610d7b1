"""One function as a custom operator of each kind, and a model that applies it to the marked tokens."""

import functools

import torch
from torch.nn import functional as F

from data_idioms import Net, data
from models import Case
from programs import LIB

LIBRARY = LIB / "libfsdpc_test_operators.so"


def plain(x, width):
    return x / (width + x.abs())


def derivative(gradient, x, width):
    return gradient * width / (width + x.abs()).square()


def differentiable(name, backward):
    def remember(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.width = inputs[1]

    torch.library.register_autograd(
        name, lambda ctx, gradient: (backward(gradient, *ctx.saved_tensors, ctx.width), None), setup_context=remember
    )


def like_first(x, *_):
    return x.new_empty(x.shape)


@functools.cache
def in_cpp():
    torch.ops.load_library(LIBRARY)
    for name in ("softsign", "softsign_backward"):
        torch.library.register_fake(f"extension::{name}", like_first)
    differentiable("extension::softsign", torch.ops.extension.softsign_backward)
    return torch.ops.extension.softsign


@functools.cache
def in_python():
    @torch.library.custom_op("script::softsign", mutates_args=())
    def softsign(x: torch.Tensor, width: float) -> torch.Tensor:
        if width <= 0:
            raise ValueError("softsign needs a positive width")
        return torch.from_numpy(x.numpy(force=True) / (width + abs(x.numpy(force=True))))

    softsign.register_fake(like_first)
    differentiable("script::softsign", derivative)
    return softsign


@functools.cache
def in_place():
    @torch.library.custom_op("script::softsign_into", mutates_args=["out"])
    def softsign_into(x: torch.Tensor, width: float, out: torch.Tensor) -> None:
        out.copy_(plain(x, width))

    class Softsign(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, width):
            ctx.save_for_backward(x)
            ctx.width, out = width, torch.empty_like(x)
            softsign_into(x, width, out)
            return out

        @staticmethod
        def backward(ctx, gradient):
            return derivative(gradient, *ctx.saved_tensors, ctx.width), None

    return Softsign.apply


@functools.cache
def in_triton():
    """With TRITON_INTERPRET=1, it runs on the CPU."""
    from triton_softsign import launch

    @torch.library.custom_op("kernels::softsign", mutates_args=())
    def softsign(x: torch.Tensor, width: float) -> torch.Tensor:
        return launch(x.contiguous(), width)

    softsign.register_fake(like_first)
    differentiable("kernels::softsign", derivative)
    return softsign


OPERATORS = {"cpp": in_cpp, "python": in_python, "in_place": in_place, "triton": in_triton}


def case_with(softsign, width=0.7):
    def loss(net, batch):
        chosen = net.hidden(batch)[batch["marked"]]
        return F.cross_entropy(net.head(softsign(net.extra(chosen), width)), batch["labels"][batch["marked"]])

    return Case(Net, data, loss)
