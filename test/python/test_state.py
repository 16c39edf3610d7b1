"""State dicts of weights and of the optimizer, whole and sharded."""

import copy
import ctypes
import gc

import pytest
import torch
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import fsdpc
from models import (
    BATCH,
    CASES,
    adamw,
    assert_identical,
    assert_same_curve,
    assert_same_optimizer_state,
    assert_same_weights,
    numbers,
    optimizer_state_of,
    oracle_step,
    rows,
)
from ranks import join_process_group, run_ranks

MLP, GPT2 = CASES["mlp"], CASES["gpt2"]
DATA = MLP.data(BATCH)


def start(model=None, optimizer=None, **options):
    return fsdpc.Trainer(*((model, optimizer) if model else MLP.build()), DATA, MLP.loss_fn, **options)


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def assert_same_state_dict(actual, expected):
    assert actual["param_groups"] == expected["param_groups"]
    assert_identical(actual["state"], expected["state"])


def assert_views_show_the_weights(trainer, views):
    whole = trainer.state_dict()
    for key, shard in trainer.shard_layout().items():
        assert shard.shape == whole[key].shape
        assert torch.equal(local(views[key]).flatten(), whole[key].flatten()[shard.offset :][: shard.numel])


def keep_views(rank, size, options, folder):
    join_process_group(rank, size, folder / "store")
    model, optimizer = MLP.build()
    trainer = start(model, optimizer, **options)
    views, first = trainer.sharded_state_dict(), trainer.state_dict()
    trainer.save(folder / "run")
    changes = [
        lambda: trainer.step(DATA),
        lambda: (model[0].requires_grad_(False), trainer.step(DATA)),
        lambda: trainer.load_state_dict({key: tensor + 1 for key, tensor in first.items()}),
        lambda: trainer.load_state_dict({key: view * 2 for key, view in views.items()}),
        lambda: trainer.load(folder / "run"),
    ]
    seen = []
    for change in changes:
        change()
        assert_views_show_the_weights(trainer, views)
        seen.append(trainer.state_dict()["2.weight"])
    assert not torch.equal(seen[0], seen[1])
    assert_identical(seen[2:], [first["2.weight"] + 1, (first["2.weight"] + 1) * 2, first["2.weight"]])

    # The last layer's single row leaves some ranks nothing but padding, in the same storage as the views.
    trainer.step(DATA)
    held = [local(view) for view in views.values() if local(view).numel()]
    begin = min(view.data_ptr() for view in held)
    storage = torch.frombuffer(
        (ctypes.c_char * (max(v.data_ptr() + v.nbytes for v in held) - begin)).from_address(begin), dtype=torch.float32
    )
    assert storage.count_nonzero() == sum(view.count_nonzero() for view in held)

    with torch.no_grad():
        local(views["0.weight"]).fill_(0.25)
    assert (trainer.state_dict()["0.weight"] == 0.25).all()
    layout = trainer.shard_layout()
    trainer = None
    gc.collect()
    assert (local(views["0.weight"]) == 0.25).all()
    return {key: shard.numel for key, shard in layout.items()}


@pytest.mark.parametrize("layout", ["flat", "per_param"])
@pytest.mark.parametrize("strategy", ["full_shard", "shard_optimizer"])
@pytest.mark.soak(but="full_shard-per_param")
def test_views_stay_live_and_padding_stays_zero(strategy, layout, tmp_path):
    sizes = run_ranks(3, keep_views, {"strategy": strategy, "layout": layout}, tmp_path)
    copies = 1 if strategy == "full_shard" else 3
    for key, tensor in MLP.build()[0].state_dict().items():
        assert sum(each[key] for each in sizes) == copies * tensor.numel()
    assert min(each["5.weight"] for each in sizes) == (0 if strategy == "full_shard" else 11)


def use_distributed_checkpoint(rank, size, options, folder, is_saving):
    join_process_group(rank, size, folder / f"store{is_saving}")
    model, optimizer = GPT2.build()
    model.scale = nn.Parameter(torch.tensor(2.0 if is_saving else 0.0))
    trainer = fsdpc.Trainer(model, optimizer, GPT2.data(1), layout="per_param", **options)
    views = trainer.sharded_state_dict()
    assert all(isinstance(view, DTensor) for view in views.values())
    if is_saving:
        trainer.step(GPT2.data(1))
        checkpoint.save(views, checkpoint_id=folder / "dcp")
    else:
        checkpoint.load(views, checkpoint_id=folder / "dcp")
    return trainer.state_dict()


def test_distributed_checkpoint_saves_and_loads_per_param_views(tmp_path):
    saved = run_ranks(4, use_distributed_checkpoint, {"strategy": "hybrid_shard", "shard_size": 2}, tmp_path, True)[0]
    assert_identical(run_ranks(3, use_distributed_checkpoint, {}, tmp_path, False)[2], saved)
    assert saved["scale"] == 2


