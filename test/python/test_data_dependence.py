"""Sizes, checks and branches that depend on data have PyTorch's meaning on the global batch, or are refused."""

import pytest
import torch
from torch import nn

import fsdpc
from branch_idioms import BRANCH_IDIOMS, REFUSED_BRANCHES
from data_idioms import CLASSES, IDIOMS, TOKENS, WIDTH, Net, data, passing_checks
from models import (
    assert_identical,
    assert_same_optimizer_state,
    optimizer_state_of,
    oracle_on_ranks,
    rows,
)
from ranks import run_ranks
from repeats import combinations
from runs import assert_same_run, train

GROUPS = {
    "selections": ["boolean_index", "two_terms", "chosen_by_outputs", "ctc"],
    "numbers": ["trimmed", "divided_by_item", "python_on_the_batch", "python_around_a_layer"],
    "branches": ["term_or_zero", "cond_on_weights", "both_conditions", "experts_indexed"],
}
GROUPS["others"] = [name for name in IDIOMS if not any(name in names for names in GROUPS.values())]
GROUPS["merges"] = list(BRANCH_IDIOMS)
CASES = IDIOMS | BRANCH_IDIOMS


def steps_of(size):
    """Micro-batches of one and of two samples. Some have no marked token, but each step has one."""
    pool = IDIOMS["ctc"].data(12 * size)
    steps = [
        [
            [rows(pool, 3 * (step * size + rank), 2), rows(pool, 3 * (step * size + rank) + 2, 1)][
                : 1 + (step + rank) % 2
            ]
            for rank in range(size)
        ]
        for step in range(4)
    ]
    steps[1][0][0]["marked"][:] = False
    for step in steps:
        step[-1][-1]["marked"][-1, 0] = True
    return steps


def train_idioms(rank, size, names, options):
    runs = {name: train(rank, CASES[name], steps_of(size), **options) for name in names}
    return {
        name: (curve, trainer.state_dict(), trainer.optimizer_state_dict()["state"])
        for name, (trainer, curve) in runs.items()
    }


def assert_as_in_pytorch(size, names, **options):
    for name, (curve, weights, state) in run_ranks(size, train_idioms, names, options)[-1].items():
        model, optimizer = CASES[name].build()
        print(name)
        assert_same_run((curve, weights), oracle_on_ranks(CASES[name], model, optimizer, steps_of(size)), model)
        # An expert without a token has no gradient, so its optimizer state and its step count stay as they are.
        assert_same_optimizer_state(state, optimizer_state_of(model, optimizer))


@pytest.mark.parametrize(
    ("group", "size"),
    combinations(GROUPS, [1, 2, 3], quick=[("selections", 3), ("numbers", 2), ("branches", 2), ("merges", 1)]),
)
def test_idioms_match_pytorch(group, size):
    assert_as_in_pytorch(size, GROUPS[group])


@pytest.mark.parametrize(
    "options",
    [
        {"stress": True},
        {"strategy": "no_shard", "layout": "per_param"},
        {"memory_budget": "1GiB", "pins": {"*": {"recompute": "all"}}},
    ],
    ids=["stress", "no_shard", "recomputed"],
)
@pytest.mark.soak(but="stress")
def test_options_change_nothing(options):
    assert_as_in_pytorch(2, ["two_terms", "experts_masked"], **options)


def trainer_for(loss_fn, model=None, lr=0.1):
    torch.manual_seed(0)
    model = model or Net()
    return fsdpc.Trainer(model, torch.optim.AdamW(model.parameters(), lr=lr), data(2), loss_fn)


def with_bad_label(batch):
    return batch | {"labels": batch["labels"].index_fill(1, torch.tensor([0]), CLASSES + 4)}


def fail_a_check(rank, _size):
    def loss(net, batch):
        highest = batch["labels"].max()
        torch._check_tensor_all(highest < CLASSES + 9, lambda: f"the label {highest} is {{far}} too large")
        if highest.item() > CLASSES + 2:
            raise KeyError(f"there is no class {highest.item() * 0}")
        return passing_checks(net, batch | {"labels": batch["labels"] + 0})

    trainer, batch, messages = trainer_for(loss), data(2), []
    before = trainer.state_dict()
    for label in (CLASSES, CLASSES + 5, 77):
        with pytest.raises(fsdpc.StepError) as error:
            trainer.step(batch | {"labels": torch.full_like(batch["labels"], label)} if rank else batch)
        messages.append(str(error.value))
    assert_identical(trainer.state_dict(), before)
    assert trainer.step(batch).loss.isfinite()
    return messages


