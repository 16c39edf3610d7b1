"""Where a trainer's tensors start: shared memory, buffers that no file holds, `weights=` and `init`."""

import ctypes
import threading
import warnings

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import fsdpc
import models
from fsdpc._model.inventory import Inventory
from fsdpc._model.shared_memory import overlapping
from fsdpc._state.meta.pager import BLOCK_ELEMENTS
from models import adamw, assert_identical, assert_same_weights, oracle_step
from programs import BIN, fail
from ranks import run_ranks

X = {"x": torch.linspace(-1, 1, 10).view(2, 5)}


def sum_of_tensors(model, batch):
    """It compiles at once, and suits any model."""
    return (batch["x"] * next(p for p in model.parameters() if p.requires_grad).sum()).mean()


def mean_square(model, batch):
    return model(batch["x"]).square().mean()


def start(model, loss_fn=sum_of_tensors, **options):
    return fsdpc.Trainer(model, adamw(model), X, loss_fn, **options)


def on_meta(make):
    with torch.device("meta"):
        return make()


def seeded(make, seed=0):
    torch.manual_seed(seed)
    return make()


# Shared memory


def pair(view=lambda w: w.t()):
    model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 1))
    model[1].weight = nn.Parameter(view(model[0].weight.detach()))
    return model


def test_overlaps_are_those_that_numpy_finds():
    memory, draw = torch.zeros(4, 6, 6), np.random.default_rng(0)

    def view():
        cuts = tuple(slice(draw.integers(3), draw.integers(3, 7), draw.integers(1, 4)) for _ in range(3))
        return memory.view([torch.float32, torch.int16][draw.integers(2)])[cuts].permute(*draw.permutation(3))

    for _ in range(100):
        views = [view() for _ in range(4)]
        found = {frozenset(int(v.name) for v in two) for two in overlapping([(str(n), v) for n, v in enumerate(views)])}
        pairs = [(a, b) for a in range(4) for b in range(a)]
        assert found == {frozenset((a, b)) for a, b in pairs if np.shares_memory(views[a].numpy(), views[b].numpy())}


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("view", [lambda w: w.t(), lambda w: w, lambda w: w[2].expand(5, 5)])
def test_trained_views_of_one_memory_are_refused(device, view, tmp_path):
    with torch.device(device):
        model = pair(view)
    model[1].weight.requires_grad_(False)
    with pytest.raises(fsdpc.CaptureError, match=r"'0.weight' is trained, and '1.weight' and it share memory"):
        start(model, mean_square, init=True)
    if device == "cpu":
        with pytest.raises(fsdpc.CaptureError, match="share memory"):
            fsdpc.export(model, adamw(model), X, tmp_path, mean_square)


def test_a_buffer_may_not_share_memory_with_what_changes():
    model = nn.Linear(5, 5)
    model.register_buffer("transposed", model.weight.detach().t())
    for _ in range(2):
        with pytest.raises(fsdpc.CaptureError, match="'weight' is trained, and 'transposed' and it share"):
            start(model)

    model = nn.Linear(5, 5)
    model.register_buffer("counts", torch.zeros(3))
    model.register_buffer("last", model.counts[2:])
    with pytest.raises(fsdpc.CaptureError, match="changes the buffer 'counts', and 'last' and it share"):
        start(model, lambda m, b: mean_square(m, b) * m.counts.add_(1).sum())

    def assign_one(model, batch):
        model.last = model.last + 1
        return mean_square(model, batch)

    model.last = model.counts
    with pytest.raises(fsdpc.CaptureError, match="'counts' and 'last' were one buffer"):
        start(model, assign_one)


def test_lora_factors_that_peft_ties_are_refused_with_a_remedy():
    def build(is_tied):
        config = peft.LoraConfig(r=3, target_modules=["embed_tokens", "lm_head"], ensure_weight_tying=is_tied)
        with warnings.catch_warnings(action="ignore"):
            return peft.get_peft_model(models.llama(layers=1, tie_word_embeddings=True), config)

    for model in (build(True), on_meta(lambda: build(True))):
        with pytest.raises(fsdpc.CaptureError, match=r"lora_.*share memory.*ensure_weight_tying=False"):
            start(model, init=True)
    assert not Inventory(build(False)).overlaps


