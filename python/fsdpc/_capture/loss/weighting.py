"""Turns a micro-batch's loss into its share of the global batch's.

A share is a total and a weight, such that the global loss is the sum of all totals over the sum of all weights. One
mean, or one sum over a count, is that already. In any other linear loss, each count is replaced by the global one, and
each sum is scaled as if all micro-batches were like this one. The global loss is then the plain mean of theirs.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch

from ..data.findings import NeedsFullTrace
from ..graph import Call, Node, Read, Size, Value, View
from . import operators
from .builder import Builder
from .counts import Counts
from .rewrite import Change, Rewrite
from .term import Kind, Mixing, Per, Reweighting, Scaling, Site, Sum, Summary
from .terms import Terms
from .widening import without_float16


class Underivable(Exception):
    """The message says where and why a value has no share."""


@dataclass
class Share:
    total: Value
    weight: Value | Size
    rewrite: Rewrite
    # The factor that turns the gradient of the traced loss into that of `total`.
    seed: Value | Size = 1
    # Whether the traced gradient is NaN where the weight is 0.
    needs_weight: bool = False
    # By an autograd node's sequence number and an output of it: the factor for the gradient that arrives there.
    gradient_factors: dict[tuple[int, int], Value] = field(default_factory=dict)
    # What the step reports as its count, if that is not the weight.
    count: Value | Size | None = None


def _reads(node: Node, value: Value) -> bool:
    return node.source is value if isinstance(node, View) else isinstance(node, Call) and value in node.operands()


def _sizes_of(site: Site) -> list[object]:
    """Those that a site sums over the global batch."""
    if isinstance(site, Reweighting):
        return [site.old, site.new]
    return [site.size] if isinstance(site, Scaling) else [site.count] if isinstance(site, Sum) else []


def _is_replayed(call: Call) -> bool:
    """Whether backward computes the call's operands anew, or by the user's own rule."""
    return call.autograd.is_checkpointed or call.autograd.in_custom_function


class Weighting:
    """`differentiated` has the sequence numbers of the autograd nodes that the loss's backward runs."""

    def __init__(
        self, terms: Terms, step: Builder, counts: Counts, samples: Size, differentiated: Collection[int]
    ) -> None:
        self._terms, self._step, self._counts, self._samples = terms, step, counts, samples
        self._differentiated = differentiated
        self._forward: Sequence[Node] = list(step.nodes)

    def of_mean(self, value: Value, weight: Value | Size | None = None) -> Share:
        """By default, a micro-batch weighs its samples."""
        weight = self._samples if weight is None else weight
        total = self._step.times(value, weight)
        if isinstance(weight, Value):
            total = self._step.unless_zero(self._step.wide(weight), total, 0)
        return Share(total, weight, Rewrite(self._step), seed=weight, needs_weight=isinstance(weight, Value))

    def without_counts(self, value: Value) -> Share | None:
        """The share of a value that is one mean or one ratio, and so needs nothing from other micro-batches."""
        term = self._terms[value]
        if term.kind in (Kind.UNIFORM, Kind.LOCAL, Kind.SAMPLES):
            return None if term.sites or term.obstacle else self.of_mean(value, 1 if term.is_shared else None)
        if isinstance(term.per, Per):
            return None
        if not isinstance(term.per, Value):
            # Without a symbol in it, the size is that of each micro-batch.
            return self.of_mean(value, self._samples if term.per == 1 and isinstance(self._samples, int) else term.per)
        producer = self._terms.producers[term.per]
        if isinstance(producer, Call) and operators.is_over_labels(producer):
            return self.of_mean(value, term.per)
        if self._terms[term.per].per is not Per.NOTHING:
            return None
        # The dividend might overflow float16 where the ratio does not.
        is_narrow = any(v.type.dtype == torch.float16 and self._terms[v].per is term.per for v in self._terms.producers)
        return (None if is_narrow else self.of_dividend(value)) or self.of_mean(value, term.per)

    def of_dividend(self, value: Value) -> Share | None:
        """For a ratio: the dividend as the total, and the divisor as the weight."""
        term = self._terms[value]
        divisor = term.per
        if not isinstance(divisor, Value) or not self._terms[divisor].sites.isdisjoint(term.local_sites):
            return None
        if any(isinstance(node, Call) and _is_replayed(node) and divisor in node.operands() for node in self._forward):
            return None
        rewrite = Rewrite(self._step)
        rewrite.forward(self._forward, {divisor: rewrite.one_like}, {})
        return Share(rewrite(value), divisor, rewrite)

    def with_counts(self, value: Value) -> Share:
        """The share of any value that is linear in its sums."""
        self._check(value)
        term, step = self._terms[value], self._step
        labels = [d for d in term.divisors if self._terms[d].kind is Kind.COUNT and self._terms[d].per is Per.NOTHING]
        count = labels[0] if len(labels) == 1 else self._samples
        share = Share(value, 1, Rewrite(step), count=count)
        results: dict[Value, Change] = {}
        operands: dict[tuple[Call, Value], Change] = {}
        order = {each: number for number, each in enumerate(self._terms.producers)}
        for site in sorted(
            term.sites, key=lambda site: (order[site.value], order[site.call.results[0]] if site.call else 0)
        ):
            if isinstance(site, Sum) and site.is_count:
                results[site.value] = functools.partial(self._global_count, site)
                continue
            if isinstance(site, Summary):
                results[site.value] = functools.partial(self._global_summary, site)
                continue
            factor = self._factor(site, count)
            scale = functools.partial(self._scaled, factor, any(map(step.may_be_zero, _sizes_of(site))))
            if isinstance(site, Mixing) and site.call:
                operands[site.call, site.value] = scale
            else:
                results[site.value] = scale
            call, result = self._source_of(site.value)
            if isinstance(call, Call) and call.autograd.node is not None:
                if call.autograd.is_repeated:
                    raise NeedsFullTrace
                share.gradient_factors[call.autograd.node, call.results.index(result)] = factor
        start = len(step.nodes)
        share.rewrite.forward(self._forward, results, operands)
        share.total = without_float16(step, step.nodes[start:], share.rewrite(value))
        return share

    def _scaled(self, factor: Value, may_be_empty: bool, value: Value) -> Value:
        scaled = self._step.times(value, factor)
        return self._step.narrow(self._step.unless_zero(factor, scaled, 0) if may_be_empty else scaled, value.type)

    def _global_count(self, site: Sum, value: Value) -> Value:
        assert not isinstance(site.count, Value)
        total = self._counts.total(site.value, site.count or 1)
        if site.count is not None:
            total = self._step.over(total, self._counts.total(site.count))
        return self._step.narrow(total, value.type)

    def _global_summary(self, site: Summary, value: Value) -> Value:
        assert site.call is not None
        return self._step.narrow(self._counts.summary(site.call), value.type)

    def _factor(self, site: Site, count: Value | Size) -> Value:
        step, total = self._step, self._counts.total
        if isinstance(site, Scaling):
            own, whole = site.size, total(site.size)
            return step.over(whole, own) if site.degree == 1 else step.over(own, whole)
        if isinstance(site, Reweighting):
            return step.over(step.over(site.new, total(site.new)), step.over(site.old, total(site.old)))
        weight = site.count if isinstance(site, Sum) else 1 if self._terms[site.value].is_shared else count
        micro_batches = total(1)
        if weight is None:
            return micro_batches
        return step.unless_zero(total(weight), step.over(step.times(micro_batches, weight), total(weight)), 1)

    def _source_of(self, value: Value) -> tuple[Read | Call, Value]:
        """The node that computed `value`, and the result of which that is a view."""
        while isinstance(node := self._terms.producers[value], View):
            value = node.source
        return node, value

    def _explained(self, obstacle: Read | View | Call) -> str:
        if isinstance(obstacle, Read):
            reader = next(n for n in self._forward if isinstance(n, View | Call) and _reads(n, obstacle.result))
            return f"{reader.origin}: it reads a tensor that was made from the size of the batch"
        if isinstance(obstacle, View):
            return f"{obstacle.origin}: it picks some of the samples, or spreads a mean of the batch over them"
        if obstacle.operator == "aten._to_copy" and not obstacle.origin.file:
            # This is the cast of what the loss function returned, which has no line of the user's.
            return self._explained(self._source_of(obstacle.operands()[0])[0])
        return (
            f"{obstacle.origin}: with {obstacle.operator} it is no longer made of sums and means over the samples, "
            "divided by counts of the batch's own tensors"
        )

    def _check(self, value: Value) -> None:
        terms, term = self._terms, self._terms[value]
        if term.obstacle is not None:
            raise Underivable(self._explained(term.obstacle))
        if term.grows and not terms.growth.is_known:
            raise Underivable(
                "it is a sum, but the step runs on one number of samples only, so nothing shows whether it is "
                "divided by that number"
            )
        if term.grows and term.is_shared:
            raise Underivable(
                "it is a sum over what a collective has given all ranks, and nothing shows whether each rank sums "
                "all samples or its own"
            )
        calls = self._calls_behind(value)
        for site in term.sites:
            source, result = self._source_of(site.value)
            origin = source.origin if isinstance(source, Call) else "the step"
            if not all(terms.is_from_batch(size) for size in _sizes_of(site) if not isinstance(size, Value)):
                raise Underivable(f"{origin}: a term of it is a mean over elements that the model's outputs choose")
            if site in term.local_sites:
                raise Underivable(
                    f"{origin}: one count or sum serves both the global batch and a micro-batch's samples"
                )
            if isinstance(site, Mixing):
                users = {call for call in calls if any(self._source_of(v)[1] is result for v in call.operands())}
                if not users <= {each.call for each in term.sites if isinstance(each, Mixing)}:
                    raise Underivable(
                        f"{origin}: a statistic of the micro-batch is both a term of it and part of another"
                    )
            if isinstance(source, Call) and terms[result].has_gradient:
                if source.autograd.is_repeated:
                    raise NeedsFullTrace
                # Autograd hides the node of an operator that writes into a view.
                is_hidden = (
                    source.operator.split(".")[1].endswith("_") and source.autograd.node not in self._differentiated
                )
                if source.autograd.in_custom_function or is_hidden:
                    raise Underivable(f"{origin}: a term of it is reduced in a custom autograd function, or in a view")
        for call in calls:
            # The derivative of an additive call reads its condition only.
            saved = [operators.condition_of(call)] if operators.is_additive(call) else call.operands()
            reads_site = any(isinstance(v, Value) and not terms[v].sites.isdisjoint(term.sites) for v in saved)
            if reads_site and _is_replayed(call) and terms[call.results[0]].has_gradient:
                raise Underivable(f"{call.origin}: a term of it is divided by its count under activation checkpointing")

    def _calls_behind(self, value: Value) -> list[Call]:
        needed, calls = {value}, []
        for node in reversed(self._forward):
            if isinstance(node, View) and node.result in needed:
                needed.add(node.source)
            elif isinstance(node, Call) and not needed.isdisjoint(node.results):
                needed.update(() if operators.ignores_values(node) else node.operands())
                calls.append(node)
        return calls
