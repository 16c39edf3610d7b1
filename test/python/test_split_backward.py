"""A separate compiled forward and backward give the gradients of the fused step, and PyTorch's."""

import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fsdpc
from losses import DERIVED, Tagger, tagged
from models import (
    VOCABULARY,
    Case,
    assert_identical,
    assert_same_curve,
    assert_same_weights,
    gpt2,
    numbers,
    oracle_on_ranks,
    points,
    squared_error,
    tokens,
)
from places import PLACES
from ranks import run_ranks

WIDTH, SAMPLES, LENGTH = 20, 3, 7


class Transformer(nn.Module):
    """Its head is tied to its embedding, and backward needs a table that depends on the batch's length."""

    def __init__(self, dropout):
        super().__init__()
        self.dropout = dropout
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)) for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.embedding.weight, std=0.2)

    def attend(self, layer, x):
        heads = layer(x).unflatten(2, (6, -1)).transpose(1, 2).chunk(3, dim=1)
        mixed = F.scaled_dot_product_attention(*heads, dropout_p=self.dropout, is_causal=True)
        return x + F.dropout(mixed.transpose(1, 2).flatten(2), self.dropout)

    def forward(self, ids):
        gains = torch.arange(ids.shape[1], device=ids.device).flip(0).add(2.0).log().unsqueeze(1)
        x = self.embedding(ids)
        x = self.attend(self.layers[0], x * gains.to(x.dtype))
        # Backward draws this layer's masks again.
        return self.head(checkpoint(self.attend, self.layers[1], x, use_reentrant=False))


class Normed(nn.Module):
    """Backward reads the batch, and the value of `gain` that forward has replaced."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(7, 13, bias=False), nn.BatchNorm1d(13), nn.Tanh(), nn.Linear(13, 1))
        self.register_buffer("gain", torch.ones(1))

    def forward(self, x):
        y = self.layers(x) * self.gain
        self.gain = self.gain + 0.25
        return y


def sgd(model):
    """After the first step, the momentum is that step's gradient."""
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def sequences(samples):
    return tokens(samples, LENGTH - SAMPLES + samples)


def predict_tokens(model, batch):
    """The compiler fuses this loss with the head, so forward already computes the head's gradients."""
    return F.cross_entropy(model(batch["input_ids"]).flatten(0, 1), batch["labels"].roll(-1, 1).flatten())


def count_labels(batch):
    return batch["labels"].numel()


# Padding would change the transformer's table, so the oracle runs each micro-batch at its own length.
TRANSFORMER = Case(lambda: Transformer(0.0), sequences, predict_tokens, sgd, per_micro_batch=True, count=count_labels)
WITH_DROPOUT = Case(lambda: Transformer(0.3), sequences, predict_tokens, sgd)
NORMED = Case(Normed, lambda samples: points(2 * samples + 2), squared_error, sgd, per_micro_batch=True)
GPT2 = Case(lambda: gpt2(0.1, layers=2), sequences, None, sgd)
SUMMED = Case(Normed, NORMED.make_data, lambda m, b: (m(b["x"]) - b["y"]).square().sum() / 16, sgd)
CASES = {"transformer": TRANSFORMER, "dropout": WITH_DROPOUT, "normed": NORMED, "gpt2": GPT2}


class Loop:
    """A trainer whose forwards, backwards and updates the test asks for."""

    def __init__(self, case, split=True, flags=(), **options):
        self.model, self.optimizer = case.build()
        example = case.data(SAMPLES)
        shapes = {key: tuple(each.shape) for key, each in example.items()} if "input_ids" in example else None
        flags = [*flags, "--split-backward"] if split else flags
        self.trainer = fsdpc.Trainer(
            self.model, self.optimizer, example, case.loss_fn, max_shapes=shapes, compiler_flags=flags, **options
        )
        self.native = self.trainer._native
        self.forward, self.backward = self.native.forward, self.native.backward

    def update(self, **guard):
        settings = {
            "groups": self.trainer._update.current().settings(),
            "max_grad_norm": None,
            "skip_nonfinite": False,
            **guard,
        }
        results = self.native.update(json.dumps(settings))
        return results["loss"].item(), results["grad_norm"].item()

    def gradients(self):
        """Whole, and summed over the samples. Ranks that hold the same part must have the same numbers."""
        wholes = {}
        for number, (name, parameter) in enumerate(self.model.named_parameters()):
            part, whole = self.native.gradient_part(number, torch.float32), torch.full([parameter.numel()], torch.nan)
            for first, values in self.native.exchange_json([part.first_element, part.view.tolist()]):
                place = whole[first : first + len(values)]
                assert place.isnan().all() or place.tolist() == values
                place.copy_(torch.tensor(values))
            wholes[name] = whole.view(parameter.shape)
        return wholes


