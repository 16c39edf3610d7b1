"""Optimizers that PyTorch lacks. They are plain PyTorch, and so also work without a `Trainer`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

__all__ = ["AdamW8bit"]

_BLOCK_SIZES = (256, 128, 64)
_MAX_SIGNED, _MAX_UNSIGNED = 127, 255
_TINY = torch.finfo(torch.float32).tiny


def _block_size(elements: int, min_elements: int) -> int | None:
    return (
        next((size for size in _BLOCK_SIZES if elements % size == 0), None)
        if elements >= max(min_elements, 1)
        else None
    )


def _read_signed(codes: Tensor, scales: Tensor) -> Tensor:
    """`codes` is [blocks, size], and `scales` [blocks, 1], as in the three below."""
    roots = codes.to(scales.dtype) / _MAX_SIGNED
    return roots * roots.abs() * scales


def _write_signed(values: Tensor, codes: Tensor, scales: Tensor) -> None:
    scales.copy_(values.abs().amax(dim=1, keepdim=True))
    codes.copy_(((values.abs() / scales.clamp(min=_TINY)).sqrt() * _MAX_SIGNED).round() * values.sign())


def _read_unsigned(codes: Tensor, scales: Tensor) -> Tensor:
    return (codes.to(scales.dtype) / _MAX_UNSIGNED).square().square() * scales


def _write_unsigned(values: Tensor, codes: Tensor, scales: Tensor) -> None:
    scales.copy_(values.amax(dim=1, keepdim=True))
    # A moment that rounded to 0 would leave only eps to divide the first by.
    codes.copy_(((values / scales.clamp(min=_TINY)).sqrt().sqrt() * _MAX_UNSIGNED).round().maximum(values.sign()))


class AdamW8bit(torch.optim.Optimizer):
    """AdamW with both moments in 8 bits, in about a quarter of the memory.

    The flattened parameter is cut into blocks of 256, 128 or 64 elements, the largest that divides it. Each block
    keeps its largest magnitude in float32, and each element a root of its share of that. For the second moment, that
    is the fourth root. The first is kept as the square root of its ratio to the root of the second, so that small
    elements beside large ones take steps of the right size. A step uses the new moments before they are rounded.

    Args:
        params, lr, betas, eps, weight_decay, maximize: As for `torch.optim.AdamW`.
        min_8bit_size: A parameter with fewer elements keeps its moments in float32, as does one that no block divides.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        maximize: bool = False,
        min_8bit_size: int = 4096,
    ) -> None:
        for name, value in (("lr", lr), ("eps", eps), ("weight_decay", weight_decay)):
            if not value >= 0:
                raise ValueError(f"{name} must be at least 0, not {value}")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers from 0 to below 1, not {betas}")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "maximize": maximize, "min_8bit_size": min_8bit_size})

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, group)
        return loss

    def _update(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        if gradient.is_sparse or gradient.is_complex():
            raise RuntimeError("AdamW8bit takes neither sparse nor complex gradients")
        state, dtype = self.state[parameter], torch.promote_types(parameter.dtype, torch.float32)
        if not state:
            state.update(_new_state(parameter, dtype, _block_size(parameter.numel(), int(group["min_8bit_size"]))))
        state["step"] += 1
        (beta1, beta2), step, is_coded = group["betas"], state["step"].item(), "exp_avg_scale" in state
        first, second, gradient = state["exp_avg"], state["exp_avg_sq"], gradient.to(dtype)
        if is_coded:
            blocks = len(state["exp_avg_scale"])
            stored = [
                (state[key].view(blocks, -1), state[f"{key}_scale"].view(-1, 1)) for key in ("exp_avg", "exp_avg_sq")
            ]
            second, gradient = _read_unsigned(*stored[1]), gradient.reshape(blocks, -1)
            first = _read_signed(*stored[0]) * second.sqrt()
        first.lerp_(-gradient if group["maximize"] else gradient, 1 - beta1)
        second.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        root = second.sqrt()
        denominator = root / (1 - beta2**step) ** 0.5 + group["eps"]
        change = (first / denominator * (group["lr"] / (1 - beta1**step))).view(parameter.shape)
        parameter.copy_(parameter.to(dtype) * (1 - group["lr"] * group["weight_decay"]) - change)
        if is_coded:
            _write_signed(torch.where(root > 0, first / root, 0), *stored[0])
            _write_unsigned(second, *stored[1])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """PyTorch's own would convert the codes and the scales to the dtype of their parameter."""
        super().load_state_dict({**state_dict, "state": {}})
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for parameter, key in zip(group["params"], saved["params"], strict=True):
                for name, value in state_dict["state"].get(key, {}).items():
                    self.state[parameter][name] = value.to("cpu" if name == "step" else parameter.device, copy=True)


def _new_state(parameter: Tensor, dtype: torch.dtype, block_size: int | None) -> dict[str, Tensor]:
    state = {"step": torch.tensor(0.0, device="cpu")}
    for key, code in (("exp_avg", torch.int8), ("exp_avg_sq", torch.uint8)):
        state[key] = parameter.new_zeros(parameter.shape, dtype=code if block_size else dtype)
        if block_size:
            state[f"{key}_scale"] = parameter.new_zeros(parameter.numel() // block_size, dtype=dtype)
    return state
