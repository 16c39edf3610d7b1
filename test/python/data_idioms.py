"""Loss functions and small models whose sizes, checks and branches depend on their data."""

import numpy
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from models import Case

WIDTH, TOKENS, CLASSES, EXPERTS = 7, 5, 3, 5


def data(samples):
    """Some samples have no marked token, and some none with a label."""
    marked = (torch.rand(samples, TOKENS) < 0.5) & (torch.rand(samples, 1) < 0.6)
    labels = torch.randint(CLASSES, (samples, TOKENS))
    return {
        "x": torch.randn(samples, TOKENS, WIDTH),
        "marked": marked,
        "labels": labels,
        "lengths": torch.randint(1, TOKENS + 1, (samples,)),
    }


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.extra, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES)

    def hidden(self, batch):
        return self.first(batch["x"]).tanh()

    def loss(self, hidden, batch):
        return F.cross_entropy(self.head(hidden).flatten(0, 1), batch["labels"].flatten())


def _running_means(hidden, lengths):
    result = torch.zeros_like(hidden)
    for row, length in enumerate(lengths.tolist()):
        for token in range(length):
            result[row, token] = hidden[row, : token + 1].mean(0)
    return result


def _layer_on_each_row(layer, hidden, lengths):
    result = torch.zeros_like(hidden)
    for row, length in enumerate(lengths.tolist()):
        for token in range(length):
            result[row, token] = layer(hidden[row, length - 1 - token])
    return result


def python_around_a_layer(net, batch):
    return net.loss(_layer_on_each_row(net.extra, net.hidden(batch), batch["lengths"]), batch)


def converts_a_layer(net, batch):
    net.extra = net.extra.to(torch.float32)
    return net.loss(net.extra(net.hidden(batch)), batch)


def both_conditions(net, batch):
    hidden, bias = net.hidden(batch), net.head.bias
    for first, second in ((0, 1), (1, 0), (0, 2), (2, 1)):
        if bias[first] > bias[second] and bias[second] > bias[3 - first - second]:
            hidden = net.extra(hidden)
        else:
            hidden = hidden.sin()
            hidden = hidden * 2 + 1
    return net.loss(hidden, batch)


def either_condition(net, batch):
    hidden, bias = net.hidden(batch), net.head.bias
    for first, second in ((0, 1), (1, 0), (0, 2), (2, 1)):
        if bias[first] > bias[second] or bias[second] > bias[3 - first - second]:
            hidden = net.extra(hidden).tanh()
            hidden = hidden * 2 + 1
        else:
            hidden = hidden.sin()
    return net.loss(hidden, batch)


def python_on_activations(net, batch):
    return net.loss(_running_means(net.hidden(batch), batch["lengths"]), batch)


def mapped_mask(net, batch):
    """Hugging Face builds some attention masks so."""
    is_visible = torch.vmap(torch.vmap(lambda length, place: place < length, (None, 0)), (0, None))
    mask = is_visible(batch["lengths"], torch.arange(TOKENS))
    hidden = net.hidden(batch) * mask[..., None]
    if mask.all():
        hidden = hidden * 1
    return net.loss(hidden, batch)


def boolean_index(net, batch):
    return F.cross_entropy(net.head(net.hidden(batch)[batch["marked"]]), batch["labels"][batch["marked"]])


def mean_of_selection(net, batch):
    return net.hidden(batch)[batch["marked"]].square().mean()


def two_terms(net, batch):
    hidden = net.hidden(batch)
    return net.loss(hidden, batch) + 0.3 * net.extra(hidden[batch["marked"]]).square().mean()


def masked_select(net, batch):
    return net.hidden(batch).masked_select(batch["marked"][..., None]).square().mean()


def chosen_by_outputs(net, batch):
    hidden = net.hidden(batch)
    return hidden[hidden > 0.2].square().mean()


