"""Optimizers and hooks as people write them: each gives what PyTorch gives, or is refused with its line."""

import copy
import functools
import logging
import re

import pytest
import torch
from torch import nn, optim

import fsdpc
from ranks import run_ranks
from rule_interpreter import Interpreter, Refused
from test_update_tracer import Custom, anneal, clipped, compare, counted, groups_of, small

LINE = r"test_optimizer_idioms\.py:\d+.*"


def custom(update, **attributes):
    def build(model):
        optimizer = Custom(groups_of(model), update)
        vars(optimizer).update(copy.deepcopy(attributes))
        return optimizer

    return build


def with_keys_made_of_settings(optimizer, group, p, state):
    by_decay = state.setdefault("momenta", {})
    for decay in optimizer.decays:
        state.setdefault(f"ema_{decay}", torch.zeros_like(p)).lerp_(p.grad, 1 - decay)
        by_decay.setdefault(decay, torch.zeros_like(p)).mul_(decay).add_(p.grad)
        p.sub_(state["ema_" + str(decay)] + by_decay[decay], alpha=group["lr"] * (group["every"] << 1 & 6))


def with_bounds_for_each(_, _group, p, state):
    top = state.setdefault("top", torch.zeros_like(p))
    torch._foreach_maximum_([top], [p.grad])
    torch._foreach_minimum_([top], 0.2)
    p.sub_(top)


def with_messages(_, group, p, state):
    count = counted(state)
    logging.getLogger(__name__).debug(f"{count}: {group['lr']:.3f}, {p.norm():.2f}")
    if group["lr"] < 0:
        message = f"lr is {group['lr']} in step {count}"
        raise ValueError(message)
    p.sub_(p.grad, alpha=group["lr"])


@pytest.mark.parametrize("update", [with_keys_made_of_settings, with_bounds_for_each, with_messages])
def test_one_set_of_rules_follows(update):
    assert len(compare(custom(update, decays=(0.5, 0.9)), anneal).texts) == 1


def test_the_script_may_put_another_kind_of_value_into_a_count():
    def update(optimizer, _group, p, _state):
        optimizer.count = 10 if optimizer.count is None else optimizer.count + 1
        p.sub_(p.grad / optimizer.count)

    def between(_model, optimizer, step):
        optimizer.count = {2: 0.5, 4: None}.get(step, optimizer.count)

    compare(custom(update, count=0), between)


def shortening(optimizer, _group, p, _state):
    p.mul_(sum(optimizer.factors))
    optimizer.factors[1:] = optimizer.factors[2:]


def through_its_dict(optimizer, _group, p, _state):
    sums = optimizer.__dict__.setdefault("sums", {})
    sums[p] = sums.get(p, 0) + p.grad
    p.sub_(sums[p])


def in_phases(_, _group, p, state):
    p.sub_(p.grad * (state.get("phase") == "warm"))
    state["phase"] = "main" if state else "warm"


REFUSED = {
    "carries the optimizer's factors": shortening,
    "carries the optimizer's sums": through_its_dict,
    "depends on 'phase' in the state": in_phases,
    "needs as a plain Python value": lambda o, g, p, s: s.setdefault(f"m{counted(s) % 2}", p.grad.clone()),
    "a number that changes from step to step": lambda o, g, p, s: p.mul_(counted(s) & 1),
    "turns a tensor into text": lambda o, g, p, s: p.mul_("nan" in str(p.grad)),
    "freezes or unfreezes": lambda o, g, p, s: p.requires_grad_(False),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_step_is_refused(reason):
    with pytest.raises(fsdpc.CaptureError, match=r"\.py:\d+.*" + reason):
        compare(custom(REFUSED[reason], factors=[0.1] * 8))


def test_a_string_in_the_state_does_not_follow_the_option_that_it_came_from():
    def update(optimizer, _group, p, state):
        p.sub_(p.grad * (state.setdefault("mode", optimizer.mode) == "on"))

    with pytest.raises(fsdpc.CaptureError, match="depends on 'mode' in the state"):
        compare(custom(update, mode="on"), lambda _, each, step: setattr(each, "mode", "off" if step else "on"))


def test_an_integer_that_would_be_rounded_refuses_the_step():
    def update(_, _group, p, state):
        state["seed"] = (state.get("seed", 12345) * 1103515245 + 12345) % 2**31
        p.sub_(p.grad * (state["seed"] % 7))

    with pytest.raises(Refused, match=LINE + "an integer beyond"):
        compare(custom(update))


def alike(layers=3):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers)))


@pytest.mark.parametrize("has_scheduler", [False, True])
def test_a_wrapper_around_step_is_traced_though_it_takes_its_name(has_scheduler):
    def build(model):
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        if has_scheduler:
            optim.lr_scheduler.StepLR(optimizer, 1)
        inner = optimizer.step

        @functools.wraps(inner)
        def step():
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)
            inner()

        optimizer.step = step
        return optimizer

    compare(build, steps=2, make_model=alike)


def test_a_hook_may_walk_a_model_with_many_parameters():
    compare(lambda model: clipped(model, optim.SGD(model.parameters())), steps=1, make_model=lambda: alike(17))


