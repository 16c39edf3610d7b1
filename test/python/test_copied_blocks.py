"""A block that makes the calls of an earlier one is copied, and the program is what tracing it would have given."""

import functools
from unittest import mock

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import fsdpc
from fsdpc._capture.graph import Call, Variant
from fsdpc._capture.replay.copies import Copy
from fsdpc._capture.writer import Functions
from models import BATCH, Case, assert_same_weights, dealt, gpt2, llama, oracle_on_ranks, rows, tokens
from ranks import join_process_group, run_ranks
from repeats import combinations
from runs import assert_same_run, train
from stacks import DEPTH, WIDTH, Scaled, Stack, classify, in_turn, program_of, residual, samples
from zoo import lora, padded

LAST = DEPTH - 1
# The first block is the template, and the second shows that blocks repeat.
ALL = {0, *range(2, DEPTH)}
ALL_BUT_LAST = ALL - {LAST}


@pytest.fixture
def repeated(monkeypatch):
    """For each graph that is written, the numbers of the blocks that are templates or copies."""
    found, add = [], Functions.add

    def noting(self, variant, graph, symbols):
        calls = (node for node in graph.nodes if isinstance(node, Call) and node.autograd.is_repeated)
        found.append({int(next(filter(str.isdigit, call.origin.module.split(".")))) for call in calls})
        add(self, variant, graph, symbols)

    monkeypatch.setattr(Functions, "add", noting)
    return found


def assert_as_if_traced(monkeypatch, *arguments, **options):
    text = program_of(*arguments, **options)[0]
    monkeypatch.setattr("fsdpc._capture.program.repeated_blocks", lambda _: {})
    assert text == program_of(*arguments, **options)[0]


def last_differs(usual, other, function):
    """The same line of code, with another value in the last block."""
    return lambda block, h: function(residual(block, h), other if block.number == LAST else usual)


def under(context, h):
    with context():
        return F.linear(h, torch.ones(WIDTH, WIDTH)).float()


def dropping(block, h):
    return h + F.dropout(block.second(F.dropout(block.first(h), 0.5)), 0.25)


def recomputed(function, **options):
    return lambda block, h: checkpoint(function, block, h, use_reentrant=False, **options)


def each_recomputed(model, h):
    for block in model.blocks:
        h = checkpoint(block, h, use_reentrant=False)
    return h


def leaving(term):
    def inside(block, h):
        block.term = term(hidden := block.first(h))
        return h + block.second(hidden)

    return inside


def writing_inside(block, h):
    hidden = block.first(h).clone()
    hidden[:, 1:].mul_(2)
    return block.second(hidden.relu_()) + h


def counting(block, h):
    block.seen += 1
    return residual(block, h)


def keeping(block, h):
    block.kept = -h
    return residual(block, block.kept)


def with_an_alias(block, h):
    block.alias = (result := residual(block, h))[:, 1:]
    return result


def writing_an_alias(model, h):
    h = in_turn(model, h)
    model.blocks[LAST].alias.mul_(2)
    return h


def catching(block, h):
    try:
        return residual(block, h) @ torch.ones(WIDTH if block.number < LAST else 2, WIDTH)
    except RuntimeError:
        return h * 2


def with_a_hook(model, h):
    (h := in_turn(model, h)).register_hook(lambda gradient: gradient * 2)
    return h


def with_a_penalty(model, h):
    result = in_turn(model, h)
    return result + torch.autograd.grad(result.sum(), h, create_graph=True)[0]


def passing_two(model, h):
    other = h
    for block in model.blocks:
        h = block(h, other := other.cos() + h)
    return h


def assigning(block, h):
    block.seen = block.seen + 1
    return residual(block, h)


def rotating(model, h):
    """The last block gets its gradient as a conjugated view, and the others do not."""
    z = in_turn(model, torch.complex(h, h.cos()))
    return (z.conj() * torch.complex(h, h).detach()).real


def detaching(model, h):
    memory = checkpoint(model.stem, h, use_reentrant=True)
    h = torch.ones_like(h, requires_grad=True)
    for block in model.blocks:
        h = block(h, memory)
    return h


def scaling_for_a_while(model, h):
    """Backward recomputes each block with another scale than forward had."""
    for block in model.blocks:
        block.scale = 0.5
        h = checkpoint(block, h, use_reentrant=False)
        block.scale = block.number
    return h


def freezing(*prefixes):
    return lambda model: [each.requires_grad_(False) for n, each in model.named_parameters() if n.startswith(prefixes)]


