"""What capture keeps exactly, and what it refuses."""

import copy
import inspect
import re

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fsdpc
from models import BATCH, CASES, assert_same_curve, assert_same_weights, gpt2, numbers, oracle_step, tokens
from programs import compile_executable, read_curve, succeed


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3)


def mean_square(model, batch):
    return model(batch["x"]).square().mean()


def assert_trains_like_pytorch(model, batches, loss_fn=mean_square, **options):
    reference = copy.deepcopy(model)
    optimizer = adamw(reference)
    trainer = fsdpc.Trainer(model, adamw(model), batches[0], loss_fn, **options)
    expected = [oracle_step(reference, optimizer, loss_fn(reference, batch)) for batch in batches]
    assert_same_curve([numbers(trainer.step(batch)) for batch in batches], expected)
    assert_same_weights(trainer.state_dict(), reference.state_dict())


def batches_of(*shape, sizes=(5, 3, 1, 5)):
    return [{"x": torch.randn(size, *shape)} for size in sizes]


class Around(nn.Module):
    """Two linear layers, with a function of the model and the activations between them."""

    def __init__(self, function):
        super().__init__()
        self.first, self.last, self.function = nn.Linear(6, 6), nn.Linear(6, 6), function
        self.register_buffer("total", torch.zeros(6))
        self.register_buffer("table", torch.linspace(1, 2, 6), persistent=False)
        self.plain = torch.linspace(2, 3, 6)

    def forward(self, x):
        return self.last(self.function(self, self.first(x)))


def write_through_views(_, x):
    y = x * 2
    alias = y.t()
    y[:, 1:4].mul_(x[:, :3])
    y[:, 5] = 0.5
    alias += 1
    return y.relu_()


def scatter_in_place(_, x):
    out = torch.zeros_like(x)
    out.index_add_(1, torch.tensor([0, 0, 2, 5, 5, 1]), x)
    return out.masked_fill_(x < -0.5, 0.25).unsqueeze_(0).squeeze(0)


def update_buffer_in_place(model, x):
    model.total.mul_(0.5).add_(x.detach().mean(0))
    return x + model.total


def assign_buffer(model, x):
    before = model.total
    model.total = x.detach().sum(0) + before
    return x * before.cos()


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -2 * gradient


FUNCTIONS = {
    "write_through_views": write_through_views,
    "scatter_in_place": scatter_in_place,
    "update_buffer_in_place": update_buffer_in_place,
    "assign_buffer": assign_buffer,
    "constants": lambda model, x: x * model.table + model.plain * torch.tensor(0.5).item(),
    "shared_layer": lambda model, x: model.last(model.first(x)),
    "custom_gradient": lambda _, x: Reverse.apply(x),
    "checkpoint": lambda model, x: checkpoint(model.last, x.sin(), use_reentrant=False),
    "reentrant_checkpoint": lambda model, x: checkpoint(model.last, x.sin(), use_reentrant=True),
    "batch_size_in_arithmetic": lambda _, x: x.flip(0) / x.shape[0] + x[-1] + torch.arange(x.shape[0])[:, None],
    "several_results": lambda _, x: x.sort(1).values + x.max(1, keepdim=True)[0] + torch.cat(x.chunk(3, 1)[::-1], 1),
    "other_dtypes": lambda _, x: (x.double().cumsum(1) * (x > 0).long()).float() + x.argmax(1, keepdim=True),
    "infinity": lambda _, x: x.masked_fill(torch.arange(6) == 2, -torch.inf).softmax(1),
    "einsum": lambda _, x: (
        torch.einsum("bij,bkj->bik", x.view(-1, 2, 3), x.view(-1, 2, 3)).flatten(1).repeat(1, 2)[:, :6]
    ),
    "attention_3d": lambda _, x: F.scaled_dot_product_attention(*[x.view(-1, 3, 2)] * 3, is_causal=True).flatten(1),
}


class AddAuxiliaryLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, _loss):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient, torch.ones(())


def assign_data(model, x):
    y = x.detach() * 2
    y.data = y.sin()
    model.total.data = model.total * 0.5 + y.mean(0)
    return (x * y).tanh() + x.cos() * model.total


def cache_a_constant_and_keep_an_output(model, x):
    if getattr(model, "cache", None) is None:
        model.cache = torch.arange(6.0).cos()
    model.last_output = x * model.cache
    return model.last_output


