"""Scripts as people write them for FSDP2. `api` is the module that they import `fully_shard` from.

Each returns what has to be the same under both.
"""

import functools

import torch
import torch.distributed.checkpoint as dcp
from torch import distributed, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import models
from drop_in import WIDTH, Block, Net, gradients_of, ids_of, shard_blocks, token_loss, weights_of, whole


def train(model, rank, optimizer=None, steps=range(3)):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
    losses = []
    for step in steps:
        ids = ids_of(step, rank)
        losses.append(token_loss(model(ids), ids))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return {"losses": torch.stack(losses).detach(), **weights_of(model)}


def tutorial(api, rank, size, folder):
    with torch.device("meta"):
        model = Net()
    shard_blocks(api, model)
    assert isinstance(model, Net)
    assert isinstance(model, api.FSDPModule)
    assert isinstance(model.layers[0], api.FSDPModule)
    model.to_empty(device="cpu")
    for parameter in model.parameters():
        assert isinstance(parameter, DTensor)
        assert parameter.placements == (Shard(0),)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    first = Net().state_dict()
    set_model_state_dict(model, first if rank == 0 else {}, options=options)
    model.layers[0].set_modules_to_forward_prefetch([model.layers[1]])
    model.layers[1].set_modules_to_backward_prefetch([model.layers[0]])
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, eps=1e-3)
    numbers = []
    for step in range(3):
        model.unshard()
        loss = model(ids_of(step, rank)).square().mean()
        loss.backward()
        numbers += [loss.detach(), whole(nn.utils.clip_grad_norm_(model.parameters(), max_norm=0.5))]
        optimizer.step()
        optimizer.zero_grad()
    return {"numbers": numbers, **get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))}


def root_alone(api, rank, size, folder):
    return train(api.fully_shard(Net()), rank)


def blocks_alone(api, rank, size, folder):
    model = Net()
    for module in (model.embedding, *model.layers, model.head):
        api.fully_shard(module)
    return train(model, rank)


def modules_in_a_list(api, rank, size, folder):
    model = Net()
    model.head.weight = model.embedding.weight
    api.fully_shard([model.embedding, model.head])
    return train(shard_blocks(api, model), rank)


def meshes(api, rank, size, folder):
    shapes = [(size,), (1, size), (size, 1)] if size < 4 else [(2, size // 2)]
    results = {}
    for shape in shapes:
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
        model = shard_blocks(api, Net(), mesh=mesh)
        for step in range(2):
            model(ids_of(step, rank)).square().mean().backward()
        results[str(shape)] = [gradients_of(model), train(model, rank)]
    return results


def part_of_the_ranks(api, rank, size, folder):
    mesh = init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("shard", "apart"))["shard"]
    return train(shard_blocks(api, Net(), mesh=mesh), rank)


def mixed_precision(api, rank, size, folder):
    model = Net()
    for block in model.layers:
        api.fully_shard(block, mp_policy=api.MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    api.fully_shard(model, mp_policy=api.MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32))
    logits = model(ids_of(0, rank))
    assert logits.dtype == torch.float32
    logits.square().mean().backward()
    assert all(p.dtype == p.grad.dtype == torch.float32 for p in model.parameters())
    return [gradients_of(model), train(model, rank)]


def bfloat16_blocks_in_a_float32_root(api, rank, size, folder):
    model = Net()
    for block in model.layers:
        api.fully_shard(block, mp_policy=api.MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float32))
    return train(api.fully_shard(model), rank)


def bfloat16_weights(api, rank, size, folder):
    model = shard_blocks(api, Net().bfloat16())
    for step in range(2):
        model(ids_of(step, rank)).square().mean().backward()
    return [gradients_of(model), train(model, rank)]


def bfloat16_autocast(api, rank, size, folder):
    model = shard_blocks(api, Net())
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(ids_of(0, rank))
    logits.float().square().mean().backward()
    return [logits, gradients_of(model)]


def resharding(api, rank, size, folder):
    results = [train(shard_blocks(api, Net(), reshard_after_forward=choice), rank) for choice in (True, False, 1)]
    model = shard_blocks(api, Net())
    model.set_reshard_after_forward(False)
    model.set_reshard_after_backward(True)
    return [*results, train(model, rank)]


def ignored_parameters(api, rank, size, folder):
    model = Net()
    ignored = {model.layers[0].up.weight, model.head.bias}
    shard_blocks(api, model, ignored_params=ignored)
    assert type(model.head.bias) is nn.Parameter
    return train(model, rank, torch.optim.SGD(model.parameters(), lr=0.1, foreach=False))


def frozen_parameters(api, rank, size, folder):
    model = Net()
    model.embedding.requires_grad_(False)
    model.layers[0].requires_grad_(False)
    shard_blocks(api, model)
    first = train(model, rank)
    model.layers[0].requires_grad_(True)
    return [first, train(model, rank)]


