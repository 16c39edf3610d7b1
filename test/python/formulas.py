"""Each formula that generated kernels compute, and inputs from all over a dtype's range."""

import math

import torch
from torch.nn import functional as F

aten = torch.ops.aten
FORMULAS = {
    **{name: getattr(torch, name) for name in ("exp", "log", "tanh", "erf", "sigmoid", "sqrt", "rsqrt", "reciprocal")},
    **{f"pow{number}": lambda x, power=power: x**power for number, power in enumerate((2, 3, -1, -2, 0.5, -0.5))},
    "tiny_exp": lambda x: x.clamp(max=0).exp().gt(0).to(x.dtype),
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "clamp": lambda x: x.clamp(-1, 2),
    "minimum": lambda x: torch.minimum(x, x * x),
    "compared": lambda x: torch.where(x >= 0.1, x, 2.0),
    "silu_backward": lambda x: aten.silu_backward(x.tanh(), x),
    "threshold_backward": lambda x: aten.threshold_backward(x + 1, x, 0),
    "whole": lambda x: x.round() * x.sign() + (x.floor() - x.ceil()) * x.trunc().clamp_max(3),
    "logical": lambda x: torch.where(x.isnan().logical_or(x > 1).logical_not(), x, torch.full_like(x, 3)),
    "through_bytes": lambda x: x.nan_to_num().clamp(0, 255).to(torch.uint8).to(x.dtype) + x.sign().to(torch.int8),
    "through_half": lambda x: x.half().to(x.dtype) * 2,
    "rounded": lambda x: x.bfloat16().float().to(x.dtype),
}


def whole_range(dtype):
    magnitudes = torch.cat(
        [torch.logspace(-44, 38, 411), torch.linspace(0, 100, 701), torch.tensor([math.inf, math.nan])]
    )
    return torch.cat([magnitudes, -magnitudes]).to(dtype)[None]