def nonzero_and_write(net, batch):
    hidden = net.hidden(batch).flatten(0, 1).clone()
    places = batch["marked"].flatten().nonzero().squeeze(1)
    hidden[places] = net.extra(hidden[places])
    return net.loss(hidden.view(-1, TOKENS, WIDTH), batch)


def where_and_scatter(net, batch):
    hidden = net.hidden(batch)
    rows, columns = torch.where(batch["marked"])
    return net.loss(hidden.masked_scatter(batch["marked"][..., None], net.extra(hidden[rows, columns])), batch)


def unique_rows(net, batch):
    kinds, inverse = batch["labels"].unique(return_inverse=True)
    return net.loss(net.hidden(batch) + net.extra(net.head.weight[kinds])[inverse], batch)


def repeated_rows(net, batch):
    hidden = net.hidden(batch)[:, 0].repeat_interleave(batch["marked"].sum(1), dim=0)
    return F.cross_entropy(net.head(hidden), batch["labels"][batch["marked"]])


def trimmed(net, batch):
    longest = int(batch["lengths"].max())
    counted = (torch.arange(TOKENS) < batch["lengths"][:, None])[:, :longest]
    return (net.hidden(batch)[:, :longest].square().sum(-1) * counted).sum() / counted.sum()


def divided_by_item(net, batch):
    return (net.hidden(batch).square().sum(-1) * batch["marked"]).sum() / max(batch["marked"].sum().item(), 1)


def float_item(net, batch):
    return net.loss(net.hidden(batch) * net.first.weight.abs().max().item(), batch)


def sized_by_item(net, batch):
    count = batch["marked"].sum().item()
    hidden = net.hidden(batch)
    return net.loss(hidden.masked_scatter(batch["marked"][..., None], net.extra(torch.ones(count, WIDTH))), batch)


def passing_checks(net, batch):
    if batch["labels"].max() >= CLASSES:
        raise ValueError("a label is too large")
    hidden = net.hidden(batch)
    assert not hidden.isnan().any()
    return net.loss(hidden, batch)


def cond_on_weights(net, batch):
    hidden = net.hidden(batch)
    branches = (lambda x: net.extra(x).sin()), (lambda x: (x - 2).log())
    return net.loss(torch.cond(net.first.weight.abs().sum() > 0, *branches, (hidden,)), batch)


def skips_if_empty(net, batch):
    hidden = net.hidden(batch).clone()
    chosen = hidden[batch["marked"]]
    if len(chosen) > 0:
        hidden[batch["marked"]] = net.extra(chosen) + 0 * chosen.max().detach()
    return net.loss(hidden, batch)


def term_if_any(net, batch):
    hidden = net.hidden(batch)
    loss = net.loss(hidden, batch)
    if batch["marked"].any():
        loss = loss + net.extra(hidden[batch["marked"]]).square().mean()
    return loss


def term_or_zero(net, batch):
    hidden = net.hidden(batch)
    if batch["marked"].sum() > 0:
        extra = F.mse_loss(net.extra(hidden)[batch["marked"]], batch["x"][batch["marked"]])
    else:
        extra = torch.tensor(0.0)
    return net.loss(hidden, batch) + extra


def either_layer(net, batch):
    hidden = net.hidden(batch)
    if net.head.bias[0] > net.head.bias[1]:
        hidden = net.extra(hidden)
        hidden = hidden.relu()
    else:
        hidden = net.first(hidden) * 2
    return net.loss(hidden, batch)


def _positions(lengths, marked):
    rows = [numpy.roll(numpy.arange(TOKENS), length) for length in lengths.tolist()]
    return torch.tensor(numpy.stack(rows)), torch.tensor(
        [n for n, each in enumerate(marked.flatten().tolist()) if each]
    ).long()


