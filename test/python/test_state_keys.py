"""Modules that rename the keys of their state dict, or add extra state to it."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    apply_activation_checkpointing,
    checkpoint_wrapper,
    offload_wrapper,
)

import fsdpc
import models
from fsdpc._model.inventory import Inventory
from models import (
    BATCH,
    Case,
    assert_identical,
    assert_same_optimizer_state,
    dealt,
    numbers,
    optimizer_state_of,
    oracle_on_ranks,
    points,
    squared_error,
)
from ranks import run_ranks
from runs import assert_same_run, run_executable, train


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(7, 7)
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        return super().forward(x).tanh()


def plain():
    inner = nn.Sequential(Counting(), nn.Linear(7, 7), nn.Tanh())
    model = nn.Sequential(nn.Linear(7, 7), inner, Counting(), Counting(), nn.Linear(7, 1))
    model[3].weight = model[2].weight
    return model


def wrapped():
    model = plain()
    model[1][0] = checkpoint_wrapper(model[1][0])
    model[1] = checkpoint_wrapper(model[1])
    model[2] = checkpoint_wrapper(model[2], CheckpointImpl.REENTRANT)
    model[3] = offload_wrapper(model[3])
    return model


def counted_error(model, batch):
    model[2].calls.add_(1)
    return squared_error(model, batch)


PLAIN, WRAPPED = (Case(make, points, counted_error) for make in (plain, wrapped))


def steps_of(size):
    return dealt(PLAIN.data(3 * size * BATCH), 3, size)


def move_between_wrapped_and_plain(rank, size, folder):
    steps = steps_of(size)
    first, curve = train(rank, WRAPPED, steps[:1])
    first.save(folder)
    model, optimizer = PLAIN.build()
    second, _ = train(rank, PLAIN, [], lambda: (model, optimizer))
    second.load(folder)
    assert model[2].calls == 1
    curve.append(numbers(second.step(steps[1][rank])))
    first.load_state_dict(second.state_dict())
    first.load_optimizer_state_dict(second.optimizer_state_dict())
    curve.append(numbers(first.step(steps[2][rank])))
    return curve, first.state_dict(), first.optimizer_state_dict()["state"]


def test_activation_wrappers_train_under_the_keys_of_the_plain_model(tmp_path):
    model, optimizer = PLAIN.build()
    curve = oracle_on_ranks(PLAIN, model, optimizer, steps_of(3))
    actual = run_ranks(3, move_between_wrapped_and_plain, tmp_path)[0]
    assert list(actual[1]) == list(wrapped().state_dict())
    assert_same_run(actual, curve, model)
    assert_same_optimizer_state(actual[2], optimizer_state_of(model, optimizer))


def test_an_executable_of_a_wrapped_model_reads_and_writes_the_plain_keys(tmp_path):
    fsdpc.export(*WRAPPED.build(), PLAIN.data(BATCH), tmp_path, counted_error, precision="fp32")
    model, optimizer = PLAIN.build()
    assert set(load_file(tmp_path / "weights.safetensors")) == set(model.state_dict()) - {"3.weight"}
    curve = oracle_on_ranks(PLAIN, model, optimizer, steps_of(2))
    assert_same_run(run_executable(tmp_path, PLAIN.data(3 * 2 * BATCH), 2, 3), curve, model)


def test_a_wrapped_hugging_face_model_loads_its_files(tmp_path):
    reference, batch = models.llama(layers=1), models.tokens(BATCH)
    reference.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = models.llama(layers=1, use_cache=False)
    apply_activation_checkpointing(model, check_fn=lambda module: module in model.model.layers)
    assert "config.json" in Inventory(checkpoint_wrapper(model)).attachments
    trainer = fsdpc.Trainer(model, models.adamw(model), batch, weights=tmp_path)
    assert_identical(trainer.state_dict(), reference.state_dict())
    expected = models.oracle_step(reference, models.adamw(reference), reference(**batch).loss)
    models.assert_same_curve(numbers(trainer.step(batch)), expected)


def test_keys_follow_any_hook_and_torch_compile(tmp_path):
    def rename(_module, state, prefix, _metadata):
        state[f"{prefix}kernel"] = state.pop(f"{prefix}weight").detach()

    def build():
        model = plain()
        model[0].register_state_dict_post_hook(rename)
        model[4] = torch.compile(model[4], backend="eager")
        return model

    case = Case(build, points, squared_error)
    model, optimizer = case.build()
    save_file({key.replace("_orig_mod.", ""): t.clone() for key, t in model.state_dict().items()}, tmp_path / "file")
    other = build()
    trainer, curve = train(0, case, steps_of(1), lambda: (other, models.adamw(other)), weights=tmp_path / "file")
    assert list(trainer.state_dict()) == list(model.state_dict())
    with torch.compiler.set_stance("force_eager"):
        assert_same_run((curve, trainer.state_dict()), oracle_on_ranks(case, model, optimizer, steps_of(1)), model)

    model[0].register_state_dict_post_hook(lambda _module, state, *_: state.update(version=torch.ones(1)))
    with pytest.raises(fsdpc.CaptureError, match="key 'version' is no parameter, buffer or extra state"):
        Inventory(model)


class Annotated(nn.Linear):
    def __init__(self, notes):
        super().__init__(7, 1)
        self.notes = notes

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def annotated(notes):
    return Case(lambda: nn.Sequential(checkpoint_wrapper(Annotated(copy.deepcopy(notes)))), points, squared_error)


def keep_extra_state(rank, size, folder):
    notes = {"rank": rank, "seen": [torch.arange(3)]}
    first, _ = train(rank, annotated(notes), steps_of(size)[:1])
    state = first.state_dict()
    assert list(state) == list(first.sharded_state_dict()) == ["0.weight", "0.bias", "0._extra_state"]
    assert list(first.state_dict(trainable_only=True)) == list(first.shard_layout()) == ["0.weight", "0.bias"]
    first.save(folder)

    for load in (lambda trainer: trainer.load(folder), lambda trainer: trainer.load_state_dict(state)):
        model, optimizer = annotated(None).build()
        second, _ = train(rank, annotated(None), [], lambda built=(model, optimizer): built)
        load(second)
        assert_identical(model[0].notes, notes)
    with pytest.raises(fsdpc.StateError, match=r"'0\._extra_state' is missing"):
        second.load_state_dict(first.state_dict(trainable_only=True))

    model[0]._checkpoint_wrapped_module.notes = range(3) if rank else None
    with pytest.raises(fsdpc.StateError, match=r"the extra state '0\._extra_state' holds an object"):
        second.save(folder / "other")
    without, _ = train(rank, Case(lambda: nn.Sequential(nn.Linear(7, 1)), points, squared_error), [])
    with pytest.raises(fsdpc.StateError, match=r"'0\._extra_state' is not in the model"):
        without.load(folder)
    return True


def test_extra_state_is_part_of_state_dicts_and_checkpoints(tmp_path):
    assert all(run_ranks(2, keep_extra_state, tmp_path))


def test_extra_state_in_weights_files_and_exports(tmp_path):
    case = annotated(torch.zeros(2))
    save_file(annotated(torch.ones(2)).build()[0].state_dict(prefix="model."), tmp_path / "file")
    assert_identical(train(0, case, [], weights=tmp_path / "file")[0].state_dict()["0._extra_state"], torch.ones(2))
    fsdpc.export(*case.build(), case.data(BATCH), tmp_path, squared_error, precision="fp32")
    assert set(load_file(tmp_path / "weights.safetensors")) == {"0.weight", "0.bias"}
    assert_identical(train(0, case, [], weights=tmp_path)[0].state_dict()["0._extra_state"], torch.zeros(2))