def test_views_that_do_not_meet_or_never_change_train(tmp_path):
    def build():
        model, fused = pair(), torch.randn(5, 2)
        model[:2].requires_grad_(False)
        model[0].bias, model[1].bias = (nn.Parameter(column) for column in fused.unbind(1))
        model.register_buffer("row", model[0].weight.detach()[1], persistent=False)
        return model

    model, reference = seeded(build), seeded(build)
    fsdpc.export(model, adamw(model), X, tmp_path, mean_square, precision="fp32")
    command = BIN / "fsdp-compile", tmp_path / "model.mlir", "--unfreeze=0.weight", "-o", tmp_path / "train"
    assert "0.weight" in fail(*command)
    trainer = start(model, mean_square)
    trainer.step(X)
    oracle_step(reference, adamw(reference), mean_square(reference, X))
    assert_same_weights(trainer.state_dict(), reference.state_dict())

    other = {"0.weight": torch.randn(5, 5)}
    for each in (trainer, reference):
        each.load_state_dict(other, strict=False)
    assert_same_weights(trainer.state_dict(), reference.state_dict())
    assert_identical(model.row, reference.row)

    model[1].weight.requires_grad_(True)
    with pytest.raises(fsdpc.StepError, match=r"'1.weight' is trained, and '0.weight' and it share"):
        trainer.step(X)


# Buffers outside the state dict


def llama(**options):
    return models.llama(layers=1, **options)


def table_of(model):
    return model.model.rotary_emb.inv_freq


def emptied(model):
    model.to_empty(device="cpu")
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.detach().fill_(7)
    return model


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """A folder, and the model that it holds, with its head tied to the embedding."""
    folder, model = tmp_path_factory.mktemp("pretrained"), seeded(lambda: llama(tie_word_embeddings=True))
    nn.init.normal_(model.model.norm.weight)
    model.save_pretrained(folder)
    return folder, model


def tied_llama():
    return llama(tie_word_embeddings=True)


def start_after_to_empty(rank, _size, folder, run):
    def blank():
        model = emptied(on_meta(tied_llama))
        model.tie_weights()
        return model

    model = blank() if rank else seeded(tied_llama)
    expected = table_of(seeded(tied_llama))
    saver = start(model)
    assert_identical(table_of(model), expected)
    saver.save(run)

    for load in (
        lambda model: start(model, weights=folder),
        lambda model: start(model).load(run),
        lambda model: start(model).load_state_dict(saver.state_dict()),
    ):
        model = blank()
        with pytest.warns(UserWarning, match="to_empty left 'model.rotary_emb.inv_freq'"):
            load(model)
        assert_identical(table_of(model), expected)
    return True


def test_a_rotary_table_is_right_on_all_ranks_after_to_empty(pretrained, tmp_path):
    assert all(run_ranks(3, start_after_to_empty, pretrained[0], tmp_path))


def test_a_rotary_table_that_was_set_on_purpose_is_kept(pretrained):
    scaled, rounded = tied_llama(), tied_llama().bfloat16().float()
    table_of(scaled).div_(4)
    for model in (scaled, rounded):
        expected = table_of(model).clone()
        with warnings.catch_warnings(action="error", category=UserWarning):
            start(model, weights=pretrained[0])
        assert_identical(table_of(model), expected)


class Tabled(nn.Linear):
    def __init__(self):
        super().__init__(5, 5)
        self.register_buffer("table", torch.arange(5.0), persistent=False)
        self.register_buffer("noise", torch.rand(5), persistent=False)

    def reset_parameters(self):
        super().reset_parameters()
        if hasattr(self, "table"):
            self.table.copy_(torch.arange(5.0))
            self.noise.uniform_()


def test_a_table_that_may_be_garbage_is_neither_used_nor_replaced_unasked(tmp_path):
    def altered():
        model = seeded(Tabled)
        model.table.mul_(2)
        return model

    save_file(seeded(Tabled).state_dict(), tmp_path / "file")
    start(seeded(Tabled), weights=tmp_path / "file").save(tmp_path / "plain")
    with pytest.raises(fsdpc.StateError, match="no file holds the buffers 'table',"):
        start(emptied(Tabled()), weights=tmp_path / "file")
    with pytest.raises(fsdpc.StateError, match="no file holds the buffers 'table',"):
        start(emptied(Tabled())).load(tmp_path / "plain")

    named, resumed = altered(), altered()
    start(named, weights=tmp_path / "file", new_weights=["table"])
    start(altered()).save(tmp_path / "altered")
    with warnings.catch_warnings(action="error"):
        start(resumed).load(tmp_path / "altered")
    assert_identical([named.table, resumed.table], [altered().table] * 2)


# What files lack, and what they have besides


