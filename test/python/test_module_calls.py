"""What `fully_shard` compiles, how often, and what it refuses."""

import copy
import gc
import re
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import fsdpc
import models
import zoo
from drop_in import WIDTH, Block, Net, counting, gradients_of, ids_of, run_in_group, shard_blocks
from fsdp2_scripts import Checkpointed
from fsdpc._capture.calls.bounds import narrowest, widened
from fsdpc._frontends.in_place_of_ddp import ShardedModel
from fsdpc._native.calls import Run
from fsdpc._sharded.deferred import Deferred


def sharded_llama(**options):
    model = models.llama(layers=1, **options)
    return shard_blocks(fsdpc, model, model.model.layers)


def read_outputs(rank, size):
    model, ids = sharded_llama(), ids_of(0, rank, vocabulary=models.VOCABULARY)
    written = []
    compile_library = fsdpc._compile.call_programs.compile_library
    fsdpc._compile.call_programs.compile_library = lambda *given: written.append(compile_library(*given)) or written[-1]

    def step():
        output = model(ids, labels=ids)
        output.loss.backward()
        return output.logits, b"fsdpc.linear_cross_entropy" in written[-1].read_bytes()

    step()
    logits, is_fused = step()
    assert type(logits) is Deferred
    assert logits.shape == (3, 6, models.VOCABULARY)
    assert is_fused
    assert len(written) == 1
    expected = model(ids).logits.detach()
    # They are those of the forward, whatever has happened to the weights, and one rank can read them by itself.
    with torch.no_grad():
        model.lm_head.weight.zero_()
    if rank == 0:
        torch.testing.assert_close(logits.detach(), expected)
    logits, is_fused = step()
    assert type(logits) is torch.Tensor
    assert not is_fused


def test_unread_logits_are_not_computed_and_the_loss_stays_fused(tmp_path):
    run_in_group(2, tmp_path, read_outputs)


def vary_lengths(rank, size):
    model = shard_blocks(fsdpc, Net())
    lengths = torch.randint(1, 300, (40,), generator=torch.Generator().manual_seed(rank)).sort().values
    with counting() as counts:
        for step, length in enumerate(lengths.tolist()):
            model(ids_of(step, rank, length, samples=1 if step == 39 else 3)).sum().backward()
    assert (counts["forwards"], counts.warnings) == (40, []), (counts, counts.warnings)
    assert counts["traces"] <= 5, counts


def test_lengths_that_keep_growing_compile_a_few_times(tmp_path):
    run_in_group(2, tmp_path, vary_lengths)


class Tempered(Net):
    def forward(self, ids, temperature, counts=()):
        return super().forward(ids) / temperature + sum(counts)


def vary_arguments(rank, size):
    torch.manual_seed(0)
    oracle = Tempered()
    model, ids = shard_blocks(fsdpc, copy.deepcopy(oracle)), ids_of(0, rank)
    with counting() as counts, torch.no_grad():
        for step in range(6):
            torch.testing.assert_close(model(ids, 1.0 + step * rank), oracle(ids, 1.0 + step * rank))
    assert (counts["forwards"], counts["traces"], counts.warnings) == (6, 2, []), (counts, counts.warnings)
    with counting() as counts, torch.no_grad():
        for step in range(12):
            torch.testing.assert_close(model(ids, 1.0, [step]), oracle(ids, 1.0, [step]))
    assert ["again and again" in each for each in counts.warnings] == [True], counts.warnings
    assert counts["traces"] <= 10, counts


def test_a_number_that_varies_becomes_an_input_and_other_changes_stop_compiling(tmp_path):
    run_in_group(2, tmp_path, vary_arguments)


def test_bounds():
    def highs(earlier, present):
        return [bounds.highs for bounds in (*widened(earlier, present), narrowest(present))]

    assert highs([], [[[4, 100]], [[4, 100]]]) == [[]]
    assert highs([], [[[4, 100], [4, 100]], [[4, 90], [4, 90]]]) == [[256], [128], [100], [100]]
    assert highs([[[4, 100]]], [[[3, 100]]]) == [[4], []]