def rotate(_, x):
    turns = torch.polar(torch.ones(3), torch.arange(3.0))
    return torch.view_as_real(torch.view_as_complex(x.view(-1, 3, 2)) * turns).flatten(1)


FUNCTIONS |= {
    "auxiliary_loss": lambda _, x: AddAuxiliaryLoss.apply(x, x.square().mean()),
    "assign_data": assign_data,
    "leftovers": cache_a_constant_and_keep_an_output,
    "complex_numbers": rotate,
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_keeps_the_meaning_of(name):
    assert_trains_like_pytorch(Around(FUNCTIONS[name]), batches_of(6))


def test_convolution_and_batch_norm_with_its_running_statistics():
    model = nn.Sequential(
        nn.Conv2d(3, 5, 3, bias=False),
        nn.BatchNorm2d(5),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(20, 2),
    )
    assert_trains_like_pytorch(model, batches_of(3, 7, 7))


@pytest.mark.parametrize("frozen", ["1.weight", "1.bias", "2.weight"])
@pytest.mark.soak(but="1.bias")
def test_a_frozen_parameter_that_shares_a_backward_operator(frozen, tmp_path):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 16, 1), nn.Conv2d(16, 16, 3), nn.GroupNorm(2, 16))
        model.get_parameter(frozen).requires_grad_(False)
        return model

    assert_trains_like_pytorch(build(), batches_of(3, 9, 9))
    # An export holds the frozen gradient too, and the compiler drops it.
    model, batch = build(), batches_of(3, 9, 9)[0]
    fsdpc.export(model, adamw(model), batch, tmp_path, mean_square)
    save_file(batch, tmp_path / "data")
    inputs = "--weights", tmp_path / "weights.safetensors", "--data", tmp_path / "data"
    succeed(compile_executable(tmp_path, 1), *inputs, "--steps", 1, "--metrics", tmp_path / "m")
    assert_same_curve(read_curve(tmp_path / "m"), [oracle_step(model, adamw(model), mean_square(model, batch))])


def test_pytorchs_own_transformer_layer():
    layer = nn.TransformerEncoderLayer(6, 2, 11, dropout=0, batch_first=True)
    assert_trains_like_pytorch(nn.Sequential(layer, nn.Linear(6, 1)), batches_of(4, 6))


def test_unused_scalar_and_empty_parameters_and_gradient_hooks():
    model = Around(lambda model, x: x * model.scale + model.empty.sum())
    model.scale, model.empty = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.empty(0, 3))
    model.unused = nn.Parameter(torch.ones(3))

    def loss_fn(model, batch):
        if not model.scale._backward_hooks:
            model.scale.register_hook(lambda gradient: (gradient * 7).clamp(-0.01, 0.01))
        return mean_square(model, batch)

    assert_trains_like_pytorch(model, batches_of(6), loss_fn)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.soak(but="gpt2")
def test_padded_batches_of_every_shape_run_in_one_program(name):
    batches = []
    for samples, length in [(2, 9), (3, 20), (1, 2), (1, 20), (3, 5)]:
        batch = tokens(samples, length)
        batch["attention_mask"] = (torch.arange(length) < torch.randint(2, length + 1, (samples, 1))).long()
        batch["labels"][batch["attention_mask"] == 0] = -100
        batches.append(batch)
    bounds = dict.fromkeys(batches[0], (3, 20))
    assert_trains_like_pytorch(CASES[name].build()[0], batches, CASES[name].loss, max_shapes=bounds)


def test_a_models_own_checkpointing_recomputes_the_same_dropout():
    batch = tokens(BATCH)
    outcomes = []
    for recompute in (False, True):
        torch.manual_seed(0)
        model = gpt2(dropout=0.2, use_cache=False)
        for block in model.transformer.h if recompute else []:
            block.forward = lambda *a, _run=block.forward, **k: checkpoint(_run, *a, use_reentrant=False, **k)
        trainer = fsdpc.Trainer(model, adamw(model), batch)
        outcomes.append([numbers(trainer.step(batch)) for _ in range(3)])
    assert_same_curve(*outcomes)


