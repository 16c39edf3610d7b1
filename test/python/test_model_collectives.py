"""Collectives inside a model or its loss give the loss and the gradient of the global batch."""

import warnings

import pytest
import torch
import transformers as hf
from torch import distributed, nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.nn import functional as with_autograd
from torch.nn import functional as F

import fsdpc
from models import Case, dealt, oracle_on_ranks, rows
from ranks import join_process_group, run_ranks
from repeats import combinations
from runs import assert_same_run, train
from zoo import SIZES, TEXT, padded


def ranks():
    return distributed.get_world_size() if distributed.is_initialized() else 1


def rank():
    return distributed.get_rank() if distributed.is_initialized() else 0


def alone_or(gather):
    """The oracle is one process, which has nothing to gather."""
    return lambda own: gather(own) if distributed.is_initialized() else own


@alone_or
def autograd_gather(own):
    return torch.cat(with_autograd.all_gather(own))


@alone_or
def functional_gather(own):
    return functional.all_gather_tensor_autograd(own, 0, distributed.group.WORLD)


@alone_or
def put_back(own):
    parts = [torch.zeros_like(own) for _ in range(ranks())]
    distributed.all_gather(parts, own.detach())
    parts[rank()] = own
    return torch.cat(parts)


@alone_or
def written_back(own):
    whole = own.new_empty(ranks() * own.shape[0], own.shape[1])
    with torch.no_grad():
        distributed.all_gather_into_tensor(whole, own)
    whole[rank() * own.shape[0] : (rank() + 1) * own.shape[0]] = own
    return whole


class GatherLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, own):
        parts = [torch.zeros_like(own) for _ in range(ranks())]
        distributed.all_gather(parts, own)
        return tuple(parts)

    @staticmethod
    def backward(ctx, *gradients):
        stacked = torch.stack(gradients)
        distributed.all_reduce(stacked)
        return stacked[rank()]


@alone_or
def own_function(own):
    return torch.cat(GatherLayer.apply(own))


def contrastive(gather, is_local=False):
    """With `is_local`, a rank scores only its own samples against all."""

    def loss(embed, first, second):
        first, second = F.normalize(first), F.normalize(second)
        all_first, all_second = gather(first), gather(second)
        own_first, own_second = (first, second) if is_local else (all_first, all_second)
        labels = torch.arange(own_first.shape[0]) + (rank() * own_first.shape[0] if is_local else 0)
        return (
            F.cross_entropy(embed * own_first @ all_second.T, labels)
            + F.cross_entropy(embed * own_second @ all_first.T, labels)
        ) / 2

    return loss


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(7, 5), nn.Linear(7, 5)
        self.scale = nn.Parameter(torch.tensor(3.0))


def pairs(samples):
    return {"x": torch.randn(samples, 7), "y": torch.randn(samples, 7), "counted": torch.rand(samples) < 0.7}


def on_towers(loss):
    return Case(
        Towers, pairs, lambda model, batch: loss(model.scale, model.first(batch["x"]), model.second(batch["y"]))
    )


def summed(tensor, op=distributed.ReduceOp.SUM):
    tensor = tensor.clone()
    if distributed.is_initialized():
        distributed.all_reduce(tensor, op)
    return tensor


def counted_over_ranks(model, batch):
    errors = (model.first(batch["x"]) - model.second(batch["y"])).square().sum(1) * batch["counted"]
    return errors.sum() / summed(batch["counted"].sum()).clamp(min=1) * ranks()


def scaled_by_maximum(model, batch):
    x = batch["x"] / summed(batch["x"].abs().max(), distributed.ReduceOp.MAX) - summed(
        batch["x"].min(), distributed.ReduceOp.MIN
    )
    return F.mse_loss(model.first(x), model.second(batch["y"]))


def centred(model, batch):
    hidden = model.first(batch["x"])
    total = with_autograd.all_reduce(hidden.sum(0)) if distributed.is_initialized() else hidden.sum(0)
    return F.mse_loss(model.second(F.pad(hidden - total / (hidden.shape[0] * ranks()), (0, 2))), batch["y"][:, :5])


def round_trip(model, batch):
    """Each row goes to the rank that its sign chooses, is worked on there, and comes back."""
    hidden = F.pad(model.first(batch["x"]), (0, 2))
    if not distributed.is_initialized():
        return F.mse_loss(model.second(hidden), batch["y"][:, :5])
    owners = (batch["x"][:, 0] > 0).long()
    order, sent = owners.argsort(stable=True), owners.bincount(minlength=ranks())
    received = torch.empty_like(sent)
    distributed.all_to_all_single(received, sent)
    sent, received = sent.tolist(), received.clamp(0, hidden.shape[0]).tolist()
    there = functional.all_to_all_single_autograd(hidden[order], received, sent, distributed.group.WORLD)
    back = functional.all_to_all_single_autograd(model.second(there), sent, received, distributed.group.WORLD)
    return F.mse_loss(back[order.argsort()], batch["y"][:, :5])


def scattered(model, batch):
    hidden, scale = model.first(batch["x"]), model.scale
    if distributed.is_initialized():
        hidden = (
            functional.reduce_scatter_tensor_autograd(functional_gather(hidden), "sum", 0, distributed.group.WORLD)
            / ranks()
        )
        scale = with_autograd.broadcast(scale, src=ranks() - 1)
    return F.mse_loss(hidden * scale, model.second(batch["y"]))


