"""Models that cannot be compiled whole, and ranks on different paths, give the mean of PyTorch's gradients."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fsdpc
from drop_in import WIDTH, Block, Net, counting, gradients_of, ids_of, run_in_group, weights_of

STEPS = 4


def plain_loss(model, step, rank):
    return model(ids_of(step, rank)).square().mean()


def compare(rank, size, make, loss_fn, options):
    """Trains beside one process that has all ranks' batches, and returns what was compiled and warned of."""
    torch.manual_seed(0)
    model = make()
    oracle = copy.deepcopy(model)
    for block in (each for each in reversed(list(model.modules())) if isinstance(each, Block)):
        fsdpc.fully_shard(block, **options)
    fsdpc.fully_shard(model, **options)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1, weight_decay=0.1) for each in (model, oracle)]
    forwards = []
    with counting() as counts:
        for step in range(STEPS):
            before = counts["forwards"]
            loss_fn(model, step, rank).backward()
            forwards.append(counts["forwards"] - before)
            for other in range(size):
                (loss_fn(oracle, step, other) / size).backward()
            torch.testing.assert_close(gradients_of(model), gradients_of(oracle), rtol=1e-4, atol=1e-6)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    torch.testing.assert_close(weights_of(model), weights_of(oracle), rtol=1e-5, atol=1e-6)
    return forwards, counts.warnings


def run(size, folder, make, loss_fn=plain_loss, **options):
    """For rank 0: the compiled forwards in each step, and the warnings."""
    return run_in_group(size, folder, compare, make, loss_fn, options)[0]


class Branching(Block):
    def forward(self, x):
        if x.sum() > 0:
            return super().forward(x)
        return x * self.norm.weight


def branching():
    return Net([Block(), Branching(), Block()])


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_block_that_branches_on_its_data_runs_in_pytorch_between_compiled_ones(size, tmp_path):
    forwards, (warning,) = run(size, tmp_path, branching)
    assert forwards == [2] * STEPS
    line = Branching.forward.__code__.co_firstlineno + 1
    assert f"test_fallback.py:{line} (in layers.1): the code branches on a tensor's value" in warning
    assert "that hold 44% of the parameters stay compiled" in warning


def test_a_device_that_poisons_and_delays_gives_the_same(tmp_path):
    assert run(3, tmp_path, branching, stress=True)[0] == [2] * STEPS


class Seeing(nn.Module):
    """The tower comes first in forward, but last among the modules."""

    def __init__(self):
        super().__init__()
        self.text = Net()
        self.tower = nn.Sequential(nn.Linear(5, WIDTH), Block(), Block())

    def forward(self, ids, image=None):
        x = self.text.embedding(ids)
        if image is not None:
            x = x + self.tower(image).mean(0)
        for layer in self.text.layers:
            x = layer(x)
        return self.text.head(x)


def with_image_on_one_rank(model, step, rank):
    has_image = (rank == 0, rank == 1, False, rank == 0)[step]
    image = torch.randn(2 + step, 5, generator=torch.Generator().manual_seed(step)) if has_image else None
    return model(ids_of(step, rank), image=image).square().mean()


@pytest.mark.parametrize("size", [2, 3])
def test_only_one_rank_has_an_image(size, tmp_path):
    forwards, (warning,) = run(size, tmp_path, Seeing, with_image_on_one_rank)
    # Once the ranks know the order, the text blocks wait for the tower, and run compiled. Without images, all does.
    assert forwards[1:] == [2, 1, 2]
    assert "the ranks call it with different kinds of arguments" in warning


class Routed(Net):
    """Each token goes to one expert, so that a rank may leave any of them out."""

    def __init__(self):
        super().__init__([Block() for _ in range(5)])

    def forward(self, ids):
        x = self.embedding(ids).flatten(0, 1)
        choices, mixed = ids.flatten() % 7, torch.zeros_like(x)
        for number, expert in enumerate(self.layers):
            if len(rows := (choices == number).nonzero()[:, 0]):
                mixed = mixed.index_add(0, rows, expert(x[rows]))
        return self.head(x + mixed)


def on_few_tokens(model, step, rank):
    return model(ids_of(step, rank, length=3, samples=1)).square().mean()


@pytest.mark.soak(but="3")
@pytest.mark.parametrize("size", [2, 3])
def test_ranks_use_different_experts(size, tmp_path):
    run(size, tmp_path, Routed, on_few_tokens)


def with_two_replicas(rank, size):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    compare(rank, size, Routed, twice_on_few_tokens, {"mesh": mesh})


def twice_on_few_tokens(model, step, rank):
    return on_few_tokens(model, step, rank) + on_few_tokens(model, step + 10, rank)


def test_replicas_use_different_experts(tmp_path):
    run_in_group(4, tmp_path, with_two_replicas)


class Wandering(Net):
    """Its blocks run in any order and any number of times, some under a checkpoint, and some for nothing."""

    def __init__(self):
        super().__init__([Block(), Branching(), Block(), Block()])

    def forward(self, ids):
        x, choices = self.embedding(ids), random.Random(int(ids.sum()))
        for block in [self.layers[0], *choices.choices(list(self.layers), k=choices.randrange(4)), self.layers[3]]:
            way = choices.randrange(5)
            y = checkpoint(block, x, use_reentrant=way == 1) if way < 3 else block(x)
            x = x if way == 4 else y
        return self.head(x)