def refuse(rank, size):
    def fails(kind, text, call, *arguments, **options):
        with pytest.raises(kind, match=re.escape(text)):
            call(*arguments, **options)

    ids, shard = ids_of(0, rank), fsdpc.fully_shard
    fails(TypeError, "there is no option 'memory_budget'", shard, Net(), memory_budget=1)
    fails(ValueError, "a ModuleList has no forward", shard, Net().layers)
    fails(ValueError, "this Net is sharded already", shard, shard(Net()))
    fails(ValueError, "a 1-D or 2-D mesh", shard, Net(), mesh=init_device_mesh("cpu", (1, 1, size)))
    fails(TypeError, "cannot be copied", copy.deepcopy, shard(Net()))
    fails(NotImplementedError, "fsdpc has no set_all_reduce_hook", shard(Net()).set_all_reduce_hook, print)
    with torch.device("meta"):
        model = shard(Net())
    fails(fsdpc.CaptureError, "'embedding.weight' is on meta, but the mesh on cpu; call model.to_empty", model, ids)
    model = shard(Net())
    model.head.bias = nn.Parameter(torch.zeros(37))
    fails(fsdpc.CaptureError, "'head.bias' was removed, or replaced by one that is not sharded", model, ids)
    model = shard(Net())
    model.layers.append(Block())
    fails(fsdpc.CaptureError, "weight' was added after fully_shard", model, ids)
    fails(fsdpc.Error, "the sharded parameters", shard(nn.Linear(2, 3 + rank)), torch.ones(2))

    model = shard(Block())
    model.unshard()
    stale = model.up.weight
    model.reshard()
    fails(RuntimeError, "this whole parameter has been resharded", stale.sum)

    model, x = shard(Block()), torch.ones(WIDTH, requires_grad=True)
    fails(fsdpc.StepError, "shard with compile=False", torch.autograd.grad, model(x).sum(), x, create_graph=True)
    calls = model._get_fsdp_state().tree.calls
    fails(fsdpc.StepError, "has no program", calls.forward, Run(99), None, {}, {})
    fails(
        fsdpc.StepError,
        "is float32[3], but must have 1 elements",
        calls.forward,
        Run(0),
        None,
        {"0": x[0]},
        {"y": x[:3]},
    )
    fails(fsdpc.StepError, "the saved tensors take", calls.forward, Run(1), None, {"0": x}, {"y": x})
    fails(fsdpc.Error, "no collective number 5", calls.wait, 5)


def test_refusals(tmp_path):
    run_in_group(2, tmp_path, refuse)


class Reversal(nn.Module):
    strength = 1.0

    def forward(self, x):
        x = x.clone()
        x.register_hook(lambda gradient: -self.strength * gradient)
        return x, x.tanh()


def refuse_backward(rank, size):
    model, x = fsdpc.fully_shard(nn.Sequential(Block(), Reversal())), torch.ones(WIDTH)
    model[1].strength = 2.0
    loss = model(x)[1].sum()
    model[1].strength = 3.0
    with pytest.raises(fsdpc.StepError, match=r"backward reads '1\.strength', which has changed since forward"):
        loss.backward()
    inner, outer = model(x)
    inner.retain_grad()
    with pytest.raises(fsdpc.StepError, match=r"retain_grad\(\) on an output would miss the gradient"):
        outer.sum().backward()


def test_what_a_compiled_backward_would_miss_is_refused(tmp_path):
    run_in_group(1, tmp_path, refuse_backward)


