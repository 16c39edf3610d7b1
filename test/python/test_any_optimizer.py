"""Whole runs with every optimizer of torch.optim, with users' own, and with 8-bit AdamW."""

import copy
import dataclasses

import pytest
import torch
import transformers
from torch import nn, optim
from torch.utils._pytree import tree_leaves, tree_map

import fsdpc
from models import BATCH, Case, assert_identical, assert_same_curve, dealt, numbers, oracle_on_ranks, squared_error
from own_optimizers import PYTORCHS, USERS, Foreach, Lamb, Shampoo
from programs import ROOT
from ranks import run_ranks
from repeats import combinations
from runs import assert_same_run, distance, run_executable, train

STEPS, SAVED = 7, 3
EVERY = {**PYTORCHS, **USERS, "transformers": transformers.Adafactor}


class Towers(nn.ModuleDict):
    """A layer for each optimizer, so that one program holds all of them."""

    def __init__(self, names, inputs=7, outputs=5):
        super().__init__({name: nn.Linear(inputs, outputs) for name in names})

    def forward(self, x):
        return sum(layer(x).tanh() for layer in self.values()) / len(self)


def samples(count):
    return {"x": torch.randn(count, 6, 7), "y": 3 * torch.randn(count, 6, 5)}


def case_of(makers):
    def make_optimizers(model):
        return [makers[name](layer.parameters()) for name, layer in model.items()]

    return Case(lambda: Towers(makers), samples, squared_error, make_optimizers)


ALL = case_of(EVERY)


def steps_for(case, size):
    return dealt(case.data(STEPS * size * BATCH), STEPS, size)


def states_of(model, optimizers):
    return {name: each.state[p] for name, p in model.named_parameters() for each in optimizers if each.state.get(p)}


def assert_same_states(actual, expected):
    """Also in keys, containers, dtypes and Python types. A number that is a tensor on some paths is always one."""
    for name, state in expected.items():
        for key in {"RMS", "trust_ratio"}.intersection(state):
            state[key] = torch.as_tensor(state[key], dtype=torch.float32)
        assert tree_map(type, actual[name]) == tree_map(type, state)
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=1e-5)


def train_and_resume(rank, size, first, second, folder):
    steps = steps_for(ALL, size)
    trainer, curve = train(rank, ALL, steps[:SAVED], **first)
    trainer.save(folder)
    resumed, _ = train(rank, ALL, [], **second)
    resumed.load(folder)
    assert_identical(resumed.optimizer_state_dict()["state"], trainer.optimizer_state_dict()["state"])
    curve += [numbers(resumed.step(step[rank])) for step in steps[SAVED:]]
    return curve, resumed.state_dict(), resumed.optimizer_state_dict()


PER_PARAM = {"layout": "per_param"}
SHARDINGS = [
    (1, {}, PER_PARAM),
    (2, PER_PARAM, {"strategy": "shard_optimizer"}),
    (3, {}, PER_PARAM),
    (2, {"strategy": "no_shard"}, {"strategy": "shard_grad_op"}),
    (3, {"strategy": "shard_optimizer", **PER_PARAM}, {"strategy": "no_shard", **PER_PARAM}),
    (4, {"strategy": "hybrid_shard", "shard_size": 2}, {}),
]


@pytest.mark.parametrize(
    ("size", "first", "second", "norm"),
    combinations(SHARDINGS, [None, 0.1], quick=[(*SHARDINGS[2], None)]),
    ids=str,
)
def test_every_optimizer_matches_pytorch_across_a_resume_under_another_layout(size, first, second, norm, tmp_path):
    options = ({**each, "max_grad_norm": norm} for each in (first, second))
    results = run_ranks(size, train_and_resume, *options, tmp_path)
    model, optimizers = ALL.build()
    curve = oracle_on_ranks(ALL, model, optimizers, steps_for(ALL, size), norm)
    assert max(each for _, each in curve) > 0.1
    assert_same_run(results[0], curve, model)
    assert_same_states(results[0][2]["state"], states_of(model, optimizers))
    assert_identical(results[-1][1], results[0][1])
    [counting] = (group for group in results[-1][2]["param_groups"] if "self.steps" in group)
    assert (counting["step"], counting["self.steps"]) == (STEPS, STEPS)


