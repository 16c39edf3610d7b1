"""Bounds for runs that round to bfloat16, which no two implementations do alike.

PyTorch alone fixes a bound, before our run is looked at: it trains once without that rounding, and once with it.
Our weights may lie at most `MULTIPLE` times as far from the first run's as the second run's do.
"""

import copy
from dataclasses import dataclass, replace
from unittest import mock

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from models import oracle_on_ranks
from runs import distance

MULTIPLE = 2
# The largest relative error of one rounding to bfloat16.
ROUNDING = 2**-8


@dataclass(frozen=True)
class Bound:
    exact_curve: list
    exact_weights: dict
    rounded_weights: dict
    # Relative, for a step's loss and for its gradient's norm.
    curve_tolerances: tuple

    def ratio(self, weights):
        """How many times as far from the exact run `weights` lie as PyTorch's rounded ones."""
        rounded = {key: self.rounded_weights[key] for key in weights}
        return distance(weights, self.exact_weights) / distance(rounded, self.exact_weights)

    def check(self, curve, weights):
        assert (ratio := self.ratio(weights)) <= MULTIPLE, f"the weights are {ratio:.2f} times as far off as PyTorch's"
        assert ratio > 0.1, "the run did not round to bfloat16"
        columns = torch.tensor(curve).T, torch.tensor(self.exact_curve).T
        for name, own, exact, rtol in zip(("losses", "norms"), *columns, self.curve_tolerances, strict=True):
            torch.testing.assert_close(own, exact, rtol=rtol, atol=0, msg=f"the {name} are {own}, not {exact}")


def newton_schulz(gradient, coefficients, steps, eps):
    """Muon's iteration in the gradient's own dtype. PyTorch's always runs in bfloat16."""
    a, b, c = coefficients
    x = gradient / gradient.norm().clamp(min=eps)
    for _ in range(steps):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def pytorchs_run(case, steps, max_grad_norm=None, autocast=False):
    """Returns the curve and the weights."""
    model, optimizers = case.build()
    return oracle_on_ranks(case, model, optimizers, steps, max_grad_norm, autocast), model.state_dict()


def bound_for_muon(case, steps, max_grad_norm=None):
    """The exact run is in float64, Newton-Schulz included."""
    model, optimizers = case.build()
    wide = tree_map_only(torch.Tensor, torch.Tensor.double, steps)
    with mock.patch("torch.optim._muon._zeropower_via_newtonschulz", newton_schulz):
        curve = oracle_on_ranks(case, model.double(), optimizers, wide, max_grad_norm)
    return Bound(curve, model.state_dict(), pytorchs_run(case, steps, max_grad_norm)[1], (ROUNDING, ROUNDING))


def _cast_inputs(_module, args, kwargs):
    return tree_map_only(torch.Tensor, lambda x: x.bfloat16() if x.is_floating_point() else x, (args, kwargs))


def with_bf16_params(case):
    """The case as FSDP2's `param_dtype` has it: bf16 copies of the float32 parameters run the model.

    The model and each of its blocks get their floating-point arguments in bf16. Buffers stay as they are.
    """

    def loss_fn(model, batch):
        copies = {id(p): p.bfloat16() for p in model.parameters()}
        twin = copy.deepcopy(model, copies | {id(buffer): buffer for buffer in model.buffers()})
        lists = (each for each in twin.modules() if isinstance(each, nn.ModuleList | nn.Sequential))
        for module in (twin, *next(lists, ())):
            module.register_forward_pre_hook(_cast_inputs, with_kwargs=True)
        return case.loss(twin, batch)

    return replace(case, loss_fn=loss_fn)


@torch.no_grad()
def _losses_of_micro_batches(case, steps, autocast):
    model = case.build()[0]
    with torch.autocast("cpu", enabled=autocast):
        return [case.loss(model, batch).item() for step in steps for batches in step for batch in batches]


def bound_for_bf16(case, steps, max_grad_norm=None, precision="bf16"):
    """The exact run is in float32, and the rounded one under autocast or `with_bf16_params`.

    A loss may be `MULTIPLE` times as far off as autocast's worst, and one rounding at most. Autocast may be lucky in
    a few steps' losses, so its worst is also taken over each micro-batch's loss at the first weights.
    """
    runs, losses = [], []
    for each, autocast in ((case, False), (case, True) if precision == "bf16" else (with_bf16_params(case), False)):
        runs.append(pytorchs_run(each, steps, max_grad_norm, autocast))
        losses.append([loss for loss, _ in runs[-1][0]] + _losses_of_micro_batches(each, steps, autocast))
    worst = max(abs(rounded / exact - 1) for exact, rounded in zip(*losses, strict=True))
    return Bound(*runs[0], runs[1][1], (min(MULTIPLE * worst, ROUNDING), 8 * ROUNDING))