class Copying(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.GRU(WIDTH, 3)

    def forward(self, x):
        return self.layer(x + copy.deepcopy(x))[0]


def copy_tensors(rank, size):
    oracle, x = Copying(), torch.randn(2, WIDTH)
    with counting() as counts:
        torch.testing.assert_close(fsdpc.fully_shard(copy.deepcopy(oracle))(x), oracle(x))
    gc.collect()
    assert counts["forwards"] == 1, counts.warnings


def test_a_recurrent_layer_and_a_deep_copy_compile(tmp_path):
    run_in_group(1, tmp_path, copy_tensors)


def penalise_gradient(rank, size):
    torch.manual_seed(0)
    oracle = nn.Sequential(Block(), Block())
    model = copy.deepcopy(oracle)
    shard_blocks(fsdpc, model, model, compile=False)
    for each in (model, oracle):
        x = torch.linspace(-1, 1, WIDTH, requires_grad=True)
        torch.autograd.grad(each(x).square().sum(), x, create_graph=True)[0].square().sum().backward()
    torch.testing.assert_close(gradients_of(model), gradients_of(oracle))


def test_a_second_derivative_without_compiling(tmp_path):
    run_in_group(2, tmp_path, penalise_gradient)


def convert(rank, size):
    torch.manual_seed(0)
    oracle, ids = Net(), ids_of(0, 0)
    model = shard_blocks(fsdpc, copy.deepcopy(oracle))
    for each in (model, oracle):
        each.head.bias.register_hook(lambda gradient: gradient * 3)
        each(ids).sum().backward()
        each.double()(ids).square().sum().backward()
    torch.testing.assert_close(gradients_of(model), gradients_of(oracle), rtol=1e-5, atol=1e-4)


def test_hooks_and_a_change_of_dtype_after_the_first_step(tmp_path):
    run_in_group(2, tmp_path, convert)


def free(rank, size):
    model, trees = Net(), []
    sharded = ShardedModel(model, torch.device("cpu"), {"compile": False})
    other = shard_blocks(fsdpc, Net())
    for each in (model, other):
        each(ids_of(0, rank)).sum().backward()
        trees.append(weakref.ref(each._get_fsdp_state().tree.calls.trainer))
    del each, other
    sharded.unshard_for_good()
    assert [tree() for tree in trees] == [None, None]
    assert type(model) is Net
    assert torch.equal(copy.deepcopy(model)(ids_of(0, rank)), model(ids_of(0, rank)))


def test_the_runtime_is_freed_with_its_model(tmp_path):
    run_in_group(2, tmp_path, free)


def train_from_the_zoo(rank, size, name):
    case = zoo.ZOO[name]
    (model, _), (oracle, _), data = case.build(), case.build(), case.data(2 * size)
    ShardedModel(model, torch.device("cpu"), {})
    # A first call in which the model settles something in its configuration runs in PyTorch.
    case.loss(model, models.rows(data, 0, 2))
    with counting() as counts:
        case.loss(model, models.rows(data, 2 * rank, 2)).backward()
    for other in range(size):
        (case.loss(oracle, models.rows(data, 2 * other, 2)) / size).backward()
    torch.testing.assert_close(gradients_of(model), gradients_of(oracle), rtol=1e-4, atol=2e-5)
    return counts["forwards"], counts.warnings


@pytest.mark.soak(but="^(t5|resnet|mixtral)$")
@pytest.mark.parametrize("name", zoo.ZOO)
def test_real_models_compile_whole(name, tmp_path):
    assert run_in_group(3, tmp_path, train_from_the_zoo, name)[0] == (1, [])


def collect_garbage_at_different_times(rank, size):
    model = shard_blocks(fsdpc, Net([Checkpointed(True) for _ in range(3)]))
    gc.set_threshold((0, 10, 100)[rank])
    with counting() as counts:
        model(ids_of(0, rank)).sum().backward()
    return counts["forwards"], counts.warnings


def test_ranks_trace_alike_whenever_they_collect_garbage(tmp_path):
    assert run_in_group(3, tmp_path, collect_garbage_at_different_times) == [(1, [])] * 3
