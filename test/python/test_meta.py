"""Models built on the meta device, and the files and initialisers that fill them."""

import json
import warnings

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import fsdpc
import models
import zoo
from fsdpc._state.meta.pager import BLOCK_ELEMENTS
from models import BATCH, CASES, Case, adamw, assert_identical, dealt, oracle_on_ranks, tokens
from programs import fail
from ranks import run_ranks
from runs import assert_same_run, command_for, run_executable, train

STEPS = 3


def llama():
    return models.llama(layers=1)


LLAMA, MLP = Case(llama, tokens), CASES["mlp"]


def on_meta(make):
    def build():
        with torch.device("meta"):
            model = make().train()
        return model, adamw(model)

    return build


def steps_of(case, size):
    return dealt(case.data(STEPS * size * BATCH), STEPS, size)


def train_from_files(rank, size, name, path, options):
    case = zoo.ZOO[name]
    model, optimizer = on_meta(case.make_model)()
    trainer, curve = train(rank, case, steps_of(case, size), lambda: (model, optimizer), weights=path, **options)
    assert model.device == torch.device("cpu")
    return curve, trainer.state_dict()


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        ("llama", 3, {"layout": "per_param"}),
        ("gpt2", 2, {"strategy": "no_shard"}),
        ("resnet", 2, {}),
        ("bert", 2, {}),
        ("vit", 2, {}),
        ("mixtral", 2, {}),
    ],
    ids=str,
)
@pytest.mark.soak(but="mixtral")
def test_sharded_hugging_face_files_fill_a_meta_model(name, size, options, tmp_path):
    model, optimizer = zoo.ZOO[name].build()
    model.save_pretrained(tmp_path, max_shard_size="5KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    curve = oracle_on_ranks(zoo.ZOO[name], model, optimizer, steps_of(zoo.ZOO[name], size))
    assert_same_run(run_ranks(size, train_from_files, name, tmp_path, options)[0], curve, model)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.soak(but="2")
def test_an_executable_of_a_meta_model_reads_sharded_files_of_another_dtype(size, tmp_path):
    model, optimizer = LLAMA.build()
    model.model.layers.bfloat16()
    model.save_pretrained(tmp_path / "hub", max_shard_size="5KB")
    model.float()
    fsdpc.export(*on_meta(llama)(), LLAMA.data(BATCH), tmp_path, precision="fp32")
    data = LLAMA.data(STEPS * size * BATCH)
    assert "'model.embed_tokens.weight' is missing" in fail(*command_for(tmp_path, data, size), "--steps", 1)
    curve = oracle_on_ranks(LLAMA, model, optimizer, steps_of(LLAMA, size))
    assert_same_run(run_executable(tmp_path, data, size, STEPS, "--weights", tmp_path / "hub"), curve, model)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(BLOCK_ELEMENTS // 7 * 5 + 1, 7, padding_idx=3)
        self.blocks = nn.ModuleList(nn.Linear(7, 7) for _ in range(3))
        self.gain = nn.Parameter(torch.empty(()))
        self.register_buffer("offsets", torch.empty(7), persistent=False)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return (x * self.gain + self.offsets + self.table.weight[5]).sum(1, keepdim=True)


def awkward_init(module):
    if isinstance(module, nn.Linear):
        nn.init.trunc_normal_(module.weight, std=0.5, a=-0.6, b=0.6)
        module.bias.data = torch.rand(7)
    elif isinstance(module, nn.Embedding):
        module.reset_parameters()
    elif isinstance(module, Awkward):
        # These read what was put away long ago, and span the ranks' parts.
        module.table.weight.data.div_(module.table.weight.abs().max())
        nn.init.orthogonal_(module.blocks[0].weight)
        module.blocks[1].weight.mul_(module.blocks[2].weight.T)
        module.gain = nn.Parameter(module.table.weight[-1, -1] + 1)
        module.offsets = torch.arange(7.0)


def initialise_awkwardly(rank, _size, options):
    model, optimizer = on_meta(Awkward)()
    torch.manual_seed(rank)
    state = torch.get_rng_state()
    trainer = fsdpc.Trainer(
        model, optimizer, {"x": torch.ones(1, 7)}, lambda m, b: m(b["x"]).sum(), init=awkward_init, seed=9, **options
    )
    assert_identical(torch.get_rng_state(), state)
    assert_identical(model.offsets, torch.arange(7.0))
    return trainer.state_dict(rank0_only=True)


@pytest.fixture(scope="module")
def awkward_weights():
    model = Awkward()
    torch.manual_seed(9)
    with torch.no_grad():
        return model.apply(awkward_init).state_dict()


@pytest.mark.parametrize(
    ("size", "options"), [(1, {}), (2, {}), (3, {"layout": "per_param"}), (2, {"strategy": "shard_optimizer"})], ids=str
)
@pytest.mark.soak(but="per_param")
def test_init_gives_what_apply_gives_at_any_world_size(size, options, awkward_weights):
    assert_identical(run_ranks(size, initialise_awkwardly, options)[0], awkward_weights)


def test_an_export_gives_the_same(awkward_weights, tmp_path):
    fsdpc.export(
        *on_meta(Awkward)(), {"x": torch.ones(1, 7)}, tmp_path, lambda m, b: m(b["x"]).sum(), init=awkward_init, seed=9
    )
    assert_identical(load_file(tmp_path / "weights.safetensors"), dict(awkward_weights))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.mlir", "weights.safetensors"]


def train_from_own_initialiser(rank, size, name):
    case = zoo.ZOO[name]
    trainer, _ = train(rank, case, [], on_meta(case.make_model), init=True)
    start = trainer.state_dict()
    return (
        start,
        [(r.loss.item(), r.grad_norm.item()) for r in (trainer.step(step[rank]) for step in steps_of(case, size))],
        trainer.state_dict(),
    )


@pytest.mark.parametrize("name", ["qwen3", "switch"])
@pytest.mark.soak
def test_a_models_own_initialiser(name):
    starts = []
    for size in (2, 3):
        start, *actual = run_ranks(size, train_from_own_initialiser, name)[0]
        model, optimizer = zoo.ZOO[name].build()
        for key, tensor in model.state_dict().items():
            assert tensor.numel() < 100 or start[key].std().item() == pytest.approx(tensor.std().item(), rel=0.25), key
        model.load_state_dict(start)
        assert_same_run(actual, oracle_on_ranks(zoo.ZOO[name], model, optimizer, steps_of(zoo.ZOO[name], size)), model)
        starts.append(start)
    assert_identical(*starts)


def test_files_fill_the_base_and_init_the_adapter(tmp_path):
    base = LLAMA.build()[0]
    base.save_pretrained(tmp_path)
    config = peft.LoraConfig(r=3, target_modules=["q_proj"], modules_to_save=["lm_head"])
    trainer, _ = train(0, LLAMA, [], on_meta(lambda: peft.get_peft_model(llama(), config)), weights=tmp_path, init=True)
    torch.testing.assert_close(trainer.evaluate(LLAMA.data(BATCH)).loss, base(**LLAMA.data(BATCH)).loss)
    assert all(tensor.any() == ("lora_B" not in key) for key, tensor in trainer.state_dict(trainable_only=True).items())


def test_a_new_layer_does_not_take_the_weights_of_an_old_one_of_its_name(tmp_path):
    save_file({"norm.weight": torch.ones(1)}, tmp_path / "weights")
    model, optimizer = on_meta(
        lambda: nn.ModuleDict({"norm": nn.PReLU(), "head": nn.ModuleDict({"norm": nn.PReLU()})})
    )()
    with pytest.raises(fsdpc.CaptureError, match=r"without values 'head\.norm\.weight'"):
        fsdpc.Trainer(model, optimizer, MLP.data(1), lambda m, b: m.norm(b["x"]).sum(), weights=tmp_path / "weights")


def test_a_frozen_meta_model_has_files_of_its_own(tmp_path):
    teacher = LLAMA.build()[0]
    teacher.model.save_pretrained(tmp_path)
    blank = on_meta(llama)()[0].model
    model, batch = nn.Linear(40, 1), LLAMA.data(BATCH)
    expected = model(teacher.model(batch["input_ids"])[0]).square().mean()
    trainer = fsdpc.Trainer(
        model,
        adamw(model),
        batch,
        lambda m, b: m(blank(b["input_ids"])[0]).square().mean(),
        frozen={"teacher": blank},
        weights={"teacher": tmp_path},
    )
    torch.testing.assert_close(trainer.step(batch).loss, expected)


def train_with_values_on_rank_zero(rank, size):
    trainer, curve = train(rank, LLAMA, steps_of(LLAMA, size), on_meta(llama) if rank else None)
    return curve, trainer.state_dict()


def test_only_rank_zero_needs_values():
    model, optimizer = LLAMA.build()
    curve = oracle_on_ranks(LLAMA, model, optimizer, steps_of(LLAMA, 2))
    assert_same_run(run_ranks(2, train_with_values_on_rank_zero)[1], curve, model)


def refuse_what_has_no_values(rank, _size, folder):
    model, optimizer = on_meta(MLP.make_model)()

    def refused(error, message, **options):
        with pytest.raises(error, match=message):
            fsdpc.Trainer(model, optimizer, MLP.data(BATCH), MLP.loss_fn, **options)
        assert all(type(parameter) is nn.Parameter and parameter.is_meta for parameter in model.parameters())

    def only_linear(module):
        return module.reset_parameters() if isinstance(module, nn.Linear) else None

    def half_of_each(module):
        for parameter in module.parameters(recurse=False):
            parameter[: 5 if module is model[2] else None].fill_(1)

    def by_rank(module):
        for parameter in module.parameters(recurse=False):
            parameter.fill_(rank)

    refused(fsdpc.CaptureError, "no weights= or init= to give values to '0.weight'")
    refused(fsdpc.CaptureError, "without values '3.weight', '3.bias'$", init=only_linear)
    refused(fsdpc.CaptureError, "without values '2.weight', '2.bias'$", init=half_of_each)
    refused(fsdpc.CaptureError, "disagree on the values that init gives '0.weight'", init=by_rank)
    refused((ZeroDivisionError, fsdpc.CaptureError), "by zero", init=lambda module: by_rank(module) or 1 / rank)
    refused(fsdpc.CaptureError, "without values '5.bias'$", weights=folder / "short")
    refused(fsdpc.StateError, r"'5.bias' is F32 \[2\], but the model's is F32 \[1\]", weights=folder / "misshapen")
    refused(fsdpc.StateError, "does not put '0.bias' in a file of its own folder", weights=folder / "outside.json")
    refused(fsdpc.StateError, "disagree on the weights to load.*short", weights=folder / ("extra", "short")[rank])
    refused(fsdpc.StateError, "nowhere", weights=folder / "nowhere")
    refused(fsdpc.StateError, "has no model.safetensors", weights=folder)
    with warnings.catch_warnings(record=True) as heard:
        trainer = fsdpc.Trainer(model, optimizer, MLP.data(BATCH), MLP.loss_fn, weights=folder / "extra")
    assert any("no use for 'surplus'" in str(each.message) for each in heard) == (rank == 0)
    return trainer.state_dict()


def test_a_tensor_left_without_values_is_refused_by_name(tmp_path):
    weights = dict(MLP.build()[0].state_dict())
    save_file({key: tensor for key, tensor in weights.items() if key != "5.bias"}, tmp_path / "short")
    save_file({**weights, "5.bias": torch.ones(2)}, tmp_path / "misshapen")
    save_file({**weights, "surplus": torch.ones(2)}, tmp_path / "extra")
    (tmp_path / "outside.json").write_text(json.dumps({"weight_map": {"0.bias": f"../{tmp_path.name}/extra"}}))
    assert_identical(run_ranks(2, refuse_what_has_no_values, tmp_path)[1], weights)


def test_a_meta_tensor_that_nothing_can_fill_is_refused():
    class Unfilled(nn.Linear):
        def __init__(self):
            super().__init__(7, 1)
            self.register_buffer("table", torch.ones(1), persistent=False)
            self.plain = torch.ones(1)

    with pytest.raises(fsdpc.CaptureError, match="without values 'table'"):
        train(0, MLP, [], on_meta(Unfilled), init=True)
    model, optimizer = on_meta(Unfilled)()
    with pytest.raises(fsdpc.CaptureError, match=r"test_meta.py:\d+: uses a tensor .* on meta"):
        fsdpc.Trainer(model, optimizer, MLP.data(BATCH), lambda m, b: (m(b["x"]) * m.plain).sum(), init=True)


def peak_bytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


def measure_start(rank, _size, options):
    """The largest tensor alone is more than a rank's shard."""
    train(rank, MLP, [], on_meta(MLP.make_model), init=True)
    before = peak_bytes()
    model, optimizer = on_meta(
        lambda: nn.Sequential(nn.Embedding(1 << 16, 1 << 10), *(nn.Linear(1024, 1024) for _ in range(32)))
    )()
    trainer = fsdpc.Trainer(
        model, optimizer, {"x": torch.zeros(1, dtype=torch.int64)}, lambda m, b: m(b["x"]).sum(), **options
    )
    return (peak_bytes() - before) / sum(tensor.nbytes for tensor in trainer.sharded_state_dict().values())


def test_no_rank_holds_more_than_its_shard_and_a_few_blocks():
    assert max(run_ranks(3, measure_start, {"init": True})) < 1.5