def steps_of(case, size):
    """Two steps of two micro-batches, whose sizes differ. In the second, the last of several ranks has only one."""
    torch.manual_seed(2)
    steps = [[[case.make_data(1 + (rank + n) % SAMPLES) for n in (2, 0)] for rank in range(size)] for _ in range(2)]
    steps[1][-1] = steps[1][-1][: 1 if size > 1 else 2]
    return steps


def train_both_ways(rank, size, name, options):
    case = CASES[name]
    fused, split = Loop(case, split=False, **options).trainer, Loop(case, **options)
    results = {"fused": [], "split": []}
    for step in steps_of(case, size):
        batches = [{key: each.clone() for key, each in batch.items()} for batch in step[rank]]
        results["fused"].append(numbers(fused.step(batches)))
        forwards = [split.forward(batch) for batch in [*batches, None][:2]]
        # The handles do not depend on the caller's memory.
        for tensor in (tensor for batch in batches for tensor in batch.values()):
            tensor.zero_()
        for forward in forwards:
            split.backward(forward)
        own = [[each.results[key].item() for key in ("loss/sum", "loss/count")] for each in forwards]
        total, count = torch.tensor(split.native.exchange_json(own), dtype=torch.float64).sum((0, 1)).tolist()
        if "gradients" not in results:
            results["gradients"] = {key: each / count for key, each in split.gradients().items()}
            state = fused.optimizer_state_dict()["state"]
            results["fused gradients"] = {key: each["momentum_buffer"] for key, each in state.items()}
        results["split"].append(split.update())
        assert results["split"][-1][0] == pytest.approx(total / count)
    return results | {"weights": split.trainer.state_dict(), "fused weights": fused.state_dict()}


def assert_same_gradients(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)


def check_both_ways(name, size, options, variables=None):
    case, (results, *_) = CASES[name], run_ranks(size, train_both_ways, name, options, variables=variables)
    assert_same_gradients(results["gradients"], results["fused gradients"])
    assert_same_curve(results["split"], results["fused"])
    assert_same_weights(results["weights"], results["fused weights"])
    if case in (WITH_DROPOUT, GPT2) or "precision" in options:
        return
    (model, optimizer), (first, second) = case.build(), steps_of(case, size)
    oracle_on_ranks(case, model, optimizer, [first])
    assert_same_gradients(results["gradients"], {key: each.grad for key, each in model.named_parameters()})
    model, optimizer = case.build()
    curve = oracle_on_ranks(case, model, optimizer, [first, second])
    assert_same_curve(results["split"], curve)
    assert_same_weights(results["weights"], model.state_dict())


def soak(*values):
    return pytest.param(*values, marks=pytest.mark.soak)


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        ("transformer", 1, {}),
        ("transformer", 3, {"bucket_bytes": 0}),
        ("dropout", 2, {"stress": True}),
        ("normed", 2, {"strategy": "no_shard"}),
        ("normed", 3, {"layout": "per_param", "stress": True}),
        soak("transformer", 2, {"strategy": "shard_optimizer"}),
        soak("transformer", 4, {"strategy": "hybrid_shard", "shard_size": 2, "stress": True}),
        soak("dropout", 2, {"precision": "bf16"}),
        soak("dropout", 2, {"precision": "bf16-params"}),
        soak("dropout", 1, {"flags": ["--disable=fuse-loss,fuse-kernels"]}),
        soak("gpt2", 3, {}),
    ],
    ids=str,
)
def test_two_forwards_and_their_backwards_give_the_fused_steps_gradients(name, size, options):
    check_both_ways(name, size, options)


@pytest.mark.parametrize(
    ("where", "name", "size"), [("standin", "normed", 2), soak("standin", "dropout", 3), ("cuda", "dropout", 1)]
)
def test_the_same_for_cuda(where, name, size):
    PLACES[where].require(size)
    check_both_ways(name, size, PLACES[where].options, PLACES[where].variables)


FACTORS = [[0.5, -3.0], [2.0, 0.25]]


