"""The rules that are traced from an optimizer's step, run by an interpreter beside the optimizer itself."""

import math
import random
import time

import numpy as np
import pytest
import timm.optim
import torch
import transformers
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_post_hook

import fsdpc
from fsdpc._capture.update.layout import flatten
from own_optimizers import PYTORCHS, USERS, made
from rule_interpreter import Interpreter, Refused


def small():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 3, bias=False))


def groups_of(model):
    return [{"params": [model[0].weight, model[0].bias]}, {"params": [model[1].weight]}]


def listed(optimizers):
    return optimizers if isinstance(optimizers, list) else [optimizers]


def compare(build, between=lambda *_: None, steps=7, is_export=False):
    """`build` makes a model's optimizers, and `between` gets both and the step's number. Returns the interpreter."""
    models = small(), small()
    plain, traced = map(build, models)
    interpreter = Interpreter(models[1], traced, is_export)
    for step in range(steps):
        for one, other in zip(*(model.parameters() for model in models), strict=True):
            one.grad = torch.randn_like(one) * (0.3 if step % 3 else 0.01)
            other.grad = one.grad.clone()
        for model, optimizers in zip(models, (plain, traced), strict=True):
            between(model, optimizers, step)
        for each in listed(plain):
            each.step()
        interpreter.step()
        torch.testing.assert_close(*(model.state_dict() for model in reversed(models)), rtol=1e-5, atol=1e-6)
    expected = {
        (name, key): torch.as_tensor(value).double()
        for name, stores in Interpreter(models[0], plain).held.items()
        for key, value in flatten(stores)[1].items()
    }
    torch.testing.assert_close({k: v.double() for k, v in interpreter.state.items()}, expected, rtol=1e-4, atol=1e-6)
    return interpreter


def anneal(_model, optimizer, step):
    for group in optimizer.param_groups:
        if group["lr"] is not None:
            group["lr"] = group["lr"] * 0.9
        if "weight_decay" in group:
            group["weight_decay"] = 0.1 if step % 2 else 0


def timms(name):
    return lambda groups: timm.optim.create_optimizer_v2(groups, name, lr=0.01, weight_decay=0.1)