def test_a_branch_on_the_batch_size_is_never_taken_wrongly():
    model = Around(lambda _, x: x * 2 if x.shape[0] < 3 else x.sin())
    trainer = fsdpc.Trainer(model, adamw(model), batches_of(6)[0], mean_square)
    trainer.step({"x": torch.randn(3, 6)})
    with pytest.raises(fsdpc.StepError, match=r"must be from 3 to 5: the code at .*test_capture.py:\d+"):
        trainer.step({"x": torch.randn(2, 6)})


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x: x * len(x),
        lambda _, x: x.view(len(x), 6),
        lambda _, x: x.detach() if x.shape[0] == 1 else x,
        lambda _, x: (x[:, :3] if x.shape[0] == 1 else x[:, 3:]).repeat(1, 2),
    ],
)
@pytest.mark.filterwarnings("ignore:dimension 0 of 'x' must always be 3")
def test_a_size_that_the_trace_does_not_cover_is_refused(function):
    model = Around(function)
    trainer = fsdpc.Trainer(model, adamw(model), {"x": torch.randn(3, 6)}, mean_square)
    with pytest.raises(fsdpc.StepError, match=r"test_capture.py:\d+"):
        trainer.step({"x": torch.randn(1, 6)})


def test_a_shifted_loss_lets_both_dimensions_vary():
    def loss_fn(model, batch):
        return F.cross_entropy(model(batch["x"])[:, :-1].reshape(-1, 8), batch["x"][:, 1:].reshape(-1))

    batches = [{"x": torch.randint(8, shape)} for shape in [(4, 6), (3, 5), (1, 7), (6, 2)]]
    assert_trains_like_pytorch(nn.Embedding(8, 8), batches, loss_fn, max_shapes={"x": (6, 7)})


def test_the_loss_sees_the_models_own_flags_and_parameters():
    model = Around(lambda _, x: x.sigmoid().add_(1))
    model.first.requires_grad_(False)
    model.held = [model.last.bias]

    def loss_fn(model, batch):
        penalty = sum(p.square().sum() for p in model.parameters() if p.requires_grad)
        return mean_square(model, batch) + penalty + model.held[0].sum()

    assert_trains_like_pytorch(model, batches_of(6), loss_fn)


def test_a_mean_is_weighted_by_the_key_that_has_the_samples():
    def loss_fn(model, batch):
        return (model(batch["x"]) * batch["scale"]).square().mean()

    model, x, scale = nn.Linear(6, 6), torch.randn(6, 6), torch.rand(1, 6)
    expected = loss_fn(model, {"x": x, "scale": scale})
    batches = [{"scale": scale, "x": part} for part in x.split(5)]
    torch.testing.assert_close(fsdpc.Trainer(model, adamw(model), batches[0], loss_fn).step(batches).loss, expected)


def test_a_gradient_penalty_through_attention_needs_pytorchs_math_backend():
    def penalty(model, batch):
        x = model(batch["x"])
        attended = F.scaled_dot_product_attention(*[x.view(-1, 1, 3, 2)] * 3).square().sum()
        return torch.autograd.grad(attended, x, create_graph=True)[0].square().mean()

    with pytest.raises(fsdpc.CaptureError, match="no second derivative"):
        assert_trains_like_pytorch(nn.Linear(6, 6), batches_of(6), penalty)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_trains_like_pytorch(nn.Linear(6, 6), batches_of(6), penalty)


def test_attention_whose_additive_mask_covers_a_whole_row():
    mask = torch.zeros(3, 3).index_fill(0, torch.tensor(1), torch.finfo().min)

    def attend(_, x):
        x = x.view(-1, 1, 3, 2)
        # PyTorch's own fast kernel gets this row's gradient wrong, so the oracle spells it out.
        if type(x) is torch.Tensor:
            return ((x @ x.mT / 2**0.5 + mask).softmax(-1) @ x).flatten(1)
        return F.scaled_dot_product_attention(x, x, x, mask).flatten(1)

    assert_trains_like_pytorch(Around(attend), batches_of(6))


@torch.library.custom_op("fsdpc_test::double", mutates_args=())
def python_operator(x: torch.Tensor) -> torch.Tensor:
    return x * 2


def replace_attribute(model, x):
    model.plain = model.plain + 1
    return x * model.plain


def remember_in_an_attribute(model, x):
    before, model.memory = getattr(model, "memory", None), x.detach()
    return x if before is None else x + before


def remember_in_a_list(model, x):
    model.history.append(x.detach())
    return x + model.history[0]


