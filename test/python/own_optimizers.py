"""Optimizers as users write them, and all of torch.optim with its options."""

import math
from math import sqrt

import torch
from torch import optim


class Lion(optim.Optimizer):
    def __init__(self, params, lr=1e-3, betas=(0.9, 0.99), weight_decay=0.0):
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in filter(lambda p: p.grad is not None, group["params"]):
                p.data.mul_(1 - group["lr"] * group["weight_decay"])
                state, (beta1, beta2) = self.state[p], group["betas"]
                if len(state) == 0:
                    state["exp_avg"] = torch.zeros_like(p)
                update = state["exp_avg"] * beta1 + p.grad * (1 - beta1)
                p.add_(update.sign_(), alpha=-group["lr"])
                state["exp_avg"].mul_(beta2).add_(p.grad, alpha=1 - beta2)


class Lamb(optim.Optimizer):
    def __init__(self, params, lr=1e-2, betas=(0.9, 0.999), eps=1e-4, weight_decay=0.0):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is None:
                    continue
                grad, state = p.grad.data, self.state[p]
                if not state:
                    state["step"] = 0
                    state["exp_avg"] = torch.zeros_like(p.data)
                    state["exp_avg_sq"] = torch.zeros_like(p.data)
                beta1, beta2 = group["betas"]
                state["step"] += 1
                state["exp_avg"].mul_(beta1).add_(grad, alpha=1 - beta1)
                state["exp_avg_sq"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
                step_size = group["lr"] * math.sqrt(1 - beta2 ** state["step"]) / (1 - beta1 ** state["step"])
                update = state["exp_avg"] / state["exp_avg_sq"].sqrt().add(group["eps"])
                if group["weight_decay"] != 0:
                    update.add_(p.data, alpha=group["weight_decay"])
                weight_norm, update_norm = p.data.pow(2).sum().sqrt().clamp(0, 10), update.norm()
                trust_ratio = 1 if weight_norm == 0 or update_norm == 0 else weight_norm / update_norm
                state["trust_ratio"] = trust_ratio
                p.data.add_(update, alpha=-step_size * trust_ratio)


def inverse_root(matrix, power):
    values, vectors = torch.linalg.eigh(matrix.double())
    return (vectors @ values.pow(-1 / power).diag() @ vectors.t()).to(matrix.dtype)


class Shampoo(optim.Optimizer):
    def __init__(self, params, lr=0.05, momentum=0.0, eps=0.1, update_freq=2):
        super().__init__(params, {"lr": lr, "momentum": momentum, "eps": eps, "update_freq": update_freq})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is None:
                    continue
                grad, state = p.grad, self.state[p]
                if not state:
                    state["step"] = 0
                    state["factors"] = [group["eps"] * torch.eye(size, device=p.device) for size in p.shape]
                    state["roots"] = [grad.new_zeros(size, size) for size in p.shape]
                for axis, size in enumerate(p.shape):
                    grad = grad.transpose(0, axis).contiguous()
                    flat = grad.view(size, -1)
                    state["factors"][axis].add_(flat @ flat.t())
                    if state["step"] % group["update_freq"] == 0:
                        state["roots"][axis].copy_(inverse_root(state["factors"][axis], 2 * p.dim()))
                    grad = (state["roots"][axis] @ flat).view(grad.shape).transpose(0, axis)
                if group["momentum"] > 0:
                    grad = state["buffer"] = grad + group["momentum"] * state.get("buffer", 0)
                state["step"] += 1
                p -= group["lr"] * grad


class Foreach(optim.Optimizer):
    """Counts its steps in the group from the first one on, and on itself."""

    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr, "betas": (0.8, 0.9)})
        self.steps, self.warmup = 0, 3

    @torch.no_grad()
    def step(self, closure=None):
        self.steps += 1
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            params = [p for p in group["params"] if p.grad is not None]
            if not params:
                continue
            grads, (beta1, beta2) = [p.grad for p in params], group["betas"]
            first = [self.state[p].setdefault("m", torch.zeros_like(p)) for p in params]
            second = [self.state[p].setdefault("v", torch.ones_like(p)) for p in params]
            torch._foreach_lerp_(first, grads, 1 - beta1)
            torch._foreach_mul_(second, beta2)
            torch._foreach_addcmul_(second, grads, grads, 1 - beta2)
            rate = float(group["lr"]) * min(1.0, self.steps / self.warmup) / sqrt(int(group["step"]))
            torch._foreach_addcdiv_(params, first, torch._foreach_sqrt(second), [-rate for _ in params])


class Averaging(optim.Optimizer):
    """Starts from the weights, keeps a float that depends on data, and divides by a global norm."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        trained = [(p, group) for group in self.param_groups for p in group["params"] if p.grad is not None]
        total = math.sqrt(sum(p.grad.square().sum().item() for p, _ in trained))
        for p, group in trained:
            state = self.state[p]
            if "z" not in state:
                state.update(z=p.clone(), largest=0.0, k=1)
            state["largest"] = max(state["largest"], p.grad.abs().max().item())
            state["z"].sub_(p.grad, alpha=group["lr"] / (total if total > 1 else 1) / (1 + state["largest"]))
            p.data = p.data.lerp(state["z"], 1 / state["k"])
            state["k"] += 1


class Cautious(optim.AdamW):
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None and p.dim() > 1:
                    p.grad.sub_(p.grad.mean(dim=1, keepdim=True))
        return super().step(closure)


def made(kind, **options):
    return lambda parameters: kind(parameters, **options)


# Larger values of eps than the default keep a gradient that is zero but for rounding from taking whole steps.
PYTORCHS = {
    "adadelta": made(optim.Adadelta, rho=0.8, weight_decay=0.1, maximize=True),
    "adafactor": made(optim.Adafactor, weight_decay=0.1, eps=(1e-4, 1e-3)),
    "adagrad": made(optim.Adagrad, lr_decay=0.1, initial_accumulator_value=0.2, weight_decay=0.1),
    "adam": made(optim.Adam, lr=torch.tensor(0.01), eps=1e-4, weight_decay=0.1, amsgrad=True, maximize=True),
    "adamax": made(optim.Adamax, eps=1e-4, weight_decay=0.1, foreach=True),
    "adamw": made(optim.AdamW, eps=1e-4, betas=(0.3, 0.6), amsgrad=True, fused=True),
    "asgd": made(optim.ASGD, t0=2, lambd=0.1, weight_decay=0.1),
    "nadam": made(optim.NAdam, eps=1e-4, weight_decay=0.1, decoupled_weight_decay=True),
    "radam": made(optim.RAdam, eps=1e-4, betas=(0.9, 0.9), weight_decay=0.1),
    "rmsprop": made(optim.RMSprop, lr=1e-3, eps=1e-3, momentum=0.5, centered=True),
    "rprop": made(optim.Rprop, etas=(0.4, 1.3)),
    "sgd": made(optim.SGD, lr=0.03, momentum=0.9, nesterov=True, weight_decay=0.1, maximize=True),
}
USERS = {
    "lion": made(Lion, weight_decay=0.1),
    "lamb": made(Lamb, weight_decay=0.1),
    "shampoo": made(Shampoo, momentum=0.5),
    "foreach": Foreach,
    "averaging": Averaging,
    "subclass": made(Cautious, eps=1e-4),
}
