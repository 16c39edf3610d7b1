"""Random programs with branches on data give PyTorch's numbers on every path, or are refused."""

import itertools
import random
import runpy

import pytest
import torch
from torch import nn

import fsdpc
from models import adamw, assert_same_optimizer_state, assert_same_weights, optimizer_state_of

WIDTH, LAYERS, CONDITIONS = 5, 5, 3
VARIABLES = "abc"
STATEMENTS = [
    *["{v} = net[{k}]({w} * 1)"] * 3,
    *["{v} = {w} + {u}"] * 2,
    "{v} = ({w} * 1).sin()",
    *["{v} = {w}.view_as({w})"] * 2,
    "{v} = {w}.detach()",
    "{v} = torch.ones_like({w})",
    "{v} += net[{k}].bias",
    "{v}[:, 0] = {w}[:, 1] * 2",
    "{v}[:, 2] += net[{k}].bias[0]",
    # Its value is finite, and its gradient is not.
    "{v} = {w} + (net[{k}].bias * 0).sqrt()",
]


def block(draw, depth, statements, is_else=False):
    """A branch on both sides of another would be refused."""
    lines = []
    for _ in range(statements):
        if depth == 2 or is_else or draw.random() > 0.35 - 0.25 * depth:
            v, w, u = draw.choices(VARIABLES, k=3)
            lines.append(draw.choice(STATEMENTS).format(v=v, w=w, u=u, k=draw.randrange(LAYERS)))
            continue
        for head in [f"if flags[{draw.randrange(CONDITIONS)}]:", "else:"][: draw.choice([1, 1, 2])]:
            side = block(draw, depth + 1, draw.randint(1, 3) + 2 * (head != "else:"), head == "else:")
            lines += [head, *(f"    {line}" for line in side)]
    return lines


def program(seed):
    body = [
        "flags = batch['flags'][0]",
        *(f"{name} = net[{number}](batch['x'])" for number, name in enumerate(VARIABLES)),
        *block(random.Random(seed), 0, 5),
        "return (a + b + net[-1].bias).square().mean()",
    ]
    return "import torch\n\ndef loss(net, batch):\n" + "".join(f"    {line}\n" for line in body)


def build():
    torch.manual_seed(0)
    net = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS + 1))
    return net, adamw(net)


def oracle_step(net, optimizer, loss, batch):
    """Returns the loss, and whether the step is skipped. It is None on a path that PyTorch cannot differentiate."""
    optimizer.zero_grad()
    try:
        (value := loss(net, batch)).backward()
    except RuntimeError:
        return None
    is_finite = all(each.grad.isfinite().all() for each in net.parameters() if each.grad is not None)
    if is_finite:
        optimizer.step()
    return value.item(), not is_finite


def is_compiled(path):
    loss = runpy.run_path(str(path))["loss"]
    net, optimizer = build()
    paths = itertools.product([False, True], repeat=CONDITIONS)
    batches = [{"x": torch.randn(2, WIDTH), "flags": torch.tensor([flags] * 2)} for flags in paths]
    try:
        trainer = fsdpc.Trainer(*build(), batches[0], loss, skip_nonfinite=True)
    except fsdpc.CaptureError as error:
        print(error)
        return False
    for batch in batches:
        if expected := oracle_step(net, optimizer, loss, batch):
            result = trainer.step(batch)
            assert (result.loss.item(), result.skipped.item()) == pytest.approx(expected, rel=2e-5), batch["flags"]
    assert_same_weights(trainer.state_dict(), net.state_dict())
    assert_same_optimizer_state(trainer.optimizer_state_dict()["state"], optimizer_state_of(net, optimizer))
    return True


@pytest.mark.parametrize(
    "seeds", [range(4), *(pytest.param(range(n, n + 20), marks=pytest.mark.soak) for n in range(20, 220, 20))], ids=str
)
def test_every_path_has_pytorchs_loss_gradients_and_unused_parameters(seeds, tmp_path):
    compiled = 0
    for seed in seeds:
        (path := tmp_path / f"seed{seed}.py").write_text(program(seed))
        print(f"seed {seed}:\n{program(seed)}")
        compiled += is_compiled(path)
    assert compiled >= len(seeds) / 4