DEFAULTS = "Adadelta Adafactor Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop SGD"
OPTIMIZERS = {
    **PYTORCHS,
    **USERS,
    **{f"default_{name}": getattr(optim, name) for name in DEFAULTS.split()},
    "adamw8bit": made(fsdpc.optim.AdamW8bit, min_8bit_size=64, maximize=True),
    "transformers": transformers.Adafactor,
    "transformers_with_momentum": made(transformers.Adafactor, lr=0.01, beta1=0.9, relative_step=False),
    **{f"timm_{name}": timms(name) for name in ("lamb", "adamp", "adopt", "madgrad", "lookahead_adamw", "cadan")},
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_one_set_of_rules_follows_each_optimizer_while_its_settings_change(name):
    assert len(compare(lambda model: OPTIMIZERS[name](groups_of(model)), anneal).texts) == 1


@pytest.mark.parametrize("name", [name for name in timm.optim.list_optimizers() if "muon" not in name])
@pytest.mark.filterwarnings("ignore")
@pytest.mark.soak
def test_timms_optimizers_are_followed_unless_they_draw_random_numbers(name):
    if any(word in name for word in ("fused", "bnb")):
        pytest.skip("it needs a CUDA library")
    if "kron" not in name and name != "adahessian":
        compare(lambda model: timms(name)(groups_of(model)))
        return
    with pytest.raises(fsdpc.CaptureError, match="draws random numbers"):
        Interpreter(model := small(), timms(name)(groups_of(model))).tracer.current()


def test_adamw_is_one_pointwise_rule_whose_text_is_the_same_for_any_settings():
    texts = [
        compare(lambda model, options=options: optim.AdamW(model[1].parameters(), **options), steps=1).texts
        for options in ({}, {"lr": 0.1, "weight_decay": 0, "betas": (0.0, 0.5), "foreach": True})
    ]
    assert texts[0] == texts[1]
    [text] = texts[0]
    calls = [line for line in text.splitlines() if "compute." in line and line.endswith("f32[3, 16]")]
    assert (text.count("fsdp.rule"), len(calls)) == (1, 15)
    assert all("fsdp.pointwise" in line for line in calls)


def test_momentum_goes_on_and_off_within_one_set_of_rules():
    def between(_model, optimizer, step):
        optimizer.param_groups[0]["momentum"] = 0.5 if step in (2, 3, 5) else 0

    interpreter = compare(lambda model: optim.SGD(groups_of(model), lr=0.1, dampening=0.3), between)
    assert len(interpreter.texts) == 1
    assert {name for name, _ in interpreter.state} == {"0.weight", "0.bias"}


def test_an_option_or_a_number_that_is_needed_as_it_is_leads_to_other_rules():
    def between(_model, optimizers, step):
        optimizers[0].param_groups[0].update(ns_steps=2 + step // 3, momentum=0.9 - step / 10)
        optimizers[1].param_groups[0]["amsgrad"] = step < 5

    def build(model):
        return [optim.Muon([model[0].weight, model[1].weight]), optim.Adam([model[0].bias], amsgrad=True)]

    assert len(compare(build, between).texts) == 4


@pytest.mark.parametrize("name", ["adamw", "foreach", "averaging", "timm_lamb"])
def test_parameters_come_and_go(name):
    def between(model, _optimizer, step):
        for parameter in [[model[0].bias], [], [model[1].weight], [model[0].weight, model[1].weight]][step % 4]:
            parameter.grad = None

    compare(lambda model: OPTIMIZERS[name](groups_of(model)), between)


@pytest.mark.parametrize("name", ["adagrad", "foreach", "averaging"])
def test_an_export_starts_from_the_state_that_the_constructor_made(name):
    compare(lambda model: OPTIMIZERS[name](groups_of(model)), steps=2, is_export=True)


def test_blocks_of_8_bit_state_are_aligned():
    interpreter = compare(lambda model: fsdpc.optim.AdamW8bit(groups_of(model), min_8bit_size=20), steps=1)
    assert interpreter.tracer.current().aligned == {"0.weight": 128}


class Custom(optim.Optimizer):
    """Calls `update(optimizer, group, parameter, state)` for each parameter with a gradient."""

    def __init__(self, params, update):
        super().__init__(params, {"lr": 0.1, "every": 2, "noise": 0.0})
        self.update, self.notes = update, []

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    self.update(self, group, p, self.state[p])


def counted(state):
    state["step"] = state.get("step", 0) + 1
    return state["step"]


def in_parts(_, group, p, _state):
    p[1:].sub_(p.grad[:-1], alpha=group["lr"])
    p.view(-1)[0] = group["lr"]
    p.grad[p.grad > 0.1] = 0
    p.t().add_(p.grad.t().clone().unsqueeze_(0).squeeze_(0))


def with_statistics(_, group, p, _state):
    g = p.grad.view(len(p), -1)
    scale = g.std() + g.abs().max(dim=1, keepdim=True).values + g.norm(p=1) + torch.dot(g[0], g[1]) + g.median()
    p.sub_((g / (1 + scale.abs())).view_as(p) * np.sqrt(group["lr"]) * (g > 0).any())


def with_flags_and_ranks(_, group, p, state):
    if not state:
        state.update(rank=2, is_warm=False, kind="low", nested={"sum": torch.zeros(())})
    state["nested"]["sum"] += p.grad[: state["rank"]].sum()
    if state["is_warm"] is True and type(group["lr"]) is float:
        p.sub_(state["nested"]["sum"] * group["lr"])
    state["is_warm"] = not state["is_warm"]


def skipping_small_gradients(_, group, p, state):
    state.setdefault("taken", 0)
    if p.grad.abs().mean() > 0.1 and math.isfinite(p.grad.sum()):
        state["taken"] += 1
        p.sub_(p.grad, alpha=group["lr"] / state["taken"])


def factorising_only_what_it_may(_, group, p, state):
    matrix = torch.diag(p.grad.abs().flatten()[:3] * 0 + p.grad.abs().mean() - 0.1)
    if p.grad.abs().mean() > 0.1:
        p.sub_(p.grad * torch.linalg.cholesky(matrix).trace())


def with_noise_switched_off(_, group, p, state):
    p.sub_(p.grad * torch.tensor([group["lr"], 2.0])[0] * TABLE[1] ** (counted(state) // group["every"]))
    if group["noise"] > 0:
        p.add_(torch.randn_like(p))


def catching_a_division_by_zero(_, group, p, state):
    state.setdefault("sum", p.grad.new().resize_as_(p.grad).zero_()).add_(p.grad)
    try:
        factor = 1 / (counted(state) - 2) + 1 / (p.grad.abs().max().item() // 0.5)
    except ZeroDivisionError:
        factor = 0
    p.sub_(state["sum"], alpha=group["lr"] * factor)


TABLE = torch.tensor([1.0, 0.5])
ACCEPTED = [
    in_parts,
    with_statistics,
    with_flags_and_ranks,
    skipping_small_gradients,
    factorising_only_what_it_may,
    with_noise_switched_off,
    catching_a_division_by_zero,
]


@pytest.mark.parametrize("update", ACCEPTED)
def test_the_ways_in_which_a_step_may_be_written(update):
    assert len(compare(lambda model: Custom(groups_of(model), update), anneal).texts) == 1


def test_python_state_that_a_step_reads_is_followed():
    options = {"scale": 1.0}

    def between(model, _optimizer, step):
        options["scale"], model[0].bias.is_slow = 1.0 + step // 3, step > 4

    def update(_, group, p, _state):
        p.sub_(p.grad, alpha=group["lr"] * options["scale"] * (0.1 if getattr(p, "is_slow", False) else 1))

    assert len(compare(lambda model: Custom(groups_of(model), update), between).texts) == 4


def test_what_a_step_only_logs_is_left_out_with_a_warning():
    def update(optimizer, _group, p, _state):
        optimizer.notes.append(p.grad.norm())
        optimizer.last_norm = p.grad.norm().item()

    with pytest.warns(RuntimeWarning, match="so it will not write") as found:
        Interpreter(model := small(), optimizer := Custom(groups_of(model), update)).tracer.current()
    assert (len(found), optimizer.notes, hasattr(optimizer, "last_norm")) == (2, [], False)


def test_what_python_would_raise_refuses_the_step():
    def update(_, group, p, state):
        if counted(state) > 2 and group["every"] == 3:
            raise ValueError("too late")
        p.sub_(p.grad, alpha=1 / group["lr"])

    model = small()
    interpreter = Interpreter(model, optimizer := Custom(groups_of(model), update))
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.param_groups[1].update(every=3)
    for _ in range(2):
        interpreter.step()
    with pytest.raises(Refused, match=r"tracer.py:\d+: step\(\) raises ValueError: too late"):
        interpreter.step()
    optimizer.param_groups[1].update(every=2, lr=0)
    with pytest.raises(Refused, match=r"tracer.py:\d+: a division by zero"):
        interpreter.step()


HISTORY, OUTSIDE = [1.0], torch.zeros(())


def following_the_first(optimizer, _group, p, _state):
    if optimizer.param_groups[0]["params"][0].grad.sum() > 0:
        p.sub_(p.grad)


def following_any(optimizer, _group, p, _state):
    flags = [bool(each.grad.sum() > 0) for group in optimizer.param_groups for each in group["params"]]
    p.sub_(p.grad * any(flags))


def until_small(_, _group, p, _state):
    while p.norm() > 1:
        p.mul_(0.5)


def asserting(_, _group, p, _state):
    if not p.grad.isfinite().all():
        raise FloatingPointError


def swallowing(_, _group, p, _state):
    try:
        p.add_(torch.rand_like(p))
    except Exception:
        p.sub_(p.grad)


def carrying(optimizer, _group, p, _state):
    optimizer.total = getattr(optimizer, "total", 0) + p.grad.norm().item()
    p.sub_(p.grad / optimizer.total)


def creating_on_data(_, _group, p, state):
    if p.grad.sum() > 0:
        state["m"] = p.grad.clone()


REFUSED = {
    "draws random numbers": lambda o, g, p, s: p.add_(torch.randn_like(p)),
    "random numbers": swallowing,
    "draws from 'random'": lambda o, g, p, s: p.mul_(random.random()),
    "uses 'time.time'": lambda o, g, p, s: p.mul_(time.time()),
    "carries .*HISTORY": lambda o, g, p, s: HISTORY.append(HISTORY[-1] / 2),
    "writes a tensor of shape": lambda o, g, p, s: OUTSIDE.add_(p.sum()),
    "needs as a plain Python value": lambda o, g, p, s: p.mul_([1, 2][counted(s) % 2]),
    "depends on data; use torch.where": lambda o, g, p, s: p.mul_(p[p > 0].mean()),
    "reaches for a tensor's memory": lambda o, g, p, s: p.grad.numpy(),
    "depends on a branch that it takes for another": following_the_first,
    "a branch that it takes for another": following_any,
    "loops here": until_small,
    "FloatingPointError.*depends on data": asserting,
}
REFUSED_BY_NAME = {
    "share memory": lambda o, g, p, s: s.update(z=p.data),
    "keeps adding to the state of '0.weight'": lambda o, g, p, s: s.setdefault("all", []).append(p.grad.clone()),
    "'thing' is a object": lambda o, g, p, s: s.update(thing=object()),
    "deletes 'm'": lambda o, g, p, s: s.pop("m") if s else s.update(m=p.clone()),
    "gives the optimizer's total a value that depends on parameters": carrying,
    "whether step.. creates 'm' of '0.weight' depends on data": creating_on_data,
    "under a key that is none of its parameters": lambda o, g, p, s: o.state["k"],
}


@pytest.mark.parametrize("reason", [*REFUSED, *REFUSED_BY_NAME])
def test_what_cannot_be_traced_is_refused_and_leaves_no_trace(reason):
    model = small()
    optimizer = Custom(groups_of(model), (REFUSED | REFUSED_BY_NAME)[reason])
    before, draws = (dict(vars(optimizer)), str(optimizer.param_groups)), random.getstate()
    with pytest.raises(fsdpc.CaptureError, match="(?s)" + reason) as refusal:
        Interpreter(model, optimizer).tracer.current()
    assert "test_update_tracer.py:" in str(refusal.value) or reason in REFUSED_BY_NAME
    assert (vars(optimizer), str(optimizer.param_groups)) == before
    assert (HISTORY, OUTSIDE.item(), random.getstate(), optimizer.state) == ([1.0], 0, draws, {})


def test_a_parameter_without_a_gradient_may_not_change():
    class Decaying(optim.SGD):
        def step(self):
            torch._foreach_mul_([p.data for p in self.param_groups[0]["params"]], 0.9)

    model = small()
    model[0].weight.grad = torch.ones(16, 8)
    with pytest.raises(fsdpc.CaptureError, match=r"changes '0\.bias' or its state, though it has no gradient"):
        Interpreter(model, Decaying(model.parameters())).step()


def clipped(model, optimizers):
    listed(optimizers)[0].register_step_pre_hook(
        lambda *_: [nn.utils.clip_grad_norm_(model.parameters(), 0.5), None][1]
    )
    return optimizers


def clamp(optimizer, _args, _kwargs):
    for parameter in (p for group in optimizer.param_groups for p in group["params"]):
        parameter.data.clamp_(-0.2, 0.2)


@pytest.mark.parametrize("name", ["sgd", "adafactor", "lamb", "shampoo"])
def test_a_hook_may_clip_by_the_global_norm(name):
    compare(lambda model: clipped(model, OPTIMIZERS[name](groups_of(model))))


def test_hooks_on_tensors_are_traced_and_the_others_run():
    calls = {}

    def build(model):
        optimizers = [optim.Adam(model[0].parameters()), optim.SGD(model[1].parameters(), lr=torch.tensor(0.1))]
        scheduler, own = optim.lr_scheduler.ExponentialLR(optimizers[1], 0.5), calls.setdefault(model, [])
        optimizers[0].register_step_pre_hook(lambda each, *_: own.append(each.param_groups[0]["lr"]))
        optimizers[1].register_step_post_hook(clamp)
        optimizers[1].register_step_post_hook(lambda *_: scheduler.step())
        return clipped(model, optimizers)

    assert len(compare(build).texts) == 1
    assert list(calls.values()) == [[1e-3] * 7] * 2
    with register_optimizer_step_post_hook(clamp):
        compare(lambda model: optim.Adam(model.parameters()), steps=2)


def test_hooks_that_cannot_be_honoured_are_refused():
    def traced_with(hook, is_export=False):
        optimizer = optim.SGD((model := small()).parameters())
        optimizer.register_step_pre_hook(clamp)
        optimizer.register_step_pre_hook(hook)
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        return Interpreter(model, optimizer, is_export)

    def halve(optimizer, *_):
        optimizer.param_groups[0]["lr"] /= 2

    def log_norm(optimizer, *_):
        norms.append(optimizer.param_groups[0]["params"][0].grad.norm().item())

    def log_later(optimizer, *_):
        norms.append(len(norms) and optimizer.param_groups[0]["params"][0].grad)

    norms = []
    with pytest.raises(fsdpc.CaptureError, match=r"tracer.py:\d+: step\(\) or one of its hooks changes norms"):
        traced_with(log_norm).step()
    with pytest.raises(fsdpc.CaptureError, match=r"halve .* changes a setting in the middle of the step"):
        traced_with(halve).step()
    with pytest.raises(fsdpc.CaptureError, match="the step hook print does only Python work"):
        traced_with(print, is_export=True).step()
    traced_with(halve, is_export=True).step()
    (interpreter := traced_with(log_later)).step()
    with pytest.raises(fsdpc.CaptureError, match=r"log_later .* only in some steps"):
        interpreter.step()
