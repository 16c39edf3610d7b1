"""A later start takes a stored trace if the model's code makes the same calls, and only then."""

import contextlib
import functools
import types

import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fsdpc
from fsdpc._capture.graph import Variant
from fsdpc._capture.trace import Tracer
from models import BATCH, Case, assert_identical, dealt, llama, tokens
from ranks import run_ranks
from repeats import combinations
from runs import train
from stacks import WIDTH, Scaled, Stack, classify, in_turn, program_of, samples
from zoo import ZOO, padded

ROWS = samples(4)


class Store(dict):
    read, write = dict.get, dict.__setitem__


@pytest.fixture
def traces(monkeypatch):
    """It has an item for each trace so far."""
    steps, trace = [], Tracer.trace
    monkeypatch.setattr(Tracer, "trace", lambda self, step: steps.append(step) or trace(self, step))
    return steps


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral", "lora", "bert", "t5", "resnet"])
@pytest.mark.soak(but="llama")
def test_an_unchanged_model_is_not_traced_again(name, traces):
    case, store = ZOO[name], Store()
    texts = [program_of(case.build()[0], case.data(3), case.loss_fn, store)[0] for _ in range(2)]
    assert (texts[1], len(traces)) == (texts[0], 1)


@pytest.mark.parametrize("variant", [Variant("bf16"), Variant("bf16-params"), Variant(evaluation=True)], ids=str)
@pytest.mark.soak(but="'bf16'")
def test_nor_is_one_that_recomputes_and_whose_lengths_vary(variant, traces):
    (model := llama(3, attention_dropout=0.1)).activation_checkpointing_enable()
    store, bounds = Store(), dict.fromkeys(batch := padded(2), (2, 17))
    texts = [program_of(model, batch, None, store, variant, bounds)[0] for _ in range(2)]
    assert (texts[1], len(traces)) == (texts[0], 1)


def changeable():
    """A model that never changes its lines of code, and for each of its knobs another value."""
    usual = {
        "number": (1, 2),
        "type": (1, 1.0),
        "function": (torch.sin, torch.cos),
        "tensor": (torch.ones(WIDTH), torch.ones(WIDTH) * 2),
        "swaps": (False, True),
        "wrapper": (lambda h: h, Scaled.apply),
        "hook": (None, torch.neg),
        "context": (contextlib.nullcontext, torch.no_grad),
        "autocast": (contextlib.nullcontext, functools.partial(torch.autocast, "cpu", torch.bfloat16)),
        "attention": (contextlib.nullcontext, functools.partial(sdpa_kernel, SDPBackend.MATH)),
        "generator": (contextlib.nullcontext, torch.random.fork_rng),
        "recomputes": (True, False),
        "rewinds": (True, False),
        "rows": (0, 2),
        "stores": (False, True),
        "result": ("loss", "other"),
        "metric": ("first", "second"),
    }
    knobs = types.SimpleNamespace(**{name: pair[0] for name, pair in usual.items()})

    def dropped(h):
        return F.dropout(h, 0.5).exp()

    def around(model, h):
        first, second = knobs.function(h) * knobs.number, h * (h.long() + knobs.type) * knobs.tensor
        h = knobs.wrapper(torch.sub(*((second, first) if knobs.swaps else (first, second))))
        if knobs.hook:
            h.register_hook(knobs.hook)
        with knobs.context(), knobs.autocast(), knobs.attention():
            heads = model.stem(h)[:, None, None]
            other = F.scaled_dot_product_attention(heads, heads, heads).flatten(1)
        with knobs.generator():
            h = dropped(h + other)
        recomputing = functools.partial(checkpoint, dropped, use_reentrant=False, preserve_rng_state=knobs.rewinds)
        h = (recomputing if knobs.recomputes else dropped)(h)
        mean = h.detach().mean()
        model.blocks[0].seen = mean if knobs.stores else model.blocks[0].seen
        return h * (2 if h.shape[0] > knobs.rows else 3)

    def loss_fn(model, batch):
        losses = {"loss": (loss := classify(model, batch)), "other": loss * 2}
        return {"loss": losses[knobs.result], knobs.metric: loss}

    return Stack(around=around), loss_fn, knobs, {name: pair[1] for name, pair in usual.items()}


@pytest.fixture(scope="module")
def usual():
    (model, loss_fn, *_), store = changeable(), Store()
    return program_of(model, ROWS, loss_fn, store)[0], store


@pytest.mark.parametrize("knob", [None, *changeable()[3]])
def test_any_change_to_the_program_is_noticed(knob, usual, traces):
    model, loss_fn, knobs, others = changeable()
    if knob:
        setattr(knobs, knob, others[knob])
    text = program_of(model, ROWS, loss_fn, Store(usual[1]))[0]
    assert (text == usual[0], len(traces)) == (knob is None, knob is not None)