autocast = functools.partial(torch.autocast, "cpu", torch.bfloat16)
# Name -> the arguments of a stack, and the blocks that are templates or copies.
IDIOMS = {
    "plain": ({}, ALL),
    "dropout": ({"inside": dropping}, ALL),
    "writes inside": ({"inside": writing_inside}, ALL),
    "literals": ({"inside": lambda block, h: residual(block, h) * torch.tensor([1.0, 2, 3, 4, 5])}, ALL),
    "recomputed inside": ({"inside": recomputed(dropping)}, ALL),
    "recomputed from outside": ({"inside": dropping, "around": each_recomputed}, ALL),
    "a tensor is left behind": ({"inside": keeping}, ALL),
    "a size is computed later": ({"around": lambda m, h: (h := in_turn(m, h)) + h[h > 0].sum().detach() * 0}, ALL),
    "two kinds in turn": ({"inside": lambda block, h: residual(block, h) * (block.number % 2 + 2)}, {0, 1, 3, 4}),
    "the first takes no gradient": ({"prepare": freezing("stem")}, {1, 3, 4}),
    "frozen": ({"prepare": freezing("blocks")}, ALL),
    "all differ": ({"inside": lambda block, h: residual(block, h) / (block.number + 1)}, set()),
    "another number": ({"inside": last_differs(2, 3, torch.mul)}, ALL_BUT_LAST),
    "another zero": ({"inside": last_differs(0.0, -0.0, torch.copysign)}, ALL_BUT_LAST),
    "another type": ({"inside": last_differs(1, 1.0, lambda h, one: h * (h.long() + one))}, ALL_BUT_LAST),
    "another function": ({"inside": last_differs(torch.sin, torch.cos, lambda h, f: f(h))}, ALL_BUT_LAST),
    "one more call": ({"inside": last_differs(False, True, lambda h, more: -h if more else h)}, ALL_BUT_LAST),
    "one call less": ({"inside": last_differs(True, False, lambda h, more: -h if more else h)}, ALL_BUT_LAST),
    "no gradients": (
        {"inside": last_differs(torch.enable_grad, torch.no_grad, lambda h, c: h + under(c, h))},
        ALL_BUT_LAST,
    ),
    "autocast": ({"inside": last_differs(torch.enable_grad, autocast, lambda h, c: under(c, h))}, ALL_BUT_LAST),
    "a custom function": ({"inside": last_differs(lambda h: h, Scaled.apply, lambda h, f: f(h))}, ALL_BUT_LAST),
    "a caught error": ({"inside": catching}, ALL_BUT_LAST),
    "a parameter's hook": ({"prepare": lambda m: m.blocks[LAST].first.bias.register_hook(torch.neg)}, ALL_BUT_LAST),
    "a branch on a size": (
        {"inside": last_differs(0, 1, lambda h, rows: h * (2 if h.shape[0] > rows else 3))},
        ALL_BUT_LAST,
    ),
    "a buffer is written": ({"inside": counting}, set()),
    "a result is written": ({"around": lambda model, h: in_turn(model, h).mul_(2)}, set()),
    "an alias is left behind": ({"inside": with_an_alias}, set()),
    "an alias is written": ({"inside": with_an_alias, "around": writing_an_alias}, set()),
    "inputs that depend on each other": (
        {"inside": lambda b, h, other: residual(b, h) * other, "around": passing_two},
        set(),
    ),
    "recomputed with new draws": ({"inside": recomputed(dropping, preserve_rng_state=False)}, set()),
    "recomputed together": ({"around": lambda m, h: checkpoint_sequential(m.blocks, 2, h, use_reentrant=False)}, set()),
    "recomputed otherwise": (
        {"inside": lambda block, h: residual(block, h * block.scale), "around": scaling_for_a_while},
        set(),
    ),
    "a buffer is assigned again": ({"inside": recomputed(assigning)}, set()),
    "a buffer is assigned": ({"inside": assigning}, ALL),
    "conjugated gradients": ({"inside": lambda block, z: z * residual(block, z.abs()), "around": rotating}, set()),
    "an input gets no gradient": (
        {"inside": lambda block, h, memory: residual(block, h + memory.detach()), "around": detaching},
        set(),
    ),
    "terms of the loss": ({"inside": leaving(lambda hidden: hidden.square().mean())}, set()),
    "a gradient hook": ({"around": with_a_hook}, set()),
    "a second derivative": ({"around": with_a_penalty}, set()),
    "a branch on data": (
        {"around": lambda m, h: torch.cond(h.sum() > 0, torch.neg, torch.zeros_like, (in_turn(m, h),))},
        set(),
    ),
}