def take_everything_unsharded(rank, size, layout, folder):
    join_process_group(rank, size, folder / "store")
    trainer = start(strategy="no_shard", layout=layout)
    trainer.step(DATA)
    before = trainer.counters()
    weights, views, state = trainer.state_dict(), trainer.sharded_state_dict(), trainer.optimizer_state_dict()
    trainer.save(folder / "run")
    assert trainer.counters() == before
    assert before["all_gather"] == 0
    assert_identical({key: local(view) for key, view in views.items()}, weights)
    for name, each in state["state"].items():
        assert each["exp_avg"].shape == each["exp_avg_sq"].shape == weights[name].shape

    other = start(strategy="no_shard", layout=layout)
    other.load_state_dict(weights)
    other.load_optimizer_state_dict(state)
    assert_same_state_dict(other.optimizer_state_dict(), state)
    return numbers(other.step(DATA)), numbers(trainer.step(DATA)), other.state_dict(), trainer.state_dict()


@pytest.mark.parametrize("layout", ["flat", "per_param"])
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.soak(but="2-flat")
def test_no_shard_gathers_nothing_and_flattens_nothing(size, layout, tmp_path):
    result = run_ranks(size, take_everything_unsharded, layout, tmp_path)[-1]
    assert_identical(result[::2], result[1::2])


def fine_tuning_setup():
    """The first layer is outside the optimizer."""
    model, _ = MLP.build()
    return model, torch.optim.AdamW(model[2:].parameters())


def gather_optimizer_state(_rank, _size, flags):
    trainer = start(*fine_tuning_setup(), compiler_flags=flags)
    assert trainer.optimizer_state_dict()["state"] == {}
    assert trainer.counters()["all_gather"] == 0
    trainer.step(DATA)
    before = trainer.counters()["all_gather"]
    state = trainer.optimizer_state_dict()
    return trainer.counters()["all_gather"] - before, state, trainer.optimizer_state_dict(rank0_only=True)


# Six parameters with two states each, of 572, 44, 44, 44, 44 and 4 bytes.
@pytest.mark.parametrize(
    ("flags", "gathers"), [([], 1), (["--bucket-bytes=600"], 3), (["--fuse-state-gathers=false"], 12)]
)
@pytest.mark.soak(but="flags1")
def test_optimizer_state_is_gathered_once_for_each_bucket(flags, gathers):
    model, optimizer = fine_tuning_setup()
    oracle_step(model, optimizer, MLP.loss(model, DATA))
    first, _, last = run_ranks(3, gather_optimizer_state, flags)
    assert first[0] == last[0] == gathers
    assert_same_optimizer_state(last[1]["state"], optimizer_state_of(model, optimizer))
    assert last[1]["param_groups"][0]["params"] == list(last[1]["state"])
    assert_identical(first[2]["state"], first[1]["state"])
    assert last[2] == {}


def alternate_with_fsdp2(rank, size, folder):
    """Two steps under FSDP2, two under fsdpc, and two under FSDP2 again."""
    join_process_group(rank, size, folder / "store")
    data = GPT2.data(6 * size)

    def fsdp2(weights):
        model, _ = GPT2.build()
        model.load_state_dict(weights)
        fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
        return model, adamw(model)

    def take_steps(model, optimizer, steps):
        for step in steps:
            optimizer.zero_grad()
            GPT2.loss(model, rows(data, step * size + rank, 1)).backward()
            optimizer.step()
        optimizer.zero_grad()

    model, optimizer = fsdp2(GPT2.build()[0].state_dict())
    take_steps(model, optimizer, (0, 1))
    trainer = fsdpc.Trainer(*GPT2.build(), rows(data, 0, 1))
    trainer.load_state_dict(model.state_dict())
    trainer.load_optimizer_state_dict(get_optimizer_state_dict(model, optimizer))
    for step in (2, 3):
        trainer.step(rows(data, step * size + rank, 1))

    whole = StateDictOptions(full_state_dict=True)
    model, optimizer = fsdp2(trainer.state_dict())
    set_optimizer_state_dict(model, optimizer, trainer.optimizer_state_dict(), options=whole)
    take_steps(model, optimizer, (4, 5))
    weights = {key: tensor.full_tensor() for key, tensor in model.state_dict().items()}
    return weights, get_optimizer_state_dict(model, optimizer, options=whole)["state"]


def test_optimizer_state_moves_both_ways_with_distributed_checkpoint(tmp_path):
    (model, optimizer), data = GPT2.build(), GPT2.data(12)
    for step in range(6):
        oracle_step(model, optimizer, GPT2.loss(model, rows(data, 2 * step, 2)))
    weights, state = run_ranks(2, alternate_with_fsdp2, tmp_path)[0]
    expected = optimizer_state_of(model, optimizer)
    assert_same_weights(weights, model.state_dict())
    assert_same_optimizer_state({name: state[name] for name in expected}, expected)