def classifier():
    body = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Linear(5, 5))
    return nn.ModuleDict({"body": body, "head": nn.Linear(5, 3)})


def test_files_must_hold_all_that_is_not_named_as_new(tmp_path):
    whole = seeded(classifier).state_dict()
    whole["body.1.running_mean"] += 1

    def file(*without, **more):
        save_file({k: t for k, t in whole.items() if not k.startswith(without)} | more, tmp_path / "file")
        return tmp_path / "file"

    def refused(error, message, weights, **options):
        model = seeded(classifier, 1)
        with pytest.raises(error, match=message):
            start(model, weights=weights, **options)
        assert_identical(model.state_dict(), seeded(classifier, 1).state_dict())

    refused(fsdpc.StateError, "match nothing.*'kernel'", file("", kernel=torch.ones(1)), new_weights=["*"])
    refused(fsdpc.StateError, r"""new_weights=\["head"\].*'head.weight', 'head.bias'$""", file("head"), init=True)
    refused(fsdpc.StateError, "without values 'head.bias'$", file("head"), new_weights=["*.weight"])
    refused(fsdpc.StateError, "without values 'body.1.running_var'$", file("body.1.running_var"))
    refused(ValueError, "'hea', which matches no tensor", file("head"), new_weights=["head", "hea"])
    refused(TypeError, "must be a list", file("head"), new_weights="head")
    for key in ("body.3.weight", "body.0.gate.weight", "head.weight_scale_inv"):
        refused(fsdpc.StateError, f"no place for '{key}'", file(**{key: torch.ones(1)}))
    more = {"pooler.weight": torch.ones(1), "body.3.weight": torch.ones(1)}
    with pytest.warns(UserWarning, match=r"no use for 'pooler.weight' in"):
        start(classifier(), weights=file(**more), unused_weights=["body.3"])

    short = file("head", "body.1.num_batches_tracked")
    own = {key: t for key, t in seeded(classifier, 1).state_dict().items() if key.startswith("head")}
    assert_identical(start(seeded(classifier, 1), weights=short, new_weights=["head.*"]).state_dict(), whole | own)
    state = start(on_meta(classifier), weights=short, new_weights=["head"]).state_dict()
    assert_identical(state | own, whole | own)
    assert 0.1 < state["head.weight"].abs().max() <= 5**-0.5


def test_a_new_head_may_have_another_shape_than_the_old_one(tmp_path):
    old = classifier()
    old["head"] = nn.Linear(5, 7)
    save_file(old.state_dict(), tmp_path / "file")
    with pytest.raises(fsdpc.StateError, match=r"'head.weight' is F32 \[7, 5\]"):
        start(classifier(), weights=tmp_path / "file")
    expected = old.state_dict() | seeded(classifier)["head"].state_dict(prefix="head.")
    assert_identical(start(seeded(classifier), weights=tmp_path / "file", new_weights=["head"]).state_dict(), expected)


def test_a_model_cannot_tie_what_the_files_keep_apart(tmp_path):
    model = pair()
    model[1].weight = model[0].weight
    state = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    save_file(state | {"1.weight": -state["1.weight"]}, tmp_path / "apart")
    save_file(state, tmp_path / "alike")
    with pytest.raises(fsdpc.StateError, match=r"'0.weight' and '1.weight' have different values"):
        start(model, weights=tmp_path / "apart")
    assert_identical(start(model, weights=tmp_path / "alike").state_dict(), state)


def start_with_tied_tables(_rank, _size, path):
    model = nn.Sequential(nn.Linear(4, 50_000, bias=False), nn.Linear(50_000, 4), nn.Linear(4, 50_000, bias=False))
    model[2].weight = model[0].weight
    with pytest.raises(fsdpc.StateError, match="have different values"):
        fsdpc.Trainer(
            model,
            torch.optim.SGD(model.parameters()),
            {"x": torch.ones(1, 4)},
            lambda m, b: m(b["x"]).mean(),
            weights=path,
        )


def test_one_row_tells_tied_tensors_apart_on_all_ranks(tmp_path):
    state = {"0.weight": torch.ones(50_000, 4), "1.weight": torch.ones(4, 50_000), "1.bias": torch.ones(4)}
    state["2.weight"] = state["0.weight"].index_fill(0, torch.tensor(49_990), 2)
    save_file(state, tmp_path / "file")
    run_ranks(2, start_with_tied_tables, tmp_path / "file")


