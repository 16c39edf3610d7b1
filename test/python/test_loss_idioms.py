"""Common ways to write a loss give one process's gradients, in `loss_fn` and in the model alike, or are refused."""

import copy

import pytest
import torch
from torch import nn

import fsdpc
import loss_idioms as idioms
from losses import SAMPLES, Tagger, assert_step_is_global, errors, split, start, tagged
from repeats import combinations

pytestmark = pytest.mark.filterwarnings("ignore:.*must always be")

# The second of the uneven micro-batches has neither a label nor an unmasked position.
SIZES = {"uneven": [3, 1, 4], "pairs": [2] * 4, "single": [1] * 8}
PLACES = ["loss_fn", "model"]


def call_model(model, batch):
    return model(batch)


def start_in(place, loss_fn, example):
    """Also returns the function that gives the loss of the reference."""
    if place == "loss_fn":
        return *start(loss_fn, example), loss_fn
    return *start(call_model, example, build=lambda: idioms.WithLoss(Tagger(), loss_fn)), call_model


def largest(parts):
    return max(parts, key=lambda part: len(part["x"]))


def mean_of_micro_batches(loss_fn, sizes):
    return lambda m, b: sum(loss_fn(m, part) * len(part["x"]) / SAMPLES for part in split(b, sizes))


def cases(names, *others, quick):
    """The names in `quick` run with the first choice from each of `others`. All else is a long test."""
    return combinations(list(names), *others, quick=[(name, *(each[0] for each in others)) for name in quick])


@pytest.mark.parametrize(
    ("name", "place", "sizes"),
    cases(
        idioms.GLOBAL,
        PLACES[::-1],
        ["uneven", "single"],
        quick=[
            *("l1 imported", "shares in bce", "shares clamped", "pos_weight", "advantages", "means of classes"),
            *("penalty of mse", "squared norm", "isnan", "any", "dcrnn", "lerp", "chunks of tokens"),
        ],
    ),
)
def test_an_idiom_has_its_global_meaning(name, place, sizes):
    parts = split(tagged(), SIZES[sizes])
    assert_step_is_global(*start_in(place, idioms.GLOBAL[name], largest(parts)), parts, tagged())


@pytest.mark.parametrize(
    ("name", "sizes"),
    cases(idioms.GLOBAL_WITH_LEN, ["pairs", "single"], quick=["added in place", "written one by one", "filled"]),
)
def test_len_counts_the_global_batch_wherever_it_stands(name, sizes):
    parts = split(tagged(), SIZES[sizes])
    assert_step_is_global(*start_in("loss_fn", idioms.GLOBAL_WITH_LEN[name], parts[0]), parts, tagged())


@pytest.mark.parametrize(("name", "sizes"), cases(idioms.WITH_TABLES, ["uneven", "single"], quick=["prototypes"]))
def test_the_rows_of_a_table_are_no_samples(name, sizes):
    table = {"table": torch.linspace(-1, 2, 35).view(7, 5)}
    parts = [part | table for part in split(tagged(), SIZES[sizes])]
    assert_step_is_global(*start_in("loss_fn", idioms.WITH_TABLES[name], largest(parts)), parts, tagged() | table)


@pytest.mark.parametrize(
    "length", [lambda t: t.shape[0], len, lambda t: torch.tensor(len(t))], ids=["shape", "len", "tensor"]
)
@pytest.mark.soak(but="shape")
def test_the_length_of_a_table_is_refused_since_it_may_count_the_targets_of_a_micro_batch(length):
    def loss_fn(m, b):
        return (m(b["x"]) - b["table"][idioms.labels(b)]).square().sum() / length(b["table"])

    parts = [part | {"table": torch.ones(7, 5)} for part in split(tagged(), SIZES["uneven"])]
    trainer, reference = start(loss_fn, largest(parts))
    with pytest.raises(fsdpc.StepError, match=r"test_loss_idioms\.py:\d+.*rows of 'table'.*\(sum, count\)"):
        trainer.step(parts)
    assert_step_is_global(trainer, reference, loss_fn, parts[:1], parts[0])


@pytest.mark.parametrize(("name", "place"), cases(idioms.LOCAL, PLACES, quick=["standardised inputs", "negatives"]))
def test_samples_that_interact_stay_within_their_micro_batch(name, place):
    parts = split(tagged(), SIZES["uneven"])
    trainer, reference, loss_fn = start_in(place, idioms.LOCAL[name], largest(parts))
    assert_step_is_global(trainer, reference, mean_of_micro_batches(loss_fn, SIZES["uneven"]), parts, tagged())


