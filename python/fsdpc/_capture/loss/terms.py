"""Follows the batch through a forward graph, and says of each value what it is to the global batch.

A loss can be trained from micro-batches if it is linear in its sums over the batch, with coefficients that are known
before backward: numbers, weights, and counts that the batch alone gives.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import sympy
import torch

from ..collectives.exchange import STATISTICS
from ..data.host_calls import HOST_CALL
from ..graph import EXCHANGE, HIDDEN_KEY_PREFIX, Call, Graph, Read, Value, View, computed_in, mentioned_by
from ..growth import Growth
from . import operators
from .layers import Layers
from .operators import Reduction
from .samples import Samples, as_samples
from .term import (
    COEFFICIENTS,
    GLOBAL,
    Kind,
    Mixing,
    Per,
    Reweighting,
    Scaling,
    Sum,
    Summary,
    Term,
    as_local,
    merged,
    with_site,
    without_factor,
)


def _is_count(samples: Term, result: Value) -> bool:
    is_static = all(isinstance(size, int) for size in result.type.sizes)
    is_plain = not samples.sites and not samples.local_sites and not samples.obstacle and not samples.is_of_pairs
    return samples.is_from_batch and is_static and is_plain


def _degree_of(call: Call, term: Term, terms: Sequence[Term]) -> float:
    """`term` has the degree of the operand that depends most on the size of the batch."""
    name = operators.name_of(call)
    if call.results[0].type.dtype == torch.bool or name == "log":
        return 0
    if operators.is_product(call) and len(terms) == 2:
        return terms[0].degree + terms[1].degree * (-1 if operators.is_division(call) else 1)
    exponent = call.arguments[1] if name == "pow" else {"reciprocal": -1, "sqrt": 0.5, "rsqrt": -0.5}.get(name, 1)
    return term.degree * exponent if isinstance(exponent, int | float) else term.degree


class Terms:
    def __init__(self, graph: Graph, growth: Growth) -> None:
        self.growth, self.layers = growth, Layers(graph, growth)
        self._samples = Samples(growth, self.layers)
        self.producers: dict[Value, Read | View | Call] = {}
        # By their results.
        self.sums: dict[Value, Sum] = {}
        self.scalings = self._samples.scalings
        # The order of each norm over the batch, and its samples.
        self._norms: dict[Value, tuple[object, Term]] = {}
        self._terms: dict[Value, Term] = {}
        # The computed sizes that need more than the batch.
        self._late_sizes: set[sympy.Symbol] = set()
        for node in graph.nodes:
            if isinstance(node, Read | View):
                self.producers[node.result] = node
                term = self._read(node) if isinstance(node, Read) else self._view(node)
                self._terms[node.result] = replace(term, is_from_batch=False) if self._is_late(node) else term
            elif isinstance(node, Call):
                self.producers.update(dict.fromkeys(node.results, node))
                if node.binds and (self._is_late(node) or not all(map(self.is_from_batch, node.operands()))):
                    self._late_sizes.update(node.binds)
                self._terms.update({value: self._call(node, value) for value in node.results})

    def is_from_batch(self, quantity: object) -> bool:
        """Whether the batch alone gives a value or a size."""
        return (
            self[quantity].is_from_batch
            if isinstance(quantity, Value)
            else self._late_sizes.isdisjoint(computed_in(quantity))
        )

    def _is_late(self, node: Read | View | Call) -> bool:
        """Whether it has a size that needs the weights, or may yield something else each time."""
        if isinstance(node, Call) and (node.random_key is not None or node.operator in (EXCHANGE, HOST_CALL)):
            return True
        return bool(self._late_sizes) and not self._late_sizes.isdisjoint(mentioned_by(node))

    def __getitem__(self, value: Value) -> Term:
        return self._terms[value]

    def _read(self, read: Read) -> Term:
        value = read.result
        if read.kind == "parameter":
            return Term(Kind.UNIFORM, is_from_batch=False, has_gradient=True)
        if read.kind == "batch":
            has_samples = bool(value.type.sizes) and self.growth.of_value(value) != 0
            has_setting = not has_samples and not read.name.startswith(HIDDEN_KEY_PREFIX)
            return Term(Kind.SAMPLES if has_samples else Kind.UNIFORM, has_setting=has_setting)
        (degree, number), has_samples = self.growth.of_constant(value), bool(self.growth.of_value(value))
        if degree == 0 or (has_samples and (self.layers.is_fed_by(value) or not value.type.dtype.is_floating_point)):
            return Term(Kind.SAMPLES if has_samples else Kind.UNIFORM)
        if degree == 1 and not has_samples:
            return self._sum(Term(Kind.SAMPLES), value, None, Reduction())
        if degree not in (1, -1):
            kind = Kind.SAMPLES if has_samples else Kind.STATISTIC
            return Term(kind, obstacle=read, feeds_layer=self.layers.is_fed_by(value))
        site = Scaling(value, None, number**degree, int(degree))
        return with_site(Term(Kind.SAMPLES) if has_samples else Term(Kind.COUNT, degree=degree), site)

    def _view(self, view: View) -> Term:
        term, degree = self._terms[view.source], self.growth.of_value(view.result)
        if term.kind is not Kind.SAMPLES:
            spread = as_samples(term, view) if term.kind in GLOBAL else replace(term, kind=Kind.SAMPLES)
            return replace(spread, per=Per.MIXED) if degree else term
        if degree != 0 or term.is_piece:
            return term
        feeds_layer = self.layers.is_fed_by(view.result)
        return replace(term, kind=Kind.STATISTIC, per=Per.MIXED, obstacle=view, spread=None, feeds_layer=feeds_layer)

    def _call(self, call: Call, result: Value) -> Term:
        operands = [] if operators.ignores_values(call) else call.operands()
        terms = [self._operand(call, value) for value in operands]
        has_samples = any(term.kind is Kind.SAMPLES for term in terms)
        degree = self.growth.of_value(result)
        if call.operator == EXCHANGE:
            term = self._exchanged(call, result, terms[0])
        elif self.growth.is_sum_of_loop(result):
            samples = replace(self._samples.of_call(call, result, terms), is_from_batch=False)
            # The call's own result can have only one site.
            obstacle = call if result in self.scalings else samples.obstacle or samples.spread
            term = self._sum(replace(samples, obstacle=obstacle), result, call, Reduction())
        elif self._is_for_a_piece(call, operands):
            term = replace(self._samples.of_call(call, result, terms), is_piece=True)
        elif degree or (degree is None and has_samples and self._keeps_samples(call, result)):
            term = self._samples.of_call(call, result, terms)
        elif has_samples:
            term = self._reduction(call, result, operands, terms)
        else:
            term = self._of_statistics(call, result, operands, terms)
        has_gradient = term.has_gradient and (call.autograd.node is not None or call.autograd.in_custom_function)
        is_from_batch = term.is_from_batch and not self._is_late(call)
        # Python may have scaled a weight of the loss by its micro-batch. A size is computed once, from that alone.
        is_opaque = call.operator == HOST_CALL and result.type.dtype.is_floating_point
        if (is_opaque and not self.layers.is_fed_by(result)) or (call.binds and term.sites):
            term = replace(term, obstacle=term.obstacle or call)
        if (has_gradient, is_from_batch) == (term.has_gradient, term.is_from_batch):
            return term
        return replace(term, has_gradient=has_gradient, is_from_batch=is_from_batch)

    def _exchanged(self, call: Call, result: Value, operand: Term) -> Term:
        """What a collective yields belongs to the micro-batches that the ranks run together."""
        kind, has_samples = call.arguments[1], bool(self.growth.of_value(result))
        if kind == STATISTICS:
            return Term(Kind.UNIFORM, is_from_batch=False)
        is_in_model = self.layers.is_fed_by(result) and not has_samples
        is_shared = kind not in ("all_to_all", "reduce_scatter") and not is_in_model
        local = replace(as_local(operand), is_shared=is_shared, feeds_layer=is_in_model, auxiliary=None)
        return replace(local, kind=Kind.SAMPLES, is_of_pairs=False) if has_samples else local

    def _operand(self, call: Call, value: Value) -> Term:
        term = self._terms[value]
        if term.kind in GLOBAL and not term.is_of_pairs and self.growth.is_unexplained(call, value):
            return replace(term, kind=Kind.STATISTIC, per=Per.MIXED, obstacle=term.obstacle or call)
        return term

    def _is_for_a_piece(self, call: Call, operands: Sequence[Value]) -> bool:
        pieces = self.growth.pieces_of(call)
        return pieces is not None and any(
            self._terms[v].kind is Kind.SAMPLES and (v in pieces or self._terms[v].is_piece) for v in operands
        )

    @staticmethod
    def _keeps_samples(call: Call, result: Value) -> bool:
        """With no sizes to go by, only a reduction to a scalar is taken to be over the batch."""
        return bool(result.type.sizes) or not any(operand.type.sizes for operand in call.operands())

    def _reduction(self, call: Call, result: Value, operands: Sequence[Value], terms: Sequence[Term]) -> Term:
        reduction = operators.reduction_of(call) if result is call.results[0] else None
        if any(term.is_piece and not self.growth.of_value(v) for v, term in zip(operands, terms, strict=True)):
            # It takes what some iterations of a loop have made.
            reduction = None
        term = self._samples.of_call(call, result, terms)
        is_vector, feeds_layer = operators.elements_of(result) != 1, any(map(self.layers.is_fed_by, call.results))
        is_over_pairs = not operators.is_over_labels(call) and any((self.growth.of_value(v) or 0) > 1 for v in operands)
        term = replace(term, feeds_layer=feeds_layer, is_of_pairs=is_over_pairs, is_of_vectors=is_vector)
        term = replace(term, is_logarithmic=operators.name_of(call) == "logsumexp")
        # A mean of which every sample holds a copy is that mean, if both weigh alike.
        count = None if reduction is None else reduction.count
        is_absorbed = not isinstance(count, Value | None) and term.per == without_factor(count)
        term = replace(term, obstacle=term.obstacle or (None if is_absorbed else term.spread), spread=None)
        if is_over_pairs and (reduction != Reduction() or term.sites or term.obstacle):
            return as_local(term)
        if reduction is not None:
            return self._sum(term, result, call, reduction)
        if operators.is_summary(call) and _is_count(term, result):
            return replace(with_site(term, Summary(result, call)), kind=Kind.COUNT, per=Per.MIXED, grows=False)
        if self._may_be_local(call, term):
            return as_local(term, call)
        is_norm = operators.name_of(call) == "linalg_vector_norm"
        if is_norm:
            self._norms[result] = operators.argument_of(call, "ord"), term
        degree = 1 if is_norm or operators.is_histogram(call) else 0
        return replace(term, kind=Kind.STATISTIC, per=Per.MIXED, grows=is_norm, degree=degree, obstacle=call)

    @staticmethod
    def _may_be_local(call: Call, term: Term) -> bool:
        """A statistic of a router, or one that a layer reads, belongs to the model and not to its loss."""
        return call.autograd.in_model and term.is_of_vectors and (term.feeds_layer or term.is_routed)

    def _sum(self, samples: Term, result: Value, call: Call | None, reduction: Reduction) -> Term:
        count = reduction.count
        is_count = _is_count(samples, result) and not isinstance(count, Value) and not (call and self._is_late(call))
        per = Per.NOTHING if count is None else count if isinstance(count, Value) else without_factor(count)
        self.sums[result] = Sum(result, call, count, is_count)
        return replace(
            with_site(samples, self.sums[result]),
            kind=Kind.COUNT if is_count else Kind.STATISTIC,
            per=Per.MIXED if samples.sites or samples.obstacle else per,
            grows=count is None and not samples.sites,
            degree=int(count is None),
            is_of_vectors=operators.elements_of(result) != 1,
            feeds_layer=self.layers.is_fed_by(result),
            divisors=frozenset([count] if isinstance(count, Value) else []),
            obstacle=samples.obstacle or (call if isinstance(count, Value) else None),
            spread=None,
        )

    def _of_statistics(self, call: Call, result: Value, operands: Sequence[Value], terms: Sequence[Term]) -> Term:
        kinds = {term.kind for term in terms}
        kind = next((kind for kind in (Kind.STATISTIC, Kind.LOCAL, Kind.COUNT) if kind in kinds), Kind.UNIFORM)
        term = merged(kind, terms)
        # Code that sums over the ranks itself is written for DDP, whose loss is the mean of the ranks'.
        has_shared = any(each.is_shared and each.kind is Kind.LOCAL for each in terms)
        if kind is Kind.LOCAL or (has_shared and not operators.is_additive(call)):
            return as_local(term)
        term = replace(term, degree=_degree_of(call, term, terms))
        if numbers := [index for index in range(len(call.arguments)) if self.growth.of_argument(call, index) != 0]:
            return self._with_size(call, term, terms, numbers)
        if kind is Kind.UNIFORM:
            return term
        name = operators.name_of(call)
        if name == "log" and terms[0].degree > 0:
            term = replace(term, is_logarithmic=True)
        if name == "pow" and operands[0] in self._norms and self._norms[operands[0]][0] == call.arguments[1]:
            return self._sum(self._norms[operands[0]][1], result, call, Reduction())
        if name in ("nan_to_num", "isnan") and self._is_ratio(operands[0]) and not term.obstacle:
            # With the global count in place of its own, a micro-batch divides 0 by 0 only if the global batch does.
            return replace(term, kind=Kind.COUNT) if name == "isnan" else term
        if operators.is_additive(call):
            return self._addition(call, term, operands, terms)
        if operators.is_product(call):
            return self._product(call, term, operands, terms)
        return term if kind is Kind.COUNT else self._nonlinear(call, term, terms)

    def _is_ratio(self, value: Value) -> bool:
        """Whether `value` is something over a count."""
        node = self.producers[value]
        if isinstance(node, View):
            return self._is_ratio(node.source)
        if not isinstance(node, Call) or not (node.operator == "aten._to_copy" or operators.is_scaling(node)):
            return False
        first, *rest = node.operands()
        if operators.is_division(node) and rest and self._terms[rest[0]].kind is Kind.COUNT:
            return True
        return all(self._terms[value].kind is Kind.UNIFORM for value in rest) and self._is_ratio(first)

    def _with_size(self, call: Call, term: Term, terms: Sequence[Term], numbers: Sequence[int]) -> Term:
        """For a call whose arguments at `numbers` depend on the number of samples."""
        result, kind = call.results[0], Kind.COUNT if term.kind is Kind.UNIFORM else term.kind
        if term.kind is Kind.UNIFORM:
            term = replace(term, feeds_layer=self.layers.is_fed_by(result))
        if numbers == [operators.fill_position(call)] and (site := self._samples.fill(call, result, numbers[0])):
            if site.degree == 1:
                return self._sum(Term(Kind.SAMPLES), result, call, Reduction())
            return replace(with_site(term, site), kind=kind, degree=-1)
        is_mean_of_pairs = term.is_of_pairs and not term.grows
        is_scaling = numbers == [1] and operators.is_scaling(call) and not is_mean_of_pairs
        if is_scaling and (site := self._samples.scaling(call, result)):
            per = without_factor(site.size) if terms[0].per is Per.NOTHING and site.degree == -1 else Per.MIXED
            degree = term.degree + site.degree
            return replace(with_site(term, site), kind=kind, per=per, grows=site.degree == 1, degree=degree)
        return self._nonlinear(call, replace(term, kind=Kind.STATISTIC), terms)

    def _addition(self, call: Call, term: Term, operands: Sequence[Value], terms: Sequence[Term]) -> Term:
        condition = operators.condition_of(call)
        chooser = self._terms[condition].kind if isinstance(condition, Value) else Kind.UNIFORM
        if chooser not in COEFFICIENTS:
            return self._nonlinear(call, term, terms)
        for operand in operands:
            if self._terms[operand].kind is Kind.LOCAL:
                term = with_site(term, Mixing(operand, call))
        pers = {each.per for each in terms if each.kind is not Kind.UNIFORM}
        per = pers.pop() if len(pers) == 1 and chooser is Kind.UNIFORM else Per.MIXED
        # A constant is its own mean, but neither a sum nor a ratio whose count may be 0.
        has_constant = operators.adds_number(call) or any(each.kind is Kind.UNIFORM for each in terms)
        return replace(term, per=Per.MIXED if has_constant and isinstance(per, Per | Value) else per)

    def _product(self, call: Call, term: Term, operands: Sequence[Value], terms: Sequence[Term]) -> Term:
        varying = [each for each in terms if each.kind is not Kind.UNIFORM]
        divisor = terms[1] if operators.is_division(call) and len(terms) == 2 else None
        if term.is_of_pairs and len(varying) > 1 and (not terms[0].grows or terms[1].kind is not Kind.COUNT):
            return as_local(term)
        if divisor is not None and divisor.kind is Kind.UNIFORM and divisor.has_setting and terms[0].grows:
            # Nothing shows whether the divisor counts this micro-batch or the global batch.
            return self._nonlinear(call, replace(term, kind=Kind.STATISTIC, is_of_vectors=False), terms)
        if len(varying) == 1 and varying[0] is not divisor and isinstance(call.arguments[0], Value):
            return self._times_length(call, replace(term, per=varying[0].per))
        if divisor is not None and divisor.kind is not Kind.UNIFORM:
            term = replace(term, grows=terms[0].grows and not divisor.grows)
            is_scalar = operators.elements_of(operands[1]) == 1
            if terms[0].per is Per.NOTHING and divisor.kind in GLOBAL and is_scalar and not divisor.has_gradient:
                obstacle = term.obstacle or (call if divisor.kind is Kind.STATISTIC else None)
                return replace(term, per=operands[1], divisors=term.divisors | {operands[1]}, obstacle=obstacle)
        factors = [each for each in terms if each.kind not in COEFFICIENTS]
        if not factors or (len(factors) == 1 and factors[0] is not divisor):
            return term
        # A router's balance loss multiplies its experts' loads, which have no gradient, by their probabilities.
        has_loads = any(not each.has_gradient and not each.is_from_batch and each.degree >= 0 for each in factors)
        is_balance = divisor is None and term.is_of_vectors and has_loads
        return as_local(term, call) if is_balance else self._nonlinear(call, term, terms)

    def _times_length(self, call: Call, term: Term) -> Term:
        """A dimension that varies, and does not count samples, is another in each micro-batch."""
        length, old = call.arguments[1], term.per
        if not isinstance(length, sympy.Expr) or old is Per.NOTHING:
            return term
        if not isinstance(old, Per | Value):
            new = without_factor(old * length if operators.is_division(call) else old / length)
            if isinstance(new, sympy.Expr) and new.free_symbols and new.is_polynomial():
                return replace(with_site(term, Reweighting(call.results[0], call, old, new)), per=new)
        return self._nonlinear(call, replace(term, kind=Kind.STATISTIC, per=Per.MIXED), [term])

    def _nonlinear(self, call: Call, term: Term, terms: Sequence[Term]) -> Term:
        if term.is_of_pairs:
            return as_local(term)
        if any(each.kind is Kind.STATISTIC for each in terms) and self._may_be_local(call, term):
            return as_local(term, call)
        return replace(term, obstacle=term.obstacle or call)