class OddShapes(nn.Module):
    """Parameters of which some ranks get no element, and one of more than two dimensions."""

    def __init__(self):
        super().__init__()
        self.scalar = nn.Parameter(torch.tensor(0.7))
        self.single = nn.Parameter(torch.randn(1))
        self.square = nn.Parameter(torch.randn(1, 1))
        self.kernel = nn.Parameter(torch.randn(5, 1, 7) / 3)

    def forward(self, x):
        return (self.scalar * (x @ self.kernel[:, 0].t()) + self.single).tanh() * self.square


def odd_case(names):
    def make_model():
        model = Towers(names)
        model.update({name: OddShapes() for name in names})
        return model

    return dataclasses.replace(case_of({name: EVERY[name] for name in names}), make_model=make_model)


def train_odd_shapes(rank, size, names, layout):
    case = odd_case(names)
    trainer, curve = train(rank, case, steps_for(case, size), layout=layout)
    return curve, trainer.state_dict(), trainer.optimizer_state_dict()["state"]


FEW = ("adafactor", "lamb", "averaging")
ODD_RUNS = [(3, FEW), (1, tuple(EVERY)), (2, tuple(EVERY)), (3, tuple(EVERY))]


@pytest.mark.parametrize(
    ("size", "names", "layout"), combinations(ODD_RUNS, ["flat", "per_param"], quick=[(3, FEW, "flat")]), ids=str
)
def test_scalars_and_tensors_smaller_than_the_world_match_pytorch(size, names, layout):
    result = run_ranks(size, train_odd_shapes, names, layout)[-1]
    case = odd_case(names)
    model, optimizers = case.build()
    assert_same_run(result, oracle_on_ranks(case, model, optimizers, steps_for(case, size)), model)
    assert_same_states(result[2], states_of(model, optimizers))


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.soak(but="2")
def test_an_executable_takes_them_and_python_resumes_it(size, tmp_path):
    case = case_of({name: EVERY[name] for name in ("adagrad", "adafactor", "foreach", "lamb")})
    fsdpc.export(*case.build(), case.data(BATCH), tmp_path, case.loss_fn, precision="fp32")
    data, saving = case.data(STEPS * size * BATCH), ("--checkpoint-dir", tmp_path / "run")
    curve = run_executable(tmp_path, data, size, 2, *saving)[0] + run_executable(tmp_path, data, size, 4, *saving)[0]
    trainer = fsdpc.Trainer(*case.build(), case.data(BATCH), case.loss_fn)
    trainer.load(tmp_path / "run")
    steps = steps_for(case, size)
    curve += [numbers(trainer.step([batch for batches in step for batch in batches])) for step in steps[4:]]
    model, optimizers = case.build()
    assert_same_run((curve, trainer.state_dict()), oracle_on_ranks(case, model, optimizers, steps), model)


def test_state_moves_between_plain_optimizers_and_trainers_in_their_own_forms():
    case = case_of({"lamb": Lamb, "shampoo": Shampoo, "foreach": Foreach, "rprop": optim.Rprop})
    steps, (model, optimizers) = steps_for(case, 1), case.build()
    curve = oracle_on_ranks(case, model, optimizers, steps[:2])
    twin, its_optimizers = copy.deepcopy((model, optimizers))
    # A copy of an optimizer has only its groups and its state.
    its_optimizers[2].steps, its_optimizers[2].warmup = 2, 3
    first = fsdpc.Trainer(twin, its_optimizers, case.data(BATCH), case.loss_fn)
    actual = [numbers(first.step(step[0])) for step in steps[2:4]]
    assert (its_optimizers[2].steps, its_optimizers[2].param_groups[0]["step"]) == (4, 4)

    second, _ = train(0, case, [])
    blank = second.optimizer_state_dict(fill_missing=True)
    assert tree_map(type, blank["state"]) == tree_map(type, first.optimizer_state_dict()["state"])
    second.load_optimizer_state_dict(blank)
    assert all("foreach" in name for name in second.optimizer_state_dict()["state"])
    second.load_state_dict(first.state_dict())
    second.load_optimizer_state_dict(first.optimizer_state_dict())
    actual += [numbers(second.step(step[0])) for step in steps[4:]]
    curve = oracle_on_ranks(case, model, optimizers, steps[2:])
    assert_same_run((actual, second.state_dict()), curve, model)
    assert_same_states(second.optimizer_state_dict()["state"], states_of(model, optimizers))