@pytest.mark.parametrize("how", ["at the start", "by its state dict"])
def test_takes_over_from_a_plain_optimizer(how):
    model, optimizer = MLP.build()
    oracle_step(model, optimizer, MLP.loss(model, DATA))
    optimizer.param_groups[0]["lr"] = 0.03
    if how == "at the start":
        trainer = start(*copy.deepcopy((model, optimizer)))
    else:
        trainer = start()
        trainer.load_state_dict(model.state_dict())
        trainer.load_optimizer_state_dict(optimizer.state_dict())
    expected = [oracle_step(model, optimizer, MLP.loss(model, DATA)) for _ in range(3)]
    assert_same_curve([numbers(trainer.step(DATA)) for _ in range(3)], expected)


def test_loading_no_state_for_a_parameter_starts_it_afresh():
    fresh, used = start(), start()
    used.step(DATA)
    used.load_state_dict(fresh.state_dict())
    used.load_optimizer_state_dict(fresh.optimizer_state_dict())
    for trainer in (fresh, used):
        trainer.step(DATA)
    assert_identical(used.state_dict(), fresh.state_dict())


def test_the_optimizers_own_state_dict_gives_an_error_and_not_an_empty_one():
    model, optimizer = MLP.build()
    start(model, optimizer)
    with pytest.raises(fsdpc.StateError, match=r"trainer.optimizer_state_dict\(\)"):
        optimizer.state_dict()


def load_what_does_not_fit(rank, _size):
    trainer = start()
    trainer.step(DATA)
    weights, state = trainer.state_dict(), trainer.optimizer_state_dict()
    changed = {key: tensor + 1 for key, tensor in weights.items()}
    wrong = {**changed, "2.weight": torch.ones(13, 11), "stray": torch.ones(1)}
    del wrong["5.bias"]
    listed = (
        r"'2.weight' has the shape \[13, 11\], but the model's is \[11, 13\]\s+'5.bias' is missing\s+'stray' is not in"
    )
    with pytest.raises(fsdpc.StateError, match=listed):
        trainer.load_state_dict(wrong if rank == 1 else changed)

    broken = copy.deepcopy(state)
    broken["param_groups"][0]["lr"] = 9.0
    broken["param_groups"][1]["params"].remove("0.bias")
    broken["state"]["0.weight"]["exp_avg"] = torch.ones(91)
    broken["state"]["stray"] = broken["state"]["3.bias"]
    del broken["state"]["5.bias"]["exp_avg_sq"]
    with pytest.raises(fsdpc.StateError) as refusal:
        trainer.load_optimizer_state_dict(broken if rank == 1 else state)
    for part in (
        "'0.bias' is missing from group 1",
        "'stray' is no",
        "'0.weight' has the shape [91]",
        "'exp_avg_sq' of '5.bias'",
    ):
        assert part in str(refusal.value)
    assert_identical(trainer.state_dict(), weights)
    assert_same_state_dict(trainer.optimizer_state_dict(), state)

    del wrong["2.weight"]
    assert trainer.load_state_dict(wrong, strict=False) == (["2.weight", "5.bias"], ["stray"])
    assert_identical(trainer.state_dict(), {**changed, "2.weight": weights["2.weight"], "5.bias": weights["5.bias"]})
    return True


def test_what_does_not_fit_is_listed_on_all_ranks_before_anything_changes():
    assert run_ranks(2, load_what_does_not_fit) == [True, True]


def differ_between_ranks(rank, _size):
    model, optimizer = MLP.build()
    with torch.no_grad():
        model[2].weight += rank
    trainer = start(model, optimizer, strategy="no_shard")
    first = trainer.state_dict()
    with pytest.raises(fsdpc.StateError, match="disagree on the keys of the state dict"):
        trainer.load_state_dict(trainer.state_dict(rank0_only=True), strict=False)
    trainer.step(DATA)
    state = trainer.optimizer_state_dict()
    state["state"]["0.bias"]["step"] += rank
    with pytest.raises(fsdpc.StateError, match="disagree on which parameters have optimizer state"):
        trainer.load_optimizer_state_dict(state)
    with pytest.raises(fsdpc.CaptureError, match=r"disagree on the option layout"):
        start(layout=["flat", "per_param"][rank])
    return first


def test_ranks_start_from_rank_zeros_weights_and_load_only_what_all_have():
    assert_identical(run_ranks(2, differ_between_ranks), [MLP.build()[0].state_dict()] * 2)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_distributed_checkpoint_loads_optimizer_state_into_a_fresh_trainer(tmp_path):
    used, fresh = start(), start()
    used.step(DATA)
    checkpoint.save(used.optimizer_state_dict(), checkpoint_id=tmp_path)
    state = fresh.optimizer_state_dict(fill_missing=True)
    checkpoint.load(state, checkpoint_id=tmp_path)
    fresh.load_optimizer_state_dict(state)
    assert_same_state_dict(fresh.optimizer_state_dict(), used.optimizer_state_dict())


def test_a_tensor_subclass_is_refused_by_name():
    class Quantized(torch.Tensor):
        pass

    model, _ = MLP.build()
    model[2].weight = nn.Parameter(model[2].weight.detach().as_subclass(Quantized))
    with pytest.raises(fsdpc.CaptureError, match=r"'2.weight' is a Quantized"):
        start(model, torch.optim.AdamW(model.parameters()))