def accumulation(api, rank, size, folder):
    model, seen = shard_blocks(api, Net()), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(9):
        model.set_requires_gradient_sync(step % 3 == 2)
        model.set_is_last_backward(step % 3 == 2)
        model(ids_of(step, rank)).square().mean().backward()
        model.reshard()
        seen.append(gradients_of(model))
        if step % 3 == 2:
            optimizer.step()
            optimizer.zero_grad(set_to_none=step < 3)
    return [seen, weights_of(model)]


def other_methods(api, rank, size, folder):
    model = shard_blocks(api, Net())
    model.layers[0].set_gradient_divide_factor(7.0)
    model.layers[0].set_force_sum_reduction_for_comms(True)
    results = train(model, rank)
    model.layers[1].unshard(async_op=True).wait()
    assert type(model.layers[1].up.weight) is nn.Parameter
    assert isinstance(model.layers[0].up.weight, DTensor)
    results["unsharded"] = model.layers[1].up.weight.detach().clone()
    model.layers[1].reshard()
    assert isinstance(model.layers[1].up.weight, DTensor)
    api.register_fsdp_forward_method(model, "features")
    model.features(ids_of(5, rank)).square().mean().backward()
    return [results, gradients_of(model)]


def head_outside_forward(api, rank, size, folder):
    class Headless(Net):
        forward = Net.features

    model, ids = shard_blocks(api, Headless()), ids_of(0, rank)
    chunks = zip(model(ids).chunk(2, 1), ids.chunk(2, 1), strict=True)
    sum(token_loss(model.head(hidden), labels) for hidden, labels in chunks).backward()
    return gradients_of(model)


def edited_gradients(api, rank, size, folder):
    model, hooked = shard_blocks(api, Net()), []
    model.head.bias.register_post_accumulate_grad_hook(lambda p: hooked.append(p.grad.to_local().clone()))
    model(ids_of(0, rank)).square().mean().backward()
    kept = [p.grad for p in model.parameters()], model.head.weight.grad.to_local().flatten()
    model.zero_grad()
    model(ids_of(1, rank)).square().mean().backward()
    model.head.weight.grad.mul_(3)
    model.head.bias.grad = torch.ones_like(model.head.bias)
    model.embedding.weight.grad = None
    model(ids_of(2, rank)).square().mean().backward()
    return [list(map(whole, kept[0])), kept[1], hooked, gradients_of(model)]


def optimizers(api, rank, size, folder):
    kinds = [
        functools.partial(torch.optim.AdamW, lr=1e-2, eps=1e-3, fused=True),
        functools.partial(torch.optim.RMSprop, lr=1e-3, eps=1e-3, foreach=True),
    ]
    return [train(model := shard_blocks(api, Net()), rank, kind(model.parameters())) for kind in kinds]


class Checkpointed(Block):
    def __init__(self, is_reentrant):
        super().__init__()
        self.is_reentrant = is_reentrant

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=self.is_reentrant)


def activation_checkpointing(api, rank, size, folder):
    blocks = [checkpoint_wrapper(Block()), Checkpointed(False), Checkpointed(True)]
    return train(shard_blocks(api, Net(blocks)), rank)


def checkpoint_around_the_model(api, rank, size, folder):
    model = shard_blocks(api, Net())
    checkpoint(lambda ids: model(ids).tanh(), ids_of(0, rank), use_reentrant=False).square().mean().backward()
    return gradients_of(model)


def compiled_blocks(api, rank, size, folder):
    model = Net([Block(), torch.compile(Block(), backend="aot_eager"), Block()])
    model.layers[0].compile(backend="aot_eager")
    shard_blocks(api, model)
    model.layers[2].compile(backend="aot_eager")
    return train(model, rank)


def compiled_root(api, rank, size, folder):
    return train(torch.compile(shard_blocks(api, Net()), backend="aot_eager"), rank)


def state_dicts(api, rank, size, folder):
    model = shard_blocks(api, Net())
    early = model.state_dict()
    train(model, rank)
    other = shard_blocks(api, Net())
    train(other, rank, steps=[7])
    other.load_state_dict(early)
    assigned = shard_blocks(api, Net())
    assigned.load_state_dict({key: value.clone() for key, value in early.items()}, assign=True)
    return [{key: whole(value) for key, value in early.items()}, train(other, rank), train(assigned, rank)]


def distributed_checkpoint(api, rank, size, folder):
    """Both read what FSDP2, which runs first, has written."""

    def job():
        model = shard_blocks(api, Net())
        return model, torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3)

    model, optimizer = job()
    train(model, rank, optimizer)
    dcp.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=folder / api.__name__)
    results = []
    for writer in ("torch.distributed.fsdp", api.__name__):
        model, optimizer = job()
        state = dict(enumerate(get_state_dict(model, optimizer)))
        dcp.load(state, checkpoint_id=folder / writer)
        set_state_dict(model, optimizer, model_state_dict=state[0], optim_state_dict=state[1])
        results.append(train(model, rank, optimizer, steps=[3, 4]))
    return results


