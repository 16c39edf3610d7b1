"""The rules for calls whose results have samples.

A statistic that flows back into the samples is global if the batch alone gives it and it reaches the loss past all
layers, as a weight of the loss does. Otherwise the samples interact, and do so within their micro-batch.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from ..graph import Call, Value, View
from ..growth import Growth
from . import operators
from .layers import Layers
from .term import GLOBAL, Kind, Per, Scaling, Term, keeping, merged, with_site


def _is_index_arithmetic(call: Call) -> bool:
    dtype = call.results[0].type.dtype
    is_integer = not dtype.is_floating_point and not dtype.is_complex and dtype != torch.bool
    return is_integer and operators.is_pointwise(call) and operators.name_of(call) not in ("mul", "where")


def _with_local_counts(term: Term) -> Term:
    """A product with the size of the batch is no statistic, and stays global."""
    kept = frozenset(site for site in term.sites if isinstance(site, Scaling))
    return replace(keeping(term, kept), obstacle=None)


def as_samples(term: Term, node: Call | View) -> Term:
    """What a count or a statistic is to the samples that `node` spreads it over."""
    is_shift = isinstance(node, Call) and operators.is_shift(node)
    result = node.results[0] if isinstance(node, Call) else node.result
    # Within a micro-batch, such a factor would be too large by the number of micro-batches.
    is_normaliser = term.degree != 0 and not is_shift and result.type.dtype != torch.bool and not term.is_of_pairs
    samples = replace(term, kind=Kind.SAMPLES, degree=0, is_centred=is_shift and not term.feeds_layer)
    local = replace(keeping(samples, frozenset()), obstacle=None, divisors=frozenset())
    # The ends of a grouped matmul's groups are positions in the micro-batch.
    is_end = isinstance(node, Call) and operators.name_of(node) == "_grouped_mm" and term.kind is Kind.COUNT
    if is_end or (isinstance(node, Call) and _is_index_arithmetic(node)):
        return local
    if term.kind is Kind.COUNT:
        is_global = not term.feeds_layer or (is_normaliser and result.type.dtype.is_floating_point)
        return replace(samples, per=Per.MIXED) if is_global else local
    if term.is_from_batch and not term.feeds_layer and not term.local_sites and not term.is_of_pairs:
        return replace(local, per=Per.MIXED, obstacle=term.obstacle or node)
    if is_normaliser and not (term.feeds_layer and term.is_of_vectors):
        return replace(local, obstacle=node)
    return replace(local, spread=node if term.has_gradient and not term.is_of_vectors else None)


class Samples:
    def __init__(self, growth: Growth, layers: Layers) -> None:
        self._growth, self._layers = growth, layers
        # By their results.
        self.scalings: dict[Value, Scaling] = {}

    def scaling(self, call: Call, result: Value) -> Scaling | None:
        """For a product with, or a division by, the number of samples."""
        site = self.fill(call, result, 1)
        if site is not None:
            self.scalings[result] = site = replace(
                site, degree=site.degree * (-1 if operators.is_division(call) else 1)
            )
        return site

    def fill(self, call: Call, result: Value, position: int) -> Scaling | None:
        """For a result that is proportional to an argument."""
        degree = self._growth.of_argument(call, position)
        if degree not in (1, -1):
            return None
        number = call.arguments[position]
        return Scaling(result, call, number if degree == 1 else 1 / number, int(degree))  # type: ignore[operator]

    def of_call(self, call: Call, result: Value, terms: Sequence[Term]) -> Term:
        """For a reduction, the samples that it reduces."""
        term = merged(Kind.SAMPLES, self._spread(call, terms))
        is_of_pairs = term.is_of_pairs or (self._growth.of_value(result) or 0) > 1
        term = replace(term, is_of_pairs=is_of_pairs, is_routed=self._is_routed(call, term, terms))
        if call in self._layers:
            term = replace(term, is_centred=False, is_logarithmic=False, is_routed=False, is_of_pairs=False)
            return replace(term, obstacle=None, spread=None)
        term = self._with_numbers(call, result, term)
        if operators.is_product(call):
            return term
        if operators.is_additive(call) or operators.name_of(call) == "nansum":
            pers = {each.per for each in self._spread(call, terms) if each.spread}
            return replace(term, per=pers.pop()) if len(pers) == 1 else term
        return replace(self._nonlinear(call, term), spread=None)

    def _is_across_samples(self, call: Call) -> bool:
        """Whether the call's `dim` is an axis of samples."""
        axis = operators.argument_of(call, "dim")
        return isinstance(axis, int) and bool(self._growth.of_axis(call.operands()[0], axis))

    def _nonlinear(self, call: Call, term: Term) -> Term:
        """Finds the weights that add up to 1 over the batch, and the choice of its hardest samples."""
        name, obstacle = operators.name_of(call), term.obstacle
        if name == "log" and term.has_gradient and isinstance(obstacle, Call) and operators.is_division(obstacle):
            # The logarithm of a sample's share of the batch is a loss with in-batch negatives.
            return replace(term, obstacle=None, is_logarithmic=True)
        if term.is_of_pairs or any(map(self._layers.is_fed_by, call.results)):
            return term
        if name == "_log_softmax" and self._is_across_samples(call):
            return replace(term, is_logarithmic=True, obstacle=call if term.is_from_batch else obstacle)
        if name == "exp":
            is_obstacle = term.is_logarithmic
        elif name == "renorm":
            # Its norms are over all axes but `dim`.
            is_obstacle = not self._is_across_samples(call)
        else:
            # Sorted labels only order the samples, and the outputs' running sums are those of a loss over pairs.
            mixes = name == "cumsum" if term.is_from_batch else operators.is_ranking(call)
            is_float = call.results[0].type.dtype.is_floating_point
            is_obstacle = (name == "_softmax" or (mixes and is_float)) and self._is_across_samples(call)
        return replace(term, obstacle=obstacle or call) if is_obstacle else term

    def _spread(self, call: Call, terms: Sequence[Term]) -> list[Term]:
        terms = [as_samples(term, call) if term.kind in GLOBAL else term for term in terms]
        is_layer = call in self._layers
        # Targets are centred as the outputs that they are compared with are.
        has_centred_outputs = any(term.is_centred and not term.is_from_batch for term in terms)
        return [
            _with_local_counts(term)
            if term.is_from_batch and (is_layer or (has_centred_outputs and term.is_centred))
            else term
            for term in terms
        ]

    def _is_routed(self, call: Call, term: Term, terms: Sequence[Term]) -> bool:
        if operators.is_gate(call) and not self._is_across_samples(call):
            return not term.is_from_batch and self._layers.may_route(call.operands()[0])
        given = [
            operand
            for operand, each in zip(call.operands(), terms, strict=False)
            if each.kind is Kind.SAMPLES and each.is_from_batch
        ]
        if operators.name_of(call) in ("mul", "sub"):
            # A mask is broadcast over the experts, where labels have a number for each class.
            return term.is_routed and all(value.type.sizes != call.results[0].type.sizes for value in given)
        return term.is_routed and not (given and operators.takes_labels(call))

    def _with_numbers(self, call: Call, result: Value, term: Term) -> Term:
        """Accounts for the call's arguments that depend on the number of samples."""
        if (count := operators.count_in_derivative(call)) is not None and self._growth.of_value(result):
            return with_site(term, Scaling(result, call, count, -1))
        numbers = [index for index in range(len(call.arguments)) if self._growth.of_argument(call, index) != 0]
        # The numbers of a write into a view only say where it goes.
        if not numbers or operators.name_of(call) == "as_strided_scatter":
            return term
        if operators.is_scaling(call):
            site = self.scaling(call, result)
            return with_site(term, site) if site else replace(term, obstacle=call)
        position = operators.fill_position(call)
        takes_values = position is not None or operators.is_pointwise(call) or operators.is_additive(call)
        # A float is never a size.
        takes_values |= any(isinstance(call.arguments[index], float) for index in numbers)
        is_weight = result.type.dtype.is_floating_point and not term.is_of_pairs and not self._layers.is_fed_by(result)
        if not takes_values or not is_weight:
            return term
        site = self.fill(call, result, numbers[0]) if numbers == [position] else None
        return with_site(term, site) if site else replace(term, obstacle=call)
