"""Loss functions whose branches are easy to merge wrongly. Their conditions read weights, so all ranks agree."""

import torch

from data_idioms import Net, data
from models import Case


def _conditions(net):
    """Each comparison comes with its opposite, so that both sides of a branch run in every step."""
    bias = net.head.bias
    return bias[0] > bias[1], bias[0] <= bias[1]


def _never(net):
    return net.head.bias.abs().sum() < 0


def writes_what_no_side_shares(net, batch):
    hidden = net.hidden(batch)
    for condition in _conditions(net):
        hidden = hidden * 1
        if condition:
            hidden = net.extra(hidden)
        hidden += 1
    return net.loss(hidden, batch)


def replaces_older_work(net, batch):
    """`extra` runs in each step, and has no gradient."""
    hidden = net.extra(batch["x"])
    if ~_never(net):
        hidden = net.hidden(batch)
    return net.loss(hidden, batch)


def detaches_older_work(net, batch):
    hidden = net.extra(batch["x"])
    if ~_never(net):
        hidden = hidden.detach()
    return net.loss(hidden + net.hidden(batch), batch)


def adds_a_term_if_finite(net, batch):
    hidden = net.hidden(batch)
    loss, term = net.loss(hidden, batch), (net.extra.weight.abs() - 9).sqrt().mean()
    if term.isfinite():
        loss = loss + term
    return loss


def replaces_nan(net, batch):
    term = (net.extra.weight.abs() - 9).sqrt().mean()
    if term.isnan():
        term = net.first.weight.square().mean()
    return net.loss(net.hidden(batch), batch) + term


def returns_early(net, batch):
    def block(hidden, skips):
        if skips:
            return hidden
        return net.extra(hidden).tanh()

    hidden = net.hidden(batch)
    for condition in _conditions(net):
        hidden = block(hidden, condition) * 2
    return net.loss(hidden, batch)


def both_sides_write(net, batch):
    hidden = net.hidden(batch) * 1
    for condition in _conditions(net):
        if condition:
            hidden += net.extra.bias
            hidden *= 2
        else:
            hidden -= 1
    return net.loss(hidden, batch)


def uses_a_view_after_a_write(net, batch):
    """The view gets its new autograd node inside the branch, and the code after it shares that node."""
    hidden = net.hidden(batch) * 1
    view = hidden.view_as(hidden)
    hidden += net.extra.bias
    result = hidden.sin()
    if _never(net):
        result = net.extra(view)
    return net.loss(result + view, batch)


def merges_a_view_in_an_inner_branch(net, batch):
    hidden = net.hidden(batch)
    result = hidden.sin()
    for outer, inner in ((~_never(net), condition) for condition in _conditions(net)):
        if outer:
            if inner:
                view = hidden.view_as(hidden)
                result = view.cos() + result
                hidden = view
            result = net.extra(hidden) + result
    return net.loss(result, batch)


def counts_its_sides_in_a_tensor(net, batch):
    """The remedy for `counts_its_sides`."""
    hidden, taken = net.hidden(batch), torch.zeros((), dtype=torch.long)
    for condition in _conditions(net):
        if condition:
            hidden, taken = hidden.sin(), taken + 1
    return net.loss(hidden * torch.where(taken == 1, 2, 1), batch)


BRANCH_IDIOMS = {
    each.__name__: Case(Net, data, each)
    for each in (
        *(writes_what_no_side_shares, replaces_older_work, detaches_older_work, adds_a_term_if_finite, replaces_nan),
        *(returns_early, both_sides_write, uses_a_view_after_a_write, merges_a_view_in_an_inner_branch),
        counts_its_sides_in_a_tensor,
    )
}


def writes_a_merged_tensor(net, batch):
    hidden = kept = net.hidden(batch) * 1
    if batch["marked"].any():
        hidden = net.extra(hidden)
    hidden += 1
    return net.loss(hidden + kept, batch)


def writes_the_older_tensor(net, batch):
    hidden = kept = net.hidden(batch) * 1
    if batch["marked"].any():
        hidden = hidden * 2
    kept[:, 0] = 0
    return net.loss(hidden, batch)


def combines_flags(net, batch):
    first = bool(net.head.bias[0] > 0)
    second = bool(net.head.bias[1] > 0)
    return net.loss(net.hidden(batch) * (2 if first and second else 1), batch)


def combines_three_flags(net, batch):
    first = bool(net.head.bias[0] > 0)
    second = bool(net.head.bias[1] > 0)
    third = bool(net.head.bias[2] > 0)
    return net.loss(net.hidden(batch) * (2 if first and second and not third else 1), batch)


def counts_its_sides(net, batch):
    """No branch alone changes the last condition, and nor do all together."""
    hidden, taken = net.hidden(batch), 0
    for number in range(5):
        if net.extra.bias[number] > 0:
            hidden, taken = hidden.sin(), taken + 1
    return net.loss(hidden * (2 if taken == 1 else 1), batch)


def hands_a_result_to_a_skipped_side(net, batch):
    """Where all three branches run, and where none does, the first one's result is lost."""
    hidden = net.hidden(batch)
    if net.extra.bias[0] > 0:
        hidden = hidden.sin()
    if net.extra.bias[1] > 0:
        if net.extra.bias[2] > 0:
            hidden = net.extra(batch["x"]).tanh()
        hidden = hidden * 2
    else:
        hidden = batch["x"] * 3
    return net.loss(hidden, batch)


def renames_for_a_skipped_side(net, batch):
    hidden, other, loss = net.hidden(batch), batch["x"].sin(), net.head.bias.sum()
    if net.extra.bias[0] > 0:
        hidden = other
    if net.extra.bias[1] > 0:
        hidden = net.extra(batch["x"])
    if net.extra.bias[2] > 0:
        loss = loss + net.loss(hidden, batch)
    return loss


def integers_or_floats(net, batch):
    scale = batch["labels"] + 2**30
    if batch["marked"].any():
        scale = scale * 0.5
    return net.loss(net.hidden(batch) * (scale % 2)[..., None], batch)


def _has_negatives(tensor):
    return bool((tensor < 0).any())


def shares_a_helper_with_a_check(net, batch):
    if _has_negatives(batch["labels"]):
        raise ValueError("a label is negative")
    hidden = net.hidden(batch)
    if _has_negatives(net.extra.bias):
        hidden = net.extra(hidden)
    return net.loss(hidden, batch)


REFUSED_BRANCHES = {
    writes_a_merged_tensor: "compute a new tensor there instead",
    writes_the_older_tensor: "compute a new tensor there instead",
    combines_flags: "another such branch.*combine those in one condition",
    combines_three_flags: "another such branch.*combine those in one condition",
    counts_its_sides: "`taken` remembers its side.*keep such values as tensors",
    hands_a_result_to_a_skipped_side: "only one side of the branch at .* uses its result.*torch.cond",
    renames_for_a_skipped_side: "only one side of the branch at .* uses its result.*torch.cond",
    integers_or_floats: "cast them to one",
    shares_a_helper_with_a_check: "only some of its callers raise.*return the tensor",
}