def test_a_load_brings_the_options_that_its_state_needs(tmp_path):
    plain, with_maximum = (case_of({"a": lambda p, on=on: optim.Adam(p, amsgrad=on)}) for on in (False, True))
    steps = steps_for(plain, 1)
    whole, _ = train(0, with_maximum, steps[:2])
    whole.save(tmp_path)
    weights, state = whole.state_dict(), whole.optimizer_state_dict()
    expected = numbers(whole.step(steps[2][0]))
    for through_checkpoint in (True, False):
        model, [optimizer] = plain.build()
        trainer = fsdpc.Trainer(model, optimizer, plain.data(BATCH), plain.loss_fn)
        with pytest.raises(fsdpc.StateError, match=r"'stray' is no parameter"):
            trainer.load_optimizer_state_dict({**state, "state": {"stray": {"step": 1}}})
        assert not optimizer.param_groups[0]["amsgrad"]
        if through_checkpoint:
            trainer.load(tmp_path)
        else:
            trainer.load_state_dict(weights)
            trainer.load_optimizer_state_dict(state)
        assert numbers(trainer.step(steps[2][0])) == expected
        assert_identical(trainer.optimizer_state_dict()["state"], whole.optimizer_state_dict()["state"])


def test_settings_compile_nothing_and_hooks_run_around_each_step(programs):
    def build():
        model, optimizers = case.build()
        schedulers, seen = [optim.lr_scheduler.OneCycleLR(each, 0.1, total_steps=9) for each in optimizers], []

        def clip(*_):
            nn.utils.clip_grad_norm_(model["sgd"].parameters(), 0.1)

        def advance(*_):
            seen.append(optimizers[0].param_groups[0]["lr"])
            for scheduler, optimizer in zip(schedulers, optimizers, strict=True):
                scheduler.step()
                optimizer.param_groups[0]["weight_decay"] = len(seen) % 2 and 0.1

        optimizers[0].register_step_pre_hook(clip)
        optimizers[1].register_step_post_hook(advance)
        return model, optimizers, seen

    case = case_of({"sgd": lambda p: optim.SGD(p, momentum=0.5), "adamw": optim.AdamW})
    steps, (model, optimizers, seen), (reference, plain, expected) = steps_for(case, 1), build(), build()
    trainer = fsdpc.Trainer(model, optimizers, case.data(BATCH), case.loss_fn)
    curve = [numbers(trainer.step(step[0])) for step in steps]
    assert_same_run((curve, trainer.state_dict()), oracle_on_ranks(case, reference, plain, steps), reference)
    assert (seen, len(programs)) == (expected, 1)

    optimizers[1].param_groups[0]["betas"] = (1.0, 0.9)
    with pytest.raises(fsdpc.StepError, match=r"has beta1=1\.0"):
        trainer.step(steps[0][0])
    optimizers[1].param_groups[0].update(betas=(0.9, 0.9), amsgrad=True)
    with pytest.raises(fsdpc.StepError, match="KeyError: 'max_exp_avg_sq'"):
        trainer.step(steps[0][0])
    assert_same_run((curve, trainer.state_dict()), curve, reference)


def blocks_of(size):
    def make(parameters):
        return fsdpc.optim.AdamW8bit(parameters, lr=0.01, min_8bit_size=64)

    def data(count):
        return {"x": torch.randn(count, 6, 40), "y": 3 * torch.randn(count, 6, size)}

    return Case(lambda: Towers("ab", 40, size), data, squared_error, lambda model: [make(model.parameters())])


# 40 * 32 elements make five blocks of 256, and 40 * 24 make fifteen of 64.
BLOCKS = {32: blocks_of(32), 24: blocks_of(24)}


def train_in_8_bits(rank, size, outputs, first, second, folder):
    case = BLOCKS[outputs]
    steps = steps_for(case, size)
    trainer, curve = train(rank, case, steps[:2], **first)
    state = trainer.optimizer_state_dict()["state"]
    trainer.save(folder)
    resumed, _ = train(rank, case, [], **second)
    resumed.load(folder)
    assert_identical(resumed.optimizer_state_dict()["state"], state)
    return curve + [numbers(resumed.step(step[rank])) for step in steps[2:]], resumed.state_dict(), state