class Combined(optim.Optimizer):
    """Its inner optimizers have groups of their own."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.1})
        self.inner = {p: optim.Adam([p], fused=True) if p.dim() > 1 else optim.SGD([p]) for p in model.parameters()}

    def step(self):
        for each in self.inner.values():
            each.param_groups[0]["lr"] = self.param_groups[0]["lr"]
            each.step()


def test_inner_optimizers_with_their_own_groups_need_one_set_of_rules():
    def between(model, optimizer, step):
        anneal(model, optimizer, step)
        anneal(model, optimizer.inner[model[0].weight], step)

    assert len(compare(Combined, between, steps=3).texts) == 1


class Accumulating(optim.Optimizer):
    def __init__(self, inner, keeps=False, counts=False, set_to_none=True):
        self.inner, self.param_groups, self.state, self.count = inner, inner.param_groups, inner.state, 0
        self.keeps, self.counts, self.set_to_none = keeps, counts, set_to_none

    def step(self):
        self.count += 1
        if self.count % 2 == 0:
            self.inner.step()

    def zero_grad(self):
        if self.counts:
            self.count += 1
        if not (self.keeps and self.count % 2):
            self.inner.zero_grad(self.set_to_none)


def test_an_own_zero_grad_may_only_clear_the_gradients():
    for set_to_none in (True, False):
        compare(lambda model, on=set_to_none: Accumulating(optim.SGD(model.parameters()), set_to_none=on), steps=2)
    for option, reason in (("keeps", "keeps gradients"), ("counts", "changes state")):
        with pytest.raises(fsdpc.CaptureError, match=LINE + reason):
            Interpreter(model := small(), Accumulating(optim.SGD(model.parameters()), **{option: True})).step()


def test_the_trial_run_of_a_hook_leaves_nothing_behind():
    def build(model):
        def once(optimizer, *_):
            flags.append(model[0].bias.requires_grad)
            model[0].bias.requires_grad_(False)
            optimizer.add_param_group({"params": model[1].weight, "lr": 0.5})
            handle.remove()

        handle = (optimizer := optim.SGD(model[0].parameters())).register_step_post_hook(once)
        return optimizer

    flags = []
    compare(build, steps=3)
    assert flags == [True, True]


BATCH = {"x": torch.ones(2, 8)}


def mean_of(model, batch):
    return model(batch["x"]).mean()


@pytest.mark.parametrize("place", ["dict", "number", "none"])
def test_a_step_cannot_read_what_the_loss_function_leaves(place):
    def loss_fn(model, batch):
        notes["loss"] = optimizer.loss = mean_of(model, batch).detach()
        return mean_of(model, batch)

    def from_dict(_, _group, p, _state):
        p.sub_(p.grad * notes["loss"])

    def from_attribute(optimizer, _group, p, _state):
        p.sub_(p.grad * (1 if optimizer.loss is None else optimizer.loss))

    notes, model = {"loss": torch.ones(())}, small()
    optimizer = custom(from_dict if place == "dict" else from_attribute, loss=None if place == "none" else 1.0)(model)
    with pytest.raises(fsdpc.CaptureError, match=r"step\(\) reads .*loss.*which the model or the loss function writes"):
        fsdpc.Trainer(model, optimizer, BATCH, loss_fn)


def test_a_pre_hook_cannot_change_what_the_loss_reads():
    def hook(*_):
        options[key] *= 2

    options, key, model = {"scale": 1.0, "other": 1.0}, "other", small()
    (optimizer := optim.SGD(model.parameters())).register_step_pre_hook(hook)
    trainer = fsdpc.Trainer(model, optimizer, BATCH, lambda *both: mean_of(*both) * options["scale"])
    trainer.step(BATCH)
    key = "scale"
    for _ in range(2):
        with pytest.raises(fsdpc.StepError, match=LINE + re.escape("changes options['scale']")):
            trainer.step(BATCH)
    assert (trainer.completed_steps, options["other"]) == (1, 2.0)


def pulling_back(_, group, p, state):
    state.setdefault("kind", "anchored")
    p.sub_(p.grad, alpha=group["lr"]).lerp_(state.setdefault("anchor", p.clone()), 0.5)


def test_filled_state_loads_as_none_though_the_optimizer_counts_no_steps():
    model, plain = small(), small()
    trainer = fsdpc.Trainer(model, custom(pulling_back)(model), BATCH, mean_of)
    filled = trainer.optimizer_state_dict(fill_missing=True)
    trainer.load_optimizer_state_dict(filled)
    trainer.step(BATCH)
    mean_of(plain, BATCH).backward()
    custom(pulling_back)(plain).step()
    torch.testing.assert_close(trainer.state_dict(), plain.state_dict())

    filled["state"]["0.bias"]["anchor"].zero_()
    trainer.load_optimizer_state_dict(filled)
    assert list(trainer.optimizer_state_dict()["state"]) == ["0.bias"]
    filled["state"]["0.bias"]["kind"] = "free"
    with pytest.raises(fsdpc.StateError, match="'kind' is 'free'"):
        trainer.load_optimizer_state_dict(filled)


def start_from_own_weights(rank, _size):
    model = small()
    nn.init.constant_(model[0].bias, rank)
    optimizer = custom(pulling_back)(model)
    optimizer.state.update({p: {"kind": "anchored", "anchor": p.detach().clone()} for p in model.parameters()})
    with pytest.raises(fsdpc.Error, match="the values of the state that their optimizers hold"):
        fsdpc.Trainer(model, optimizer, BATCH, mean_of)


def test_ranks_cannot_start_from_different_state():
    run_ranks(2, start_from_own_weights)