@pytest.mark.parametrize("name", IDIOMS)
def test_the_program_is_that_of_a_full_trace(name, monkeypatch, repeated):
    arguments, expected = IDIOMS[name]
    assert_as_if_traced(monkeypatch, Stack(**arguments), samples(3))
    assert repeated == [expected, set()]


def checkpointed_llama():
    (model := llama(4)).activation_checkpointing_enable()
    return model


MODELS = {
    "llama": (functools.partial(llama, 4), Variant()),
    "llama in bf16": (functools.partial(llama, 4), Variant("bf16")),
    "llama on bf16 parameters": (functools.partial(llama, 4), Variant("bf16-params")),
    "llama in evaluation": (functools.partial(llama, 4), Variant(evaluation=True)),
    "recomputed llama": (checkpointed_llama, Variant()),
    "gpt2 with dropout": (functools.partial(gpt2, 0.1, 4), Variant()),
    "lora": (functools.partial(lora, 4), Variant("bf16")),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.soak(but="bf16 parameters|gpt2")
def test_so_is_that_of_a_real_model_whose_lengths_vary(name, monkeypatch, repeated):
    make, variant = MODELS[name]
    bounds = dict.fromkeys(batch := padded(2), (2, 17))
    assert_as_if_traced(monkeypatch, make(), batch, None, variant=variant, max_shapes=bounds)
    assert 3 in repeated[0]


def attending(model, h):
    """As decoders read an encoder's result."""
    memory = model.stem(h).sin()
    h = model.stem(h.detach())
    for block in model.blocks:
        h = block(h, memory)
    return h


def sharing_weights(model):
    for block in model.blocks[3:]:
        block.first = model.blocks[2].first


def collecting(model, h):
    return sum(h := block(h) for block in model.blocks) * model.blocks[LAST].second.weight.sum()


# Here a copy adds up the gradients of a tensor in another order than a full trace.
SHARING = {
    "an input": {"inside": lambda block, h, memory: residual(block, h * memory) + memory, "around": attending},
    "weights": {"prepare": sharing_weights},
    "blocks": {"around": lambda model, h: in_turn(model, in_turn(model, h))},
    "results and weights": {"around": collecting},
    "a hidden result": {"inside": leaving(torch.tanh), "around": lambda m, h: in_turn(m, h) * terms_of(m)},
}


def terms_of(model):
    return sum(vars(block).pop("term") for block in model.blocks)[:, :WIDTH]


def case_and_steps(name, size):
    case = Case(functools.partial(Stack, **SHARING[name]), samples, classify)
    return case, dealt(case.data(3 * size * BATCH), 3, size)


def train_sharing(rank, size, name):
    trainer, curve = train(rank, *case_and_steps(name, size))
    return curve, trainer.state_dict()


@pytest.mark.parametrize(
    ("name", "size"), combinations(SHARING, [1, 2, 3], quick=list(zip(SHARING, [3, 2, 1, 1, 1], strict=True)))
)
def test_blocks_that_share_tensors_train_as_in_pytorch(name, size, repeated):
    case, steps = case_and_steps(name, size)
    model, optimizer = case.build()
    program_of(model, samples(1))
    assert LAST in repeated[0]
    curve = oracle_on_ranks(case, model, optimizer, steps)
    assert_same_run(run_ranks(size, train_sharing, name)[0], curve, model)


def train_in_own_loop(rank, size, store):
    join_process_group(rank, size, store)
    model, _ = SHARDED.build()
    for module in (*model.model.layers, model):
        fsdpc.fully_shard(module)
    batch = rows(SHARDED.data(size * BATCH), rank * BATCH, BATCH)
    with mock.patch.object(Copy, "replace", autospec=True, side_effect=Copy.replace) as replace:
        model(**batch).loss.backward()
    return replace.called, {name: each.grad.full_tensor() for name, each in model.named_parameters()}


SHARDED = Case(
    functools.partial(llama, 4, use_cache=False),
    lambda count: dict.fromkeys(["input_ids", "labels"], tokens(count)["input_ids"]),
)


@pytest.mark.parametrize("size", combinations([1, 2, 3], quick=[(2,)]))
def test_a_sharded_module_has_its_blocks_copied_too(size, tmp_path):
    model, _ = SHARDED.build()
    model(**SHARDED.data(size * BATCH)).loss.backward()
    has_copied, gradients = run_ranks(size, train_in_own_loop, tmp_path / "store")[0]
    assert has_copied
    assert_same_weights(gradients, {name: each.grad for name, each in model.named_parameters()})