def python_on_the_batch(net, batch):
    order, places = _positions(batch["lengths"], batch["marked"])
    hidden = net.hidden(batch).gather(1, order[..., None].expand(-1, -1, WIDTH)).flatten(0, 1)
    return net.loss(hidden.index_add(0, places, net.extra(hidden[places])).view(-1, TOKENS, WIDTH), batch)


def ctc(net, batch):
    scores = net.head(net.hidden(batch)).log_softmax(-1).transpose(0, 1)
    targets = batch["labels"].clamp_min(1)[batch["marked"]]
    return F.ctc_loss(scores, targets, batch["lengths"], batch["marked"].sum(1), zero_infinity=True)


class Experts(Net):
    """The last expert gets no token, and the one before it few."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.router.bias.data[-2:] = torch.tensor([-0.7, -100])
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 4), nn.GELU(), nn.Linear(4, WIDTH)) for _ in range(EXPERTS)
        )


def _masked(net, x, weights, chosen):
    out = torch.zeros_like(x)
    for number, expert in enumerate(net.experts):
        mask = chosen == number
        if mask.any():
            out[mask] = expert(x[mask]) * weights[mask, None]
    return out


def _indexed(net, x, weights, chosen):
    out = torch.zeros_like(x)
    for number, expert in enumerate(net.experts):
        (tokens,) = torch.where(chosen == number)
        if tokens.shape[0] == 0:
            continue
        out.index_add_(0, tokens, expert(x[tokens]) * weights[tokens, None])
    return out


def _unconditional(net, x, weights, chosen):
    out = x
    for number, expert in enumerate(net.experts):
        tokens = (chosen == number).nonzero().flatten()
        out = out.index_add(0, tokens, expert(x[tokens]) * weights[tokens, None])
    return out


def _only_those_hit(net, x, weights, chosen):
    out = torch.zeros_like(x)
    for number in chosen.unique().tolist():
        mask = chosen == number
        out[mask] += net.experts[number](x[mask]) * weights[mask, None]
    return out


def _split(net, x, weights, chosen):
    order = chosen.argsort(stable=True)
    parts = x[order].split(chosen.bincount(minlength=EXPERTS).tolist())
    out = torch.cat([expert(part) for expert, part in zip(net.experts, parts, strict=True)])
    return out[order.argsort()] * weights[:, None]


def _sliced(net, x, weights, chosen):
    order, start, parts = chosen.argsort(stable=True), 0, []
    for expert, count in zip(net.experts, F.one_hot(chosen, EXPERTS).sum(0).tolist(), strict=True):
        parts.append(expert(x[order][start : start + count]))
        start += count
    return torch.cat(parts)[order.argsort()] * weights[:, None]


def routed(mix, is_checkpointed=False):
    def loss(net, batch):
        def layer(x):
            return mix(net, x, *net.router(x).softmax(-1).max(-1))

        x = net.hidden(batch).flatten(0, 1)
        x = checkpoint(layer, x, use_reentrant=False) if is_checkpointed else layer(x)
        return net.loss(x.view(-1, TOKENS, WIDTH), batch)

    return loss


IDIOMS = {
    each.__name__: Case(Net, data, each)
    for each in (
        *(boolean_index, mean_of_selection, two_terms, masked_select, chosen_by_outputs, nonzero_and_write),
        *(where_and_scatter, unique_rows, repeated_rows, trimmed, divided_by_item, float_item, sized_by_item),
        *(passing_checks, cond_on_weights, skips_if_empty, term_if_any, term_or_zero, either_layer),
        *(
            python_on_the_batch,
            python_on_activations,
            python_around_a_layer,
            both_conditions,
            either_condition,
            mapped_mask,
            converts_a_layer,
            ctc,
        ),
    )
}
IDIOMS |= {
    f"experts{mix.__name__}": Case(Experts, data, routed(mix))
    for mix in (_masked, _indexed, _unconditional, _only_those_hit, _split, _sliced)
}
IDIOMS["experts_checkpointed"] = Case(Experts, data, routed(_indexed, is_checkpointed=True))