@pytest.mark.parametrize(
    ("size", "first", "second", "outputs"),
    combinations(SHARDINGS, BLOCKS, quick=[(*SHARDINGS[2], 32)]),
    ids=str,
)
def test_8_bit_adamw_has_the_same_values_on_any_ranks(size, first, second, outputs, tmp_path):
    case = BLOCKS[outputs]
    curve, weights, state = run_ranks(size, train_in_8_bits, outputs, first, second, tmp_path)[0]
    steps, (model, optimizers) = steps_for(case, size), case.build()
    expected = oracle_on_ranks(case, model, optimizers, steps[:2])
    for name, own in states_of(model, optimizers).items():
        assert own["exp_avg"].dtype == (torch.int8 if "weight" in name else torch.float32)
        for key, value in own.items():
            # Gradients agree to rounding at the scale of a tensor's largest, which can round a code the other way.
            floor = 1e-6 * value.abs().max().item() if value.is_floating_point() else 1
            torch.testing.assert_close(state[name][key], value, rtol=1e-4, atol=floor)
            assert value.is_floating_point() or (state[name][key] != value).sum() <= 2
    expected += oracle_on_ranks(case, model, optimizers, steps[2:])
    assert_same_curve(curve, expected)
    exact = dataclasses.replace(case, make_optimizer=lambda model: optim.AdamW(model.parameters(), lr=0.01))
    oracle_on_ranks(exact, *(unrounded := exact.build()), steps)
    assert distance(weights, model.state_dict()) < 0.1 * distance(unrounded[0].state_dict(), model.state_dict())


def test_8_bit_adamw_by_itself_is_near_adamw_and_never_divides_by_eps_alone():
    torch.manual_seed(0)
    scales = torch.logspace(0, -9, 256).repeat(16)
    exact, coded = (nn.Parameter(torch.zeros(4096)) for _ in range(2))
    optimizers = optim.AdamW([exact], eps=1e-12), fsdpc.optim.AdamW8bit([coded], eps=1e-12)
    for step in range(20):
        exact.grad = coded.grad = torch.randn(4096) * scales * (step < 10)
        for optimizer in optimizers:
            optimizer.step()
    assert coded.abs().max() < 1.5 * exact.abs().max()
    assert (coded - exact)[scales > 0.1].norm() < 0.03 * exact[scales > 0.1].norm()
    state = optimizers[1].state[coded]
    assert state["exp_avg_sq"].min() == 1
    other = fsdpc.optim.AdamW8bit([twin := nn.Parameter(coded.detach().bfloat16())])
    other.load_state_dict(optimizers[1].state_dict())
    assert_identical(other.state[twin], state)


@pytest.mark.soak
def test_8_bit_adamw_trains_distilgpt2_as_well_as_adamw_in_a_quarter_of_the_memory():
    name, length = "distilbert/distilgpt2", 64
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"cannot load {name} from the Hugging Face hub")
    text = "".join(page.read_text() for page in sorted((ROOT / "docs").glob("*.md")))
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    rows = tokens[: len(tokens) // length * length].view(-1, 1, length)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    batches = [{"input_ids": row, "labels": row} for row in rows[:232]]
    sizes, losses = [], []
    for kind in (optim.AdamW, fsdpc.optim.AdamW8bit):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False).eval()
        trainer = fsdpc.Trainer(model, kind(model.parameters(), lr=5e-5), batches[0])
        before = trainer.evaluate(batches[200:]).loss.item()
        for batch in batches[:200]:
            trainer.step(batch)
        losses.append(trainer.evaluate(batches[200:]).loss.item())
        sizes.append(sum(each.nbytes for each in tree_leaves(trainer.optimizer_state_dict()["state"])))
        del trainer
    print(f"held-out loss from {before:.4f} to {losses}, with {sizes} bytes of state")
    assert losses[0] < 0.9 * before
    assert sizes[1] <= 0.27 * sizes[0]
    assert losses[1] == pytest.approx(losses[0], rel=0.01)