def weigh_losses(rank, size):
    loop, batches = Loop(TRANSFORMER), steps_of(TRANSFORMER, size)[0][rank]
    forwards = [loop.forward(batch) for batch in batches]
    # As a reference model's would, this forward has no backward.
    loop.forward(batches[0])
    loop.trainer.evaluate(batches[0])
    loop.backward(forwards[0], 100.0)
    loop.native.clear_gradients()
    loop.backward(forwards[1], torch.tensor(FACTORS[rank][1]))
    for _ in range(2):
        loop.backward(forwards[0], FACTORS[rank][0] / 2)
    return loop.gradients()


def test_backward_takes_a_gradient_in_any_order_and_more_than_once():
    model, _ = TRANSFORMER.build()
    for batches, factors in zip(steps_of(TRANSFORMER, 2)[0], FACTORS, strict=True):
        for batch, factor in zip(batches, factors, strict=True):
            (factor * count_labels(batch) * TRANSFORMER.loss(model, batch) / 32).backward()
    gradients = {key: each / 32 for key, each in run_ranks(2, weigh_losses)[0].items()}
    assert_same_gradients(gradients, {key: each.grad for key, each in model.named_parameters()})


@pytest.mark.soak(but="in.place")
@pytest.mark.parametrize("name", DERIVED)
def test_the_gradient_scales_every_form_of_loss(name):
    case = Case(Tagger, lambda _: tagged(), DERIVED[name], sgd)
    loop, (model, _), batch = Loop(case), case.build(), tagged()
    loop.backward(loop.forward(batch), -0.75)
    loss, _ = loop.update()
    expected = case.loss(model, batch)
    (-0.75 * expected).backward()
    assert_same_curve(loss, expected.item())
    assert_same_gradients(
        {key: each["momentum_buffer"] for key, each in loop.trainer.optimizer_state_dict()["state"].items()},
        {key: each.grad for key, each in model.named_parameters() if each.grad is not None},
    )


def address_of(forward):
    addresses = []
    native = fsdpc._native
    receive = native.bindings.fsdpc_tensor_fn(lambda tensor: addresses.append(tensor.contents.data))
    native.library.library().fsdpc_forward_results(forward.handle, receive)
    return addresses[0]


def test_a_dropped_forward_leaves_its_memory_to_the_next():
    loop = Loop(NORMED)
    alive = [loop.forward(NORMED.data(samples)) for samples in (1, 3)]
    places = {address_of(each) for each in alive}
    assert len(places) == 2
    for samples in (2, 1, 3):
        del alive[0]
        alive.append(loop.forward(NORMED.data(samples)))
        assert {address_of(each) for each in alive} == places


def failing_loss(model, batch):
    """An index outside the table fails in forward, and a singular matrix in backward."""
    y = model(batch["x"])
    y = y * y.new_ones(2)[batch["y"][:, :1].gt(100).long() * 2]
    return F.mse_loss(Solve.apply(y, batch["y"].lt(-100).logical_not().float()), batch["y"])


class Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y, ones):
        ctx.save_for_backward(ones)
        return y.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.linalg.inv(ctx.saved_tensors[0].unsqueeze(2)).squeeze(2), None


def misuse(rank, size):
    def refused(message, call, *arguments, **options):
        with pytest.raises(fsdpc.StepError, match=message):
            call(*arguments, **options)

    case = Case(Normed, NORMED.make_data, failing_loss, sgd)
    loop, batch = Loop(case), case.data(2)

    def spoiled(key, value):
        return batch if rank == 0 else {**batch, key: value}

    refused("separate forward and backward, and no fused step", loop.trainer.step, batch)
    refused("no gradients to apply", loop.update)
    with pytest.raises(fsdpc.Error, match="there are no gradients"):
        loop.gradients()
    refused("no rank has a batch", loop.forward, None)
    refused("rank 1: 'x' has the shape", loop.forward, spoiled("x", torch.zeros(6, 8)))
    first, second = loop.forward(batch), loop.forward(batch)
    refused("rank 0 is in forward, but rank 1 is in backward", *[(loop.forward, batch), (loop.backward, first)][rank])
    refused("disagree on the forward whose backward runs", loop.backward, [first, second][rank])
    refused(
        "rank 1: the caller's reason",
        *[(loop.backward, first), (loop.native.refuse, "backward", "the caller's reason")][rank],
    )

    loop.backward(first)
    gradients, buffers = loop.gradients(), [each.clone() for each in loop.model.buffers()]
    refused("rank 1: .*aten.index", loop.forward, spoiled("y", torch.full((6, 1), 200.0)))
    assert_identical(list(loop.model.buffers()), buffers)
    assert_identical(loop.gradients(), gradients)
    singular = loop.forward(spoiled("y", torch.full((6, 1), -200.0)))
    refused("(?s)rank 1: .*singular.*the gradients have been cleared", loop.backward, singular)
    refused("no gradients to apply", loop.update)

    loop.backward(first)
    assert_identical(loop.gradients(), gradients)
    if rank == 0:
        loop.native.clear_gradients()
    refused("disagree on the number of backwards", loop.backward, second)
    loop.native.clear_gradients()
    loop.backward(first)
    refused("disagree on max_grad_norm", loop.update, max_grad_norm=1.0 + rank)
    refused("rank 1: ", loop.update, max_grad_norm=[1.0, "one"][rank])
    loop.update()
    refused("run each backward before the update", loop.backward, second)