def several_forwards(api, rank, size, folder):
    model = shard_blocks(api, Net([Block(), nn.Sequential(Block(), nn.BatchNorm1d(6))]))
    first = model(ids_of(0, rank))
    with torch.no_grad():
        between = model(ids_of(1, rank))
    second = model(ids_of(2, rank))
    model.eval()
    with torch.inference_mode():
        evaluated = model(ids_of(3, rank))
    never_trained = model(ids_of(4, rank))
    model.train()
    (first * between + second.tanh()).mean().backward()
    return [evaluated, never_trained, gradients_of(model), weights_of(model)]


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Block(), Block()])
        self.left, self.right = nn.Linear(WIDTH, 4), nn.Linear(WIDTH, 5)

    def forward(self, x, scale):
        hidden = self.layers[1](self.layers[0](x * scale))
        right = self.right(hidden)
        # Its derivative is infinite, which matters only if it is used.
        root = (hidden - hidden.detach()).sqrt()
        return {"left": self.left(hidden), "more": (right, right.argmax(1), hidden), "size": x.shape[0], "root": root}


def any_output(api, rank, size, folder):
    model, seen = shard_blocks(api, Forked()), []
    losses = [lambda out: out["left"], lambda out: out["more"][0], lambda out: out["more"][2] * out["left"].sum()]
    for step, loss in enumerate([*losses, *losses]):
        x = torch.randn(3, WIDTH, generator=torch.Generator().manual_seed(rank + step), requires_grad=True)
        out = model(x, scale=1 + step / 4)
        loss(out).square().mean().backward()
        seen.append([x.grad, out["more"][:2], out["size"], gradients_of(model)])
        model.zero_grad()
    return seen


def two_backwards(api, rank, size, folder):
    model = shard_blocks(api, Forked())
    x = torch.randn(3, WIDTH, generator=torch.Generator().manual_seed(rank), requires_grad=True)
    out = model(x, 2)
    (of_input,) = torch.autograd.grad(out["left"].sum(), x, retain_graph=True)
    untouched = gradients_of(model)
    out["left"].square().mean().backward(retain_graph=True)
    out["more"][0].square().mean().backward()
    return [of_input, untouched, x.grad, gradients_of(model)]


class Aliasing(Net):
    def forward(self, ids, x):
        hidden = self.features(ids) * x
        return hidden, hidden[:, 0], x[1:]


def aliased_outputs(api, rank, size, folder):
    model, x = shard_blocks(api, Aliasing()), torch.ones(6, WIDTH)
    hidden, first, rest = model(ids_of(0, rank), x)
    hidden.mul_(3)
    first.square().mean().backward()
    x += 1
    return [first, rest, gradients_of(model)]


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def edited_inputs_and_outputs(api, rank, size, folder):
    model, x = shard_blocks(api, Forked()), torch.randn(3, WIDTH, generator=torch.Generator().manual_seed(rank))
    right = model(x, 2)["more"][0]
    x.numpy()[:] = 0
    Doubled.apply(right.div_(3)).square().mean().backward()
    return gradients_of(model)


def penalty_on_the_shards(api, rank, size, folder):
    model = shard_blocks(api, Net())
    model(ids_of(0, rank)).square().mean().backward()
    (model.head.weight.full_tensor().square().sum() + model(ids_of(1, rank)).square().mean()).backward()
    return gradients_of(model)


def two_models(api, rank, size, folder):
    first, second = shard_blocks(api, Net()), shard_blocks(api, Forked())
    second(first(ids_of(0, rank))[0, :, :WIDTH], 1)["left"].square().mean().backward()
    return [gradients_of(first), gradients_of(second)]


def hugging_face(api, rank, size, folder):
    model = models.llama(layers=2, use_cache=True, tie_word_embeddings=True)
    shard_blocks(api, model, model.model.layers)
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.1), []
    for step in range(4):
        ids = ids_of(step, rank, length=5 + step + rank, vocabulary=models.VOCABULARY)
        output = model(input_ids=ids, labels=ids)
        loss = output.loss + (F.softmax(output.logits, -1).square().mean() if step == 2 else 0)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seen += [loss.detach(), output.past_key_values.layers[1].keys.detach()]
        if step == 1 and rank == 0:
            seen.append(output.logits.detach())
    prompt = ids_of(9, rank, length=3, samples=2, vocabulary=models.VOCABULARY)
    seen.append(model.eval().generate(prompt, max_new_tokens=3 + rank, do_sample=False, pad_token_id=0))
    distributed.barrier()
    return [seen, weights_of(model)]


SCRIPTS = [
    *(tutorial, root_alone, blocks_alone, modules_in_a_list, meshes, resharding, ignored_parameters, frozen_parameters),
    *(accumulation, other_methods, head_outside_forward, edited_gradients, optimizers),
    *(activation_checkpointing, checkpoint_around_the_model, compiled_blocks, compiled_root),
    *(state_dicts, distributed_checkpoint, several_forwards, any_output, two_backwards, two_models, hugging_face),
    *(aliased_outputs, edited_inputs_and_outputs, penalty_on_the_shards),
]
IN_BFLOAT16 = [mixed_precision, bfloat16_blocks_in_a_float32_root, bfloat16_weights, bfloat16_autocast]
