"""Hyperparameters, between the forms that `torch.optim` and the runtime give them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import CaptureError

# One group's, as `fsdp.optimizer` names them, and its "algorithm".
Settings = dict[str, Any]

PRECISIONS = ("fp32", "bf16", "bf16-params")
_ALGORITHMS = {torch.optim.AdamW: "adamw", torch.optim.Adam: "adam", torch.optim.SGD: "sgd", torch.optim.Muon: "muon"}
_UNDERSTOOD = (
    "lr weight_decay betas eps decoupled_weight_decay momentum dampening nesterov ns_steps ns_coefficients adjust_lr_fn"
)
# These choose among PyTorch's implementations, and change no result.
_IGNORED = "foreach fused capturable"
_LR_ADJUSTMENTS = ("original", "match_rms_adamw", "spectral_unclamped")


@dataclass(frozen=True)
class Guard:
    """What a step does about a large gradient, or one that is not finite."""

    max_grad_norm: float | None = None
    skip_nonfinite: bool = False

    @staticmethod
    def checked(max_grad_norm: float | None, skip_nonfinite: bool) -> Guard:
        if max_grad_norm is not None and not (isinstance(max_grad_norm, numbers.Real) and max_grad_norm > 0):
            raise ValueError(f"max_grad_norm must be None or a number above 0, not {max_grad_norm!r}")
        return Guard(None if max_grad_norm in (None, math.inf) else float(max_grad_norm or 0), bool(skip_nonfinite))


def check_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be 'fp32', 'bf16' or 'bf16-params', not {precision!r}")


def check_optimizer(optimizer: object) -> None:
    name = type(optimizer).__name__
    if type(optimizer) not in _ALGORITHMS:
        choices = ", ".join(kind.__name__ for kind in _ALGORITHMS)
        raise CaptureError(f"the optimizer {name} is not supported; these of torch.optim are: {choices}")
    if any(getattr(optimizer, f"_optimizer_step_{when}_hooks") for when in ("pre", "post")):
        raise CaptureError(f"{name} has a step hook, which would never run")


def settings_of(optimizer: torch.optim.Optimizer, number: int, group: Mapping[str, Any]) -> Settings:
    for option in set(optimizer.defaults).difference(_UNDERSTOOD.split(), _IGNORED.split()):
        if group.get(option):
            raise CaptureError(f"{type(optimizer).__name__}'s option {option}={group[option]!r} is not supported")
    algorithm = _ALGORITHMS[type(optimizer)]
    reals = {"lr": group["lr"], "weight_decay": group["weight_decay"]}
    others: Settings = {}
    if algorithm in ("adamw", "adam"):
        algorithm = "adamw" if algorithm == "adamw" or group.get("decoupled_weight_decay") else "adam"
        reals.update(beta1=group["betas"][0], beta2=group["betas"][1], eps=group["eps"])
    elif algorithm == "sgd":
        reals.update(momentum=group["momentum"], dampening=group["dampening"])
        others.update(nesterov=bool(group["nesterov"]))
    else:
        reals.update(zip(("ns_a", "ns_b", "ns_c"), group["ns_coefficients"], strict=True))
        reals.update(momentum=group["momentum"], eps=group["eps"])
        adjustment = group["adjust_lr_fn"] or "original"
        others.update(nesterov=bool(group["nesterov"]), ns_steps=int(group["ns_steps"]), adjust_lr_fn=adjustment)

    settings = {"algorithm": algorithm, **{name: float(value) for name, value in reals.items()}, **others}
    for name, value in settings.items():
        if not _is_valid(name, value):
            raise CaptureError(f"group {number} of the optimizer has {name}={value!r}")
    return settings


def _is_valid(name: str, value: Any) -> bool:
    if isinstance(value, str):
        return name != "adjust_lr_fn" or value in _LR_ADJUSTMENTS
    if name in ("ns_a", "ns_b", "ns_c", "dampening"):
        return math.isfinite(value)
    return bool(0 <= value < {"beta1": 1, "beta2": 1, "ns_steps": 100}.get(name, math.inf))


def neutral(settings: Settings) -> Settings:
    """Settings of the same algorithm that say nothing else."""
    blank = {name: type(value)() for name, value in settings.items()}
    return blank | {
        name: value
        for name, value in (("algorithm", settings["algorithm"]), ("adjust_lr_fn", "original"))
        if name in blank
    }


def as_torch_group(settings: Mapping[str, Any]) -> dict[str, Any]:
    group = {name: value for name, value in settings.items() if name in _UNDERSTOOD.split()}
    if "beta1" in settings:
        group["betas"] = settings["beta1"], settings["beta2"]
    if "ns_a" in settings:
        group["ns_coefficients"] = settings["ns_a"], settings["ns_b"], settings["ns_c"]
    return group