def test_failures_and_misuse_are_errors_on_all_ranks():
    run_ranks(2, misuse)


def test_a_forward_belongs_to_its_trainer_and_may_outlive_it():
    fused, one, other = Loop(NORMED, split=False), Loop(NORMED), Loop(NORMED)
    with pytest.raises(fsdpc.StepError, match="compile it with --split-backward"):
        fused.forward(NORMED.data(1))
    forward = one.forward(NORMED.data(1))
    with pytest.raises(fsdpc.StepError, match="a forward of the same trainer"):
        other.backward(forward)
    del one
    assert forward.results["loss/count"] == 4


def test_an_update_clips_and_skips():
    loop, (model, optimizer), batch = Loop(NORMED), NORMED.build(), NORMED.data(2)
    loop.backward(loop.forward(batch))
    curve = [loop.update(max_grad_norm=0.1, skip_nonfinite=True)]
    assert_same_curve(curve, oracle_on_ranks(NORMED, model, optimizer, [[[batch]]], max_grad_norm=0.1))
    assert_same_weights(loop.trainer.state_dict(), model.state_dict())
    loop.backward(loop.forward(batch), torch.inf)
    loop.update(skip_nonfinite=True)
    assert_same_weights(loop.trainer.state_dict(trainable_only=True), dict(model.named_parameters()))


def test_a_loss_with_counts_is_updated_after_one_backward_only():
    loop, (model, optimizer), batch = Loop(SUMMED), SUMMED.build(), SUMMED.data(2)
    forward = loop.forward(batch)
    for _ in range(2):
        loop.backward(forward)
    with pytest.raises(fsdpc.StepError, match="each of the 2 forwards has counted only its own batches"):
        loop.update()
    loop.native.clear_gradients()
    loop.backward(forward)
    assert_same_curve([loop.update()], oracle_on_ranks(SUMMED, model, optimizer, [[[batch]]]))
    assert_same_weights(loop.trainer.state_dict(), model.state_dict())


def test_backwards_of_several_programs_add_up_if_they_train_the_same_parameters():
    loop, (model, _), batch = Loop(NORMED), NORMED.build(), NORMED.data(2)
    forwards = []
    for is_training in (False, True):
        loop.model.train(is_training)
        loop.trainer._programs.follow_model()
        forwards.append(loop.forward(batch))
        NORMED.loss(model.train(is_training), batch).backward()
    for forward in forwards:
        loop.backward(forward, 1 / forward.results["loss/count"])
    assert_same_gradients(loop.gradients(), {key: each.grad for key, each in model.named_parameters()})
    with pytest.raises(fsdpc.StepError, match="the gradients come from several programs"):
        loop.update()

    loop.model.layers[0].requires_grad_(False)
    loop.trainer._programs.follow_model()
    frozen = loop.forward(batch)
    with pytest.raises(fsdpc.StepError, match=r"'layers\.0\.weight' has a gradient in only some"):
        loop.backward(frozen)
    loop.native.clear_gradients()
    loop.backward(frozen)
    with pytest.raises(fsdpc.Error, match=r"'layers\.0\.weight' has no gradient"):
        loop.gradients()


def test_a_buffer_that_backward_changes_is_refused():
    def recomputed(model, batch):
        return F.mse_loss(checkpoint(model.layers, batch["x"], use_reentrant=False), batch["y"])

    with pytest.raises(fsdpc.CompileError, match=r"backward changes the buffer 'layers\.1\."):
        Loop(Case(Normed, NORMED.make_data, recomputed, sgd))