def test_a_failed_check_gives_all_ranks_the_models_own_message_and_changes_nothing():
    for plain, by_item, with_value in run_ranks(2, fail_a_check):
        assert "data_idioms.py:" in plain
        assert "ValueError: a label is too large" in plain
        assert "KeyError: 'there is no class 0'" in by_item
        assert "the label 77 is {far} too large" in with_value


def test_a_size_beyond_its_stated_bound_is_an_error():
    def loss(net, batch):
        count = batch["lengths"].sum().item()
        torch._check(count <= 6, lambda: "too many frames")
        return net.loss(net.hidden(batch) + net.extra(torch.ones(count, WIDTH)).sum(0), batch)

    trainer, batch = trainer_for(loss), data(2)
    assert trainer.step(batch | {"lengths": torch.tensor([2, 4])}).loss.isfinite()
    with pytest.raises(fsdpc.StepError, match=r"test_data_dependence.py:\d+.* computes 7.* too many frames"):
        trainer.step(batch | {"lengths": torch.tensor([3, 4])})


def test_the_side_that_is_not_taken_can_neither_fail_nor_spread_nan():
    def loss(net, batch):
        def bad(x):
            return net.extra(x).neg().sqrt()[:, batch["lengths"][0] + torch.tensor([99] * TOKENS)]

        hidden = net.hidden(batch)
        return net.loss(torch.cond(batch["lengths"].min() < 0, bad, lambda x: x * 2, (hidden,)), batch)

    result = trainer_for(loss).step(data(2))
    assert result.loss.isfinite()
    assert result.grad_norm.isfinite()


class Dropping(nn.Module):
    """Layer n adds 2 ** n to the loss, so the loss shows which have run."""

    def __init__(self, layers=4):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))
        self.gains = nn.ParameterList(nn.Parameter(torch.tensor(2.0**n)) for n in range(layers))

    def forward(self, x):
        total = x.sum(-1) * 0 * self.scale
        for gain in self.gains:
            to_drop = False
            if torch.rand([]) < 0.4:
                to_drop = True
            if not to_drop:
                total = total + gain
        return total.mean()


def test_layers_are_dropped_anew_in_each_step_and_get_no_update_then():
    trainer = trainer_for(lambda model, batch: model(batch["x"]), Dropping(), lr=0)
    kept = [round(trainer.step(data(2)).loss.item()) for _ in range(200)]
    assert len(set(kept)) == 16
    counts = [sum(pattern >> n & 1 for pattern in kept) for n in range(4)]
    assert all(90 < count < 150 for count in counts)
    state = trainer.optimizer_state_dict()["state"]
    assert [state[f"gains.{n}"]["step"].item() for n in range(4)] == counts


LOG = []


def logs(net, batch):
    LOG.append(batch["marked"].sum().item())
    return net.loss(net.hidden(batch), batch)


def loops(net, batch):
    hidden = net.hidden(batch)
    for _ in range(batch["marked"].sum()):
        hidden = net.extra(hidden)
    return net.loss(hidden, batch)


def loops_while(net, batch):
    hidden = net.hidden(batch)
    while hidden.abs().max() > 0.5:
        hidden = hidden / 2
    return net.loss(hidden, batch)


def unbounded(net, batch):
    return net.hidden(batch)[:, 0].repeat_interleave(batch["lengths"], dim=0).mean()


def counts_in_python(net, batch):
    if batch["marked"].any():
        net.seen = getattr(net, "seen", 0) + 1
    return net.loss(net.hidden(batch), batch)


def two_shapes(net, batch):
    hidden = net.hidden(batch)
    if batch["marked"].any():
        hidden = hidden[:, :2]
    return hidden.square().mean()


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (logs, "for Python alone.*as a metric"),
        (loops, "as a plain number"),
        (loops_while, "how often a loop runs"),
        (unbounded, "nothing bounds those.*torch._check"),
        (counts_in_python, "change other Python objects"),
        (two_shapes, "different shapes"),
    ],
)
def test_a_refusal_names_the_line_and_a_remedy(loss, message):
    with pytest.raises(fsdpc.CaptureError, match=rf"test_data_dependence.py:\d+.*{message}"):
        trainer_for(loss)


@pytest.mark.parametrize(("loss", "message"), REFUSED_BRANCHES.items())
def test_a_branch_that_no_merge_can_stand_for_is_refused(loss, message):
    with pytest.raises(fsdpc.CaptureError, match=rf"branch_idioms.py:\d+.*{message}"):
        trainer_for(loss)
