"""A step that depends on a draw or on an earlier step is refused, and one that only seems to is not."""

import contextlib
import copy
import datetime
import functools
import inspect
import itertools
import random
import re
import time
from collections import OrderedDict, deque
from random import uniform

import numpy
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor

import fsdpc
from fsdpc._capture.graph import Variant
from test_python_state import Net, assert_follows, capture_of, classify, traced

CALLS = 0


class Center(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("center", torch.zeros(5))

    def forward(self, h):
        result = h - self.center
        self.center = 0.9 * self.center + 0.1 * h.detach().mean(0)
        return result


class Frozen(OrderedDict):
    def _refuse(self, *_, **__):
        raise TypeError("this mapping is frozen")

    update = clear = pop = setdefault = __delitem__ = _refuse


def model_with(function):
    model = Net(function, calls=0, ready=False, rate=1.0, log=[], queue=deque(maxlen=300), never=0.0, table=None)
    model.beside, model.totals, model.config = [Center()], {"calls": 0}, Frozen(width=5)
    model.own, model.generator = random.Random(0), numpy.random.default_rng(0)
    model.ticks, model.schedule, model.array = itertools.count(), iter([1.0, 2.0]), numpy.zeros(2)
    model.once, model.cycle, model.flags = model.parameters(), itertools.cycle([1.0, 2.0]), bytearray(2)
    model.sums, model.recurrent = torch.zeros(()), nn.GRU(5, 5) if function is recur else None
    model.register_buffer("mean", torch.zeros(5))
    model.register_buffer("unset", None)
    return model


def visible_state(model):
    kept = {key: vars(model)[key] for key in ("calls", "ready", "rate", "log", "queue", "table", "totals", "config")}
    generators = random.getstate(), numpy.random.get_state()[1].tolist(), numpy.random.get_state()[2:]
    generators += model.own.getstate(), model.generator.bit_generator.state
    others = repr(model.ticks), model.array.tolist(), model.beside[0].center.tolist(), model.unset, CALLS
    others += model.flags, model.schedule.__length_hint__(), inspect.getgeneratorstate(model.once)
    return copy.deepcopy((kept, list(vars(model)), generators, others, len(model.last._forward_hooks)))


def first_batch(m, h):
    if not m.ready:
        m.mean.copy_(h.detach().mean(0))
        m.ready = True
    return h - m.mean


def warm_up(m, h):
    m.calls += 1
    return h if m.calls < 100 else h * 2


def freeze_at_first(m, h):
    m.calls += 1
    return h.detach() if m.calls < 100 else h


def count_in_a_new_dict(m, h):
    if not hasattr(m, "statistics"):
        m.statistics = {"calls": 0}
    m.statistics["calls"] += 1
    return h * 2 if m.statistics["calls"] > 100 else h


def accumulate_in_a_plain_tensor(m, h):
    m.sums = m.sums + h.detach().sum()
    return h


def one_late_step(m, h):
    m.totals["calls"] += 1
    return h * 2 if m.totals["calls"] == 123456 else h


def late_flag(m, h):
    h = h * 2 if m.ready else h
    m.calls += 1
    if m.calls > 500:
        m.ready = True
    return h


def stages(_, h):
    global CALLS
    CALLS += 1
    return h * (1, 2)[CALLS // 1000 % 2]


def decay(m, h):
    m.rate *= 0.999
    return h * max(m.rate, 0.5)


def counter_in_backward(m, h):
    m.calls += 1
    strength = float(2 / (1 + numpy.exp(-m.calls / 1000)) - 1)
    h.register_hook(lambda gradient: -strength * gradient)
    return h


def late_queue(m, h):
    m.queue.append(h.detach())
    return h + m.queue[0] if len(m.queue) > 200 else h


def fill_a_buffer(m, h):
    m.unset = h.detach().mean(0) if m.unset is None else m.unset
    return h - m.unset


def count_in_an_array(m, h):
    m.array[0] += 1
    return h * float(m.array[0])


def count_in_bytes(m, h):
    m.flags[0] += 1
    return h * m.flags[0]


def add_a_hook_each_time(m, h):
    m.last.register_forward_hook(lambda *arguments: arguments[2] * 2)
    return h


def shuffle(_, h):
    order = [0, 1, 2, 3, 4]
    random.shuffle(order)
    return h[:, order]


def draw_for_the_next_step(m, h):
    h = h * 2 if m.ready else h
    m.ready = random.random() < 0.001
    return h


def by_table(look_up):
    def function(m, h):
        m.calls += 1
        return h * look_up(m.calls)

    return function


def unfreeze_late(m, h):
    m.calls += 1
    m.last.requires_grad_(m.calls < 20)
    return h


def draw_fixed_noise(_, h):
    torch.manual_seed(0)
    return h + torch.randn(5)


MILESTONES, RATES, FLAT_AT_FIRST, DRAINED = {20, 40}, {30: 3.0}, [1.0] * 30 + [2.0, 1.0], [1.0] * 30
RAMP = numpy.ones(100) + numpy.arange(100) // 50

REFUSED = [
    (by_table(lambda calls: 2 if calls in MILESTONES else 1), "in 'calls'"),
    (by_table(lambda calls: RATES.get(calls, 1.0)), "in 'calls'"),
    (by_table(lambda calls: FLAT_AT_FIRST[calls]), "in 'calls'"),
    (by_table(lambda calls: float(RAMP[calls])), "in 'calls'"),
    (lambda _, h: h * DRAINED.pop(0), "DRAINED'"),
    (unfreeze_late, "in 'calls'"),
    (draw_fixed_noise, "seeds PyTorch's generator"),
    (lambda _, h: h * datetime.datetime.now().microsecond, "something else each time"),
    (first_batch, "in 'ready'"),
    (warm_up, "in 'calls'"),
    (one_late_step, r"in 'totals\['calls'\]'"),
    (freeze_at_first, "in 'calls'"),
    (count_in_a_new_dict, r"in 'statistics\['calls'\]'"),
    (accumulate_in_a_plain_tensor, "in 'sums'"),
    (late_flag, "in 'calls'"),
    (stages, "CALLS'"),
    (decay, "in 'rate'"),
    (counter_in_backward, "in 'calls'"),
    (late_queue, "in 'queue'"),
    (fill_a_buffer, "in 'unset'"),
    (count_in_an_array, "in 'array'"),
    (add_a_hook_each_time, "in 'last._forward_hooks'"),
    (lambda m, h: m.beside[0](h), r"in 'beside\[0\].center'"),
    (lambda m, h: h * next(m.schedule), "the iterator 'schedule'"),
    (lambda m, h: h * sum(each for each in m.schedule), "the iterator 'schedule'"),
    (lambda m, h: h + sum(map(torch.norm, m.once)), "the iterator 'once'"),
    (lambda m, h: h * dict(zip("a", m.cycle, strict=False))["a"], "the iterator 'cycle'"),
    (count_in_bytes, "in 'flags'"),
    (lambda m, h: h * 2 if next(m.ticks) > 50 else h, "in 'ticks'"),
    (lambda _, h: h * random.random(), r"Python's random \(random\)"),
    (lambda _, h: h if random.random() > 1e-9 else h * 0, "Python's random"),
    (lambda _, h: h * 2 if uniform(0, 10) > 9.9999 else h, r"Python's random \(uniform\)"),
    (lambda m, h: m.own.choice([torch.sin, torch.cos])(h), r"Python's random \(choice\)"),
    (lambda _, h: h * 2 if random.SystemRandom().random() < 0.01 else h, "Python's random"),
    (shuffle, r"Python's random \(shuffle\)"),
    (draw_for_the_next_step, "Python's random"),
    (lambda _, h: h * numpy.random.beta(2, 2), r"NumPy \(beta\)"),
    (lambda _, h: h * 2 if numpy.random.rand(3)[1] < 1e-6 else h, r"NumPy \(rand\)"),
    (lambda m, h: h + torch.from_numpy(m.generator.normal(size=5)).float(), r"NumPy \(normal\)"),
    (lambda _, h: h * 2 if numpy.random.default_rng().integers(10**6) == 0 else h, r"NumPy \(integers\)"),
    (lambda _, h: h * (time.time() % 7), r"time.time\(\)"),
]


@pytest.mark.parametrize(("function", "cause"), REFUSED)
def test_refuses_by_name_and_line_and_leaves_everything_as_it_was(function, cause):
    model = model_with(function)
    before = visible_state(model)
    with pytest.raises(fsdpc.CaptureError, match=rf"^{re.escape(__file__)}:\d+: the step .*{cause}"):
        traced(model)
    assert visible_state(model) == before


@functools.cache
def cached_table(width):
    return torch.arange(width).cos()


def count_and_log(m, h):
    m.calls += 1
    assert m.calls > 0
    if m.calls % 100 == 0:
        m.log.append(f"call {m.calls}: {h.mean().item():.3f}")
    return h


def cache_and_warn_once(m, h):
    if not m.ready:
        m.ready, m.table = True, torch.arange(5.0).sin() + m.mean
    return h * m.table * cached_table(5)


def collect_with_a_hook(m, h):
    if not m.act._forward_hooks:
        m.act.register_forward_hook(lambda _, __, output: m.queue.append(output))
    m.act(h)
    return h + m.queue[-1]


def keep_an_average(m, h):
    m.table = h.detach().mean() if m.table is None else 0.9 * m.table + 0.1 * h.detach().mean()
    m.log.append(h.detach())
    m.totals["calls"] += len(m.log)
    return h


def drop_no_layer(m, h):
    if random.random() < m.never or not m.generator.uniform(0, 1) > m.never or (numpy.random.rand(3) < m.never).any():
        return h * 0
    return h


def time_it(m, h):
    start = time.perf_counter()
    h = h.sin()
    m.rate += time.perf_counter() - start
    m.log.append((next(m.ticks), random.choice("ab")))
    return h


def recur(m, h):
    """A recurrent layer keeps a list of its weights up to date."""
    return m.recurrent(h)[0]


def draw_with_a_seed(_, h):
    return h * numpy.random.RandomState(3).rand() * random.Random(4).random() * numpy.random.default_rng(5).random()


def log_values(m, h):
    m.calls += 1
    if m.calls % 100 == 0:
        m.log.append((h.mean(0).tolist(), h.detach().cpu().numpy().max(), h[h > 0].mean().item()))
    return h


def move_a_table(m, h):
    m.sums = m.sums.detach().to(h.device)
    return h + m.sums


HARMLESS = [
    log_values,
    move_a_table,
    count_and_log,
    cache_and_warn_once,
    collect_with_a_hook,
    keep_an_average,
    drop_no_layer,
    time_it,
    recur,
    draw_with_a_seed,
]


@pytest.mark.parametrize("function", HARMLESS)
def test_takes_what_cannot_change_a_later_step_and_leaves_everything_as_it_was(function):
    model = model_with(function)
    before = visible_state(model)
    _, guards = traced(model)
    assert visible_state(model) == before
    assert not guards.changes()
    assert not isinstance(cached_table(5), FakeTensor)
    cached_table.cache_clear()


def test_all_of_that_together_trains_like_pytorch():
    def function(m, h):
        for each in (count_and_log, cache_and_warn_once, collect_with_a_hook, drop_no_layer, draw_with_a_seed):
            h = each(m, h)
        return h

    assert_follows(lambda: (model_with(function), classify, lambda _: None), 3)


def test_a_cache_may_come_of_frozen_weights_only():
    def function(m, h):
        m.table = m.first.bias.detach().sin() if m.table is None else m.table
        return h * m.table

    model = model_with(function)
    with pytest.raises(fsdpc.CaptureError, match="in 'table'"):
        traced(model)
    model.first.requires_grad_(False)
    assert "aten.sin" in traced(model)[0]


def test_what_an_earlier_program_would_have_kept_is_refused_once_it_matters():
    def function(m, h):
        m.table = m.rate if m.table is None else m.table
        return h * (m.rate / m.table)

    model = model_with(function)
    capture = capture_of(model)
    capture.program(Variant(), frozenset(), ())
    model.rate = 0.5
    with pytest.raises(fsdpc.CaptureError, match="in 'table'"):
        capture.program(Variant(), frozenset(), ())


def test_a_draw_is_refused_once_it_can_matter():
    model = model_with(drop_no_layer)
    _, guards = traced(model)
    model.never = 0.01
    assert guards.changes()
    with pytest.raises(fsdpc.CaptureError, match="depends on a draw"):
        traced(model)


def statistic_for_evaluation(m, h):
    if m.training:
        m.table = h.detach().mean(0)
    return h if m.training or m.table is None else h - m.table


def count_for_evaluation(m, h):
    m.calls += m.training
    return h if m.training or m.calls < 100 else h * 2


def count_in_training(m, h):
    if m.training:
        m.calls += 1
        m.log.append(h.detach())
        m.table = m.log[-1]
    return h


@pytest.mark.parametrize(
    ("function", "name"),
    [(statistic_for_evaluation, "table"), (count_for_evaluation, "calls"), (count_in_training, "")],
)
def test_evaluation_is_refused_if_it_depends_on_what_training_leaves(function, name):
    capture = capture_of(model_with(function))
    capture.program(Variant(), frozenset(), ())
    with pytest.raises(fsdpc.CaptureError, match=f"in '{name}'") if name else contextlib.nullcontext():
        assert "evaluation" in capture.program(Variant(evaluation=True), frozenset(), ())[0]


def test_training_is_refused_once_it_depends_on_what_evaluation_leaves():
    def function(m, h):
        m.ready = m.ready if m.training else True
        return h * 2 if m.training and m.ready else h

    def only_evaluation_writes(m, h):
        if not m.training:
            m.table = h.detach().mean(0)
        return h - m.table if m.training and m.table is not None else h

    for each, name in (function, "ready"), (only_evaluation_writes, "table"):
        capture = capture_of(model_with(each))
        guards = capture.program(Variant(), frozenset(), ())[1].guards()
        capture.program(Variant(evaluation=True), frozenset(), ())
        assert [change.label for change in guards.changes()] == [name]
        with pytest.raises(fsdpc.CaptureError, match=f"in '{name}'"):
            capture.program(Variant(), frozenset(), ())


def test_a_writable_memmap_is_followed_or_refused(tmp_path):
    small, large = (numpy.memmap(tmp_path / str(size), "f4", "w+", shape=size) for size in (2, 5 << 20))
    _, guards = traced(Net(lambda _, h: h * float(small[0]) / len(large)))
    assert not guards.changes()
    small[0] = 2
    assert [change.label for change in guards.changes()] == ["small"]
    with pytest.raises(fsdpc.CaptureError, match="reads 'large', a large memmap"):
        traced(Net(lambda _, h: h * float(large[0])))
    constant = numpy.memmap(large.filename, "f4", "r")
    assert not traced(Net(lambda _, h: h + float(constant[0])))[1].changes()