def test_a_step_with_a_backward_of_its_own_is_always_traced(monkeypatch):
    store, model = Store(), Stack(around=lambda model, h: Scaled.apply(in_turn(model, h)))
    before = program_of(model, ROWS, store=store)[0]
    monkeypatch.setattr(Scaled, "factor", 2.0)
    assert program_of(model, ROWS, store=store)[0] != before


class Tanh:
    def __call__(self, h):
        return h.tanh()


@pytest.mark.parametrize("patch", [torch.tanh, Tanh(), functools.partial(torch.tanh), eval("lambda h: h.tanh()")])
def test_a_patch_inside_a_function_of_pytorch_is_noticed(patch, monkeypatch):
    store, model = Store(), Stack(around=lambda _, h: F.relu(h))
    assert '"aten.relu"' in program_of(model, ROWS, store=store)[0]
    monkeypatch.setattr(torch, "relu", patch)
    assert '"aten.relu"' not in program_of(model, ROWS, store=store)[0]


def test_a_trial_that_fails_at_another_size_is_replayed_too(traces):
    store, bounds = Store(), {"x": (8, WIDTH)}
    texts = [program_of(Stack(), ROWS, store=store, max_shapes=bounds)[0] for _ in range(2)]
    assert (texts[1], len(traces)) == (texts[0], 1)
    assert any(each.effects.has_failed for each in traces[0].passes.values())


def test_a_recomputation_that_differs_from_forward_is_not_stored():
    def around(model, h):
        model.scale = 0.5
        h = checkpoint(lambda h: (h * model.scale).sin(), h, use_reentrant=False)
        model.scale = model.afterwards
        return h

    store, model = Store(), Stack(around=around)
    model.afterwards = 1.0
    before = program_of(model, ROWS, store=store)[0]
    model.afterwards = 0.5
    assert program_of(model, ROWS, store=store)[0] != before


def test_a_hook_of_a_parameter_is_noticed():
    store, model = Store(), Stack()
    before = program_of(model, ROWS, store=store)[0]
    model.head.bias.register_hook(torch.neg)
    assert program_of(model, ROWS, store=store)[0] != before


def test_the_python_state_is_guarded_after_a_replay(traces):
    store, scale = Store(), torch.ones(WIDTH)
    model = Stack(around=lambda model, h: in_turn(model, h) * model.factor * scale)
    model.factor = 1.0
    for change in (lambda: scale.mul_(2), lambda: setattr(model, "factor", 2.0)):
        program_of(model, ROWS, store=store)
        count, guards = len(traces), program_of(model, ROWS, store=store)[1].guards()
        assert (len(traces), guards.changes()) == (count, [])
        change()
        assert guards.changes()


def test_a_step_that_now_counts_towards_a_branch_is_noticed():
    def around(model, h):
        model.steps += model.increment
        return h * 2 if model.steps < 100 else h

    store, model = Store(), Stack(around=around)
    model.steps = model.increment = 0
    before = program_of(model, ROWS, store=store)[0]
    model.increment = 1
    assert program_of(model, ROWS, store=store)[0] != before


DEEP = Case(functools.partial(llama, 4), tokens)


def train_deep(rank, size, may_trace):
    if not may_trace:
        Tracer.trace = None
    trainer, curve = train(rank, DEEP, dealt(DEEP.data(2 * size * BATCH), 2, size))
    return curve, trainer.state_dict()


@pytest.mark.parametrize("size", combinations([1, 2, 3], quick=[(2,)]))
def test_new_processes_train_alike_without_a_trace(size, tmp_path):
    variables = {"FSDPC_CACHE_DIR": str(tmp_path)}
    cold, warm = (run_ranks(size, train_deep, may_trace, variables=variables)[0] for may_trace in (True, False))
    assert warm[0] == cold[0]
    assert_identical(warm[1], cold[1])


def test_a_damaged_trace_is_made_again(tmp_path, monkeypatch, traces):
    monkeypatch.setenv("FSDPC_CACHE_DIR", str(tmp_path))

    def first_loss():
        torch.manual_seed(0)
        return fsdpc.Trainer(model := Stack(), torch.optim.SGD(model.parameters()), ROWS, classify).step(ROWS).loss

    expected = first_loss()
    (file,) = tmp_path.glob("*/trace")
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.warns(UserWarning, match="is damaged, and is made again"):
        assert first_loss() == expected
    assert (first_loss(), len(traces)) == (expected, 2)