def in_any_number_of_calls(model, step, rank):
    return sum(plain_loss(model, 10 * step + number, rank) for number in range(1 + (step + rank) % 3))


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_wander_through_the_model(size, tmp_path):
    run(size, tmp_path, Wandering, in_any_number_of_calls)


def from_other_outputs(model, step, rank):
    first, second = model(ids_of(step, rank)), model(ids_of(step + 10, rank))
    return [first[0], second[1], first[0] * first[1].mean()][(rank + step) % 3].square().mean()


class TwoHeads(Net):
    def forward(self, ids):
        early = self.layers[0](self.embedding(ids))
        return self.head(self.layers[1](early)), early


def test_ranks_differentiate_different_outputs_of_different_calls(tmp_path):
    assert run(3, tmp_path, TwoHeads, from_other_outputs)[1] == []


class Penalised(Block):
    def forward(self, x):
        y = super().forward(x)
        self.penalty = (y @ self.up.weight.t()).square().mean()
        return y


def penalised():
    return Net([Block(), Penalised(), Block()])


def with_penalty(model, step, rank):
    return plain_loss(model, step, rank) + model.layers[1].penalty


def test_a_loss_that_a_block_leaves_in_an_attribute_is_trained(tmp_path):
    forwards, (warning,) = run(2, tmp_path, penalised, with_penalty)
    assert forwards[-1] == 2
    assert "the call changes 'layers.1.penalty'" in warning


def with_hooked_features(model, step, rank):
    features = []
    with model.layers[0].register_forward_hook(lambda _module, _inputs, output: features.append(output)):
        return plain_loss(model, step, rank) + features[0].abs().mean()


def test_features_that_a_hook_collects_are_trained(tmp_path):
    assert run(2, tmp_path, Net, with_hooked_features)[0][-1] == 1


class Scaled(Net):
    """Its scalar cannot be split, and its table is tied across blocks."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.layers[1].up.weight = self.layers[0].up.weight

    def forward(self, ids):
        return super().forward(ids) * self.scale


@pytest.mark.parametrize("compile", [True, False])
def test_scalars_and_parameters_tied_across_blocks(compile, tmp_path):
    assert run(3, tmp_path, Scaled, compile=compile) == ([int(compile)] * STEPS, [])


class Counting(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def count(self, x):
        self.calls += 1
        return super().forward(x)

    def forward(self, x):
        return checkpoint(self.count, x, use_reentrant=False)


def counting_net():
    return Net([Block(), Counting()])


def test_a_buffer_that_recomputation_changes_again(tmp_path):
    forwards, (warning,) = run(1, tmp_path, counting_net)
    assert forwards == [1] * STEPS
    assert "backward changes the buffer 'layers.1.calls'" in warning


class Dropping(Block):
    def forward(self, x):
        return F.dropout(super().forward(x), 0.5)


class Recomputing(Net):
    def __init__(self):
        super().__init__([Dropping(), Dropping()])

    def forward(self, ids, recomputes):
        x = self.embedding(ids) * int(ids.max() >= 0)
        for layer in self.layers:
            x = (
                checkpoint(lambda x, layer=layer: layer(x).sin(), x, use_reentrant=False)
                if recomputes
                else layer(x).sin()
            )
        return self.head(x)


def recompute_dropout(rank, size):
    torch.manual_seed(0)
    model, found = Recomputing(), []
    for module in (*model.layers, model):
        fsdpc.fully_shard(module)
    with counting() as counts:
        for seed, recomputes in ((1, False), (1, True), (2, True)):
            torch.manual_seed(seed)
            model(ids_of(0, rank), recomputes).square().mean().backward()
            found.append(gradients_of(model)["embedding.weight"])
            model.zero_grad()
    assert counts["forwards"] == 2 + 4 + 4
    assert torch.equal(found[0], found[1])
    assert not torch.equal(found[1], found[2])


def test_a_compiled_block_is_recomputed_with_the_masks_of_its_seed(tmp_path):
    run_in_group(2, tmp_path, recompute_dropout)


def penalise_outside(rank, size):
    model = fsdpc.fully_shard(Block())
    model.unshard()
    expected, loss = 4 * model.up.weight.detach(), model.up.weight.square().sum()
    loss.backward(retain_graph=True)
    loss.backward()
    torch.testing.assert_close(gradients_of(model)["up.weight"], expected)


def test_unsharded_parameters_are_trained_outside_forward(tmp_path):
    run_in_group(2, tmp_path, penalise_outside)


class Failing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise MemoryError


def after_failures(model, step, rank):
    with pytest.raises((IndexError, fsdpc.StepError), match=r"index"):
        model(ids_of(step, rank) + 1000)
    hook = model.embedding.register_forward_hook(lambda _module, _inputs, output: Failing.apply(output))
    with hook, pytest.raises(MemoryError):
        plain_loss(model, step, rank).backward()
    model.zero_grad()
    return plain_loss(model, step, rank)


def recover(rank, size):
    def loss_fn(model, step, rank):
        return (after_failures if isinstance(model, fsdpc.FSDPModule) else plain_loss)(model, step, rank)

    compare(rank, size, branching, loss_fn, {})


def test_training_goes_on_after_a_forward_and_a_backward_have_raised(tmp_path):
    run_in_group(2, tmp_path, recover)