def test_files_that_hold_the_model_twice_are_refused(tmp_path):
    save_file(classifier().state_dict(prefix="model.") | classifier().state_dict(prefix="ema."), tmp_path / "file")
    with pytest.raises(fsdpc.StateError, match=r"holds the model twice, under 'ema\.' and under 'model\.'"):
        start(classifier(), weights=tmp_path / "file")


def test_a_load_hook_that_computes_is_refused(tmp_path):
    model = classifier()
    save_file(model.state_dict(), tmp_path / "file")
    for register, hook in [
        (model["head"].register_load_state_dict_pre_hook, lambda _, state, *__: state["weight"].t()),
        (model["head"].register_load_state_dict_post_hook, lambda module, _: module.weight.norm()),
    ]:
        with register(hook), pytest.raises(fsdpc.StateError, match="'head' has a load_state_dict hook that computes"):
            start(model, weights=tmp_path / "file")
    model.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear())
    assert_identical(start(model, weights=tmp_path / "file").state_dict(), load_file(tmp_path / "file"))


def test_flags_and_attributes_that_init_sets_stay_and_its_ties_are_refused():
    def start_with(change):
        def init(module):
            change(module) if module is model else module.reset_parameters()

        model = on_meta(lambda: nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5)))
        model.scale = 1
        return model, start(model, lambda m, b: m.scale * mean_square(m, b), init=init)

    _, trainer = start_with(lambda m: (m[0].weight.requires_grad_(False), setattr(m, "scale", 3)))
    before, reference = trainer.state_dict(), nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5))
    reference.load_state_dict(before)
    torch.testing.assert_close(trainer.step(X).loss, 3 * mean_square(reference, X))
    assert [key for key, each in trainer.state_dict().items() if torch.equal(each, before[key])] == ["0.weight"]
    for change, message in [
        (lambda m: setattr(m[1], "weight", m[0].weight), r"ties '1\.weight' to '0\.weight'"),
        (lambda m: setattr(m, "first", m[0].weight.data.t()), r"ties 'first' to '0\.weight'"),
        (lambda m: m.register_buffer("more", torch.ones(1)), "adds 'more'"),
    ]:
        with pytest.raises(fsdpc.CaptureError, match=message):
            start_with(change)


def test_a_frozen_models_files_are_judged_alike(tmp_path):
    save_file(classifier()["body"].state_dict(prefix="body."), tmp_path / "file")
    options = {"frozen": {"teacher": classifier()}, "weights": {"teacher": tmp_path / "file"}}
    with pytest.raises(fsdpc.StateError, match=r"without values 'teacher/head.weight'"):
        start(classifier(), new_weights=["*head"], **options)
    start(classifier(), new_weights=["teacher/head"], **options)


# Writes that go around PyTorch's operators


def write_through_numpy(module):
    if isinstance(module, nn.Linear):
        module.weight.detach().numpy()[...] = np.arange(module.weight.numel()).reshape(module.weight.shape) % 11
        module.bias.data.uniform_()
        np.asarray(module.bias.data)[1:] *= 2
    elif isinstance(module, nn.Embedding):
        module.weight.normal_()
    else:
        # By now the first layers have been put away.
        module[0].weight.data.numpy()[0] = 0
        np.from_dlpack(module[0].bias.detach())[0] = module[1].weight.detach().numpy().max()
        ctypes.memset(module[1].bias.data_ptr(), 0, 4)


def layers():
    return nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 5), nn.Embedding(5 * BLOCK_ELEMENTS // 7, 7))


def start_through_numpy(_rank, _size):
    return start(on_meta(layers), init=write_through_numpy, seed=3).state_dict(rank0_only=True)


def test_an_initialisers_writes_through_numpy_arrive(tmp_path):
    model = layers()
    with torch.no_grad():
        expected = seeded(lambda: model.apply(write_through_numpy), 3).state_dict()
    assert_identical(run_ranks(2, start_through_numpy)[0], expected)
    model = on_meta(layers)
    fsdpc.export(model, adamw(model), X, tmp_path, sum_of_tensors, init=write_through_numpy, seed=3, precision="fp32")
    assert_identical(load_file(tmp_path / "weights.safetensors"), dict(expected))


def test_a_write_that_cannot_arrive_is_refused():
    def from_a_thread(module):
        if isinstance(module, nn.Sequential):
            thread = threading.Thread(target=module[0].bias.detach().zero_)
            thread.start()
            thread.join()
        else:
            module.reset_parameters()

    with pytest.raises(fsdpc.CaptureError, match=r"init reaches the memory of '0.bias' without PyTorch"):
        start(on_meta(layers), init=from_a_thread)