def assign_parameter(model, x):
    model.last.bias = nn.Parameter(x.detach().mean(0))
    return x


def assign_parameter_data(model, x):
    model.last.weight.data = model.last.weight.data.clamp(min=0)
    return x


def call_backward(_, x):
    x.sum().backward(retain_graph=True)
    return x


OUTSIDER = nn.Parameter(torch.ones(6))
REFUSED = {
    "as a plain number": lambda _, x: x * sum(range(x.argmax())),
    "register_fake": lambda _, x: python_operator(x),
    "writes the parameter 'last.bias' in place": lambda model, x: x + model.last.bias.data.clamp_(min=0),
    "writes a tensor that is not part of the model": lambda model, x: x + model.plain.add_(1),
    "not registered in the model": lambda _, x: x * OUTSIDER,
    "cannot be captured: .*numpy": lambda _, x: torch.from_numpy(x.detach().numpy()),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_refuses_with_the_file_and_line(reason, tmp_path):
    model = Around(REFUSED[reason])
    before = copy.deepcopy(model.state_dict())
    line = inspect.getsourcelines(REFUSED[reason])[1]
    with pytest.raises(fsdpc.CaptureError, match=rf"{re.escape(__file__)}:{line}: .*{reason}"):
        fsdpc.export(model, adamw(model), batches_of(6)[0], tmp_path / "out", mean_square)
    assert not (tmp_path / "out").exists()
    assert_same_weights(model.state_dict(), before)
    assert torch.equal(model.plain, torch.linspace(2, 3, 6))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (replace_attribute, "carries state to the next one in 'plain'"),
        (remember_in_an_attribute, "carries state to the next one in 'memory'"),
        (remember_in_a_list, "carries state to the next one in 'history'"),
        (assign_parameter, "assigns the parameter 'last.bias'"),
        (assign_parameter_data, "assigns 'last.weight.data'"),
        (lambda model, x: x + model.alias, "an alias of 'last.bias'"),
        (call_backward, "calls backward"),
    ],
)
def test_refuses_state_that_a_program_would_lose(function, message, tmp_path):
    model = Around(function)
    model.history, model.alias = [], model.last.bias.detach()
    with pytest.raises(fsdpc.CaptureError, match=message):
        fsdpc.export(model, adamw(model), batches_of(6)[0], tmp_path, mean_square)
    assert model.history == []
    assert not hasattr(model, "memory")


@pytest.mark.parametrize(
    ("make_optimizer", "message"),
    [
        (lambda model: torch.optim.LBFGS(model.parameters()), "LBFGS needs a closure"),
        (lambda model: torch.optim.AdamW(model.parameters(), differentiable=True), "differentiable=True"),
        (lambda model: torch.optim.AdamW([OUTSIDER]), "not a parameter of the model"),
        (lambda model: [adamw(model), adamw(model)], "'weight' is in two optimizer groups"),
    ],
)
def test_refuses_by_name(make_optimizer, message, tmp_path):
    model = nn.Linear(6, 6)
    with pytest.raises(fsdpc.CaptureError, match=message):
        fsdpc.export(model, make_optimizer(model), batches_of(6)[0], tmp_path, mean_square)


def test_names_stay_text():
    name = 'a"} mesh\\ ranks\n%0 é $(x)'
    model = nn.ModuleDict({name: nn.ModuleList([nn.Linear(6, 2)])})
    batches = [{name: batch["x"]} for batch in batches_of(6)]
    assert_trains_like_pytorch(model, batches, lambda model, batch: model[name][0](batch[name]).square().mean())


def test_export_records_origins_and_leaves_the_model_and_the_generator_alone(tmp_path):
    model, batch = gpt2(dropout=0.1), tokens(BATCH)
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    fsdpc.export(model, adamw(model), batch, tmp_path, precision="fp32")
    assert torch.equal(torch.get_rng_state(), generator)
    assert_same_weights(model.state_dict(), before)

    text = (tmp_path / "model.mlir").read_text()
    assert 'fsdp.parameter @"transformer.wte.weight" : f32[101, 35] also ["lm_head.weight"]' in text
    alias = re.search(r'"fsdpc.attention_backward".*loc\((#loc\d+)\)', text)[1]
    assert f'{alias} = loc("transformer.h.2.attn"("transformers/integrations/sdpa_attention.py":' in text