def test_a_sum_over_pairs_stays_a_sum():
    def loss_fn(m, b):
        return idioms.similarities(m, b).square().sum()

    def expected(m, b):
        return sum(loss_fn(m, part) for part in split(b, SIZES["uneven"]))

    parts = split(tagged(), SIZES["uneven"])
    assert_step_is_global(*start(loss_fn, largest(parts)), expected, parts, tagged())


def test_a_router_in_the_last_layer_balances_its_micro_batch():
    parts = split(tagged(), SIZES["uneven"])
    trainer, reference = start(call_model, largest(parts), build=idioms.Mixture)
    assert_step_is_global(trainer, reference, mean_of_micro_batches(call_model, SIZES["uneven"]), parts, tagged())


def test_a_layer_may_read_a_statistic_of_its_micro_batch():
    def pooled(m, b):
        return m.head(m.body(b["x"]).amax(0)).square().mean()

    parts = split(tagged(), SIZES["uneven"])
    trainer, reference, loss_fn = start_in("model", pooled, largest(parts))
    assert_step_is_global(trainer, reference, mean_of_micro_batches(loss_fn, SIZES["uneven"]), parts, tagged())


@pytest.mark.parametrize(
    ("name", "place"),
    cases(
        idioms.REFUSED,
        PLACES[::-1],
        quick=["softmax", "softmax of outputs by hand", "scatter_add", "norms of columns", "dice", "hardest half"],
    ),
)
def test_a_refusal_names_the_line_and_the_operator(name, place):
    (operator, loss_fn), parts = idioms.REFUSED[name], split(tagged(), SIZES["uneven"])
    trainer, _, _ = start_in(place, loss_fn, largest(parts))
    with pytest.raises(fsdpc.StepError, match=rf"loss_idioms\.py:\d+.*aten\.{operator}\b.*\(sum, count\)"):
        trainer.step(parts)


@pytest.mark.parametrize(
    ("name", "sizes"), cases(idioms.REFUSED_WITH_LEN, ["single", "pairs"], quick=["len - 1", "len beside a constant"])
)
def test_other_functions_of_len_are_refused(name, sizes):
    parts = split(tagged(), SIZES[sizes])
    trainer, _ = start(idioms.REFUSED_WITH_LEN[name], parts[0])
    with pytest.raises(fsdpc.StepError, match=r"loss_idioms\.py:\d+.*\(sum, count\)"):
        trainer.step(parts)


def test_the_remedy_gives_the_mean_of_the_micro_batches():
    def with_count(m, b):
        return idioms.dice(m, b) * b["x"].shape[0], b["x"].shape[0]

    parts = split(tagged(), SIZES["uneven"])
    expected = mean_of_micro_batches(idioms.dice, SIZES["uneven"])
    assert_step_is_global(*start(with_count, largest(parts)), expected, parts, tagged())


def test_a_mean_times_a_length_that_varies_is_a_sum_over_positions():
    data = {key: tagged()[key] for key in ("x", "target")}
    parts = [{key: t[:4] for key, t in data.items()}, {key: t[4:7, :2] for key, t in data.items()}]
    trainer, reference = start(
        lambda m, b: errors(m, b).mean() * b["x"].shape[1], parts[0], max_shapes={"x": (4, 6, 7)}
    )
    padded = {key: t[:7] for key, t in data.items()} | {"kept": torch.ones(7, 6)}
    padded["kept"][4:, 2:] = 0
    assert_step_is_global(trainer, reference, lambda m, b: (errors(m, b) * b["kept"]).sum(1).mean(), parts, padded)


def test_the_derivative_of_a_variance_ties_the_trace_to_its_number_of_samples():
    def loss_fn(m, b):
        return m.head(idioms.standardised(m.body(b["x"]))).square().mean()

    three, _, four = split(tagged(), SIZES["uneven"])
    trainer, reference = start(loss_fn, four)
    with pytest.raises(fsdpc.Error, match=r"loss_idioms\.py:\d+"):
        trainer.step([three])
    assert_step_is_global(trainer, reference, loss_fn, [four], four)


def test_a_share_of_a_float16_loss_may_exceed_float16():
    """Nearly all of the sum is in one of eight micro-batches, whose share is then eight times that."""

    def loss_fn(m, b):
        squares = (m(b["x"]) - b["y"]).square()
        return squares.mean() + squares.sum() / 1024

    torch.manual_seed(0)
    model = nn.Linear(2, 1).half()
    data = {"x": torch.randn(11, 2).half(), "y": torch.tensor([[200.0]] + [[1.0]] * 10).half()}
    expected = loss_fn(copy.deepcopy(model).double(), {key: t.double() for key, t in data.items()})
    parts = split(data, [4] + [1] * 7)
    result = fsdpc.Trainer(model, torch.optim.SGD(model.parameters()), parts[0], loss_fn).step(parts)
    assert result.loss.item() == pytest.approx(expected.item(), rel=2e-3)