def clip():
    vision = {**SIZES, "num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    return hf.CLIPModel(
        hf.CLIPConfig(text_config={**TEXT, "num_hidden_layers": 1}, vision_config=vision, projection_dim=11)
    )


def captioned(samples):
    batch = padded(samples)
    return {
        "input_ids": batch["input_ids"],
        "attention_mask": batch["attention_mask"],
        "pixel_values": torch.randn(samples, 3, 8, 8),
    }


def on_clip(loss):
    def clip_loss(model, batch):
        output = model(**batch)
        return loss(model.logit_scale.exp(), output.image_embeds, output.text_embeds)

    # The gradient of attention's key bias is rounding noise, which Adam would turn into full steps.
    return Case(clip, captioned, clip_loss, lambda model: torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9))


CASES = {
    "autograd": on_towers(contrastive(autograd_gather)),
    "functional": on_towers(contrastive(functional_gather, is_local=True)),
    "put_back": on_towers(contrastive(put_back)),
    "put_back_local": on_towers(contrastive(put_back, is_local=True)),
    "written_back": on_towers(contrastive(written_back)),
    "own_function": on_towers(contrastive(own_function)),
    **{
        loss.__name__: Case(Towers, pairs, loss)
        for loss in (counted_over_ranks, scaled_by_maximum, centred, round_trip, scattered)
    },
    "clip": on_clip(contrastive(put_back)),
    "clip_autograd": on_clip(contrastive(autograd_gather, is_local=True)),
}
GROUPS = {
    "contrastive": ["autograd", "functional", "put_back_local"],
    "other_kinds": ["counted_over_ranks", "scaled_by_maximum", "round_trip", "scattered"],
    "further": ["put_back", "written_back", "own_function", "centred"],
    "clip": ["clip", "clip_autograd"],
}


def steps_of(case, size):
    """The last step has fewer samples than the bound, so the collectives send padding."""
    steps = dealt(case.data(6 * size), 3, size)
    steps[-1] = [[rows(batch, 0, 1) for batch in batches] for batches in steps[-1]]
    return steps


def train_cases(rank, size, store, names, options):
    join_process_group(rank, size, store)
    warnings.simplefilter("ignore", FutureWarning)
    runs = {name: train(rank, CASES[name], steps_of(CASES[name], size), **options) for name in names}
    return {name: (curve, trainer.state_dict()) for name, (trainer, curve) in runs.items()}


def assert_as_in_pytorch(size, names, store, **options):
    for name, run in run_ranks(size, train_cases, store, names, options)[-1].items():
        model, optimizer = CASES[name].build()
        print(name)
        assert_same_run(run, oracle_on_ranks(CASES[name], model, optimizer, steps_of(CASES[name], size)), model)


@pytest.mark.parametrize(
    ("group", "size"), combinations(GROUPS, [2, 3], quick=[("contrastive", 3), ("other_kinds", 2)])
)
def test_collectives_give_the_global_batch(group, size, tmp_path):
    assert_as_in_pytorch(size, GROUPS[group], tmp_path / "store")


@pytest.mark.soak
@pytest.mark.parametrize("options", [{"stress": True}, {"strategy": "hybrid_shard", "shard_size": 1}], ids=str)
def test_options_change_nothing(options, tmp_path):
    assert_as_in_pytorch(2, ["put_back_local", "round_trip"], tmp_path / "store", **options)


def misuse(rank, size, store):
    join_process_group(rank, size, store)
    case, messages = CASES["put_back"], []
    trainer, batch = fsdpc.Trainer(*case.build(), case.data(2), case.loss_fn), case.data(2)
    for own in (rows(batch, 0, 1), []):
        with pytest.raises(fsdpc.StepError) as error:
            trainer.step(own if rank else batch)
        messages.append(str(error.value))
    assert trainer.step(batch).loss.isfinite()

    def in_a_branch(model, batch):
        hidden = model.first(batch["x"])
        if batch["counted"].any():
            hidden = hidden * summed(batch["x"].sum())
        return hidden.square().mean()

    def on_one_rank(model, batch):
        return (model.first(batch["x"]) * (summed(batch["x"].sum()) if rank else 1)).square().mean()

    def sums(model, batch):
        return put_back(model.first(batch["x"])).square().sum()

    for loss in (in_a_branch, on_one_rank, sums):
        with pytest.raises((fsdpc.CaptureError, fsdpc.StepError)) as error:
            fsdpc.Trainer(*case.build(), batch, loss).step(batch)
        messages.append(str(error.value))
    return messages


def test_ranks_that_disagree_get_an_error_and_do_not_hang(tmp_path):
    for smaller, idle, in_a_branch, on_one_rank, sums in run_ranks(2, misuse, tmp_path / "store"):
        assert "test_model_collectives.py" in smaller
        assert "another size from some rank" in smaller
        assert "has no micro-batch" in idle
        assert "stands in a branch on data" in in_a_branch
        assert "the ranks disagree on the model's code" in on_one_rank
        assert "each rank sums all samples or its own" in sums
