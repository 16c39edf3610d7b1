"""Follows the batch through a forward graph, and says of each value what it is to the global batch.

A loss can be trained from micro-batches if it is linear in its sums over the batch, with coefficients that are known
before backward: numbers, weights, and counts that the batch alone gives.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace

import sympy

from ..graph import HIDDEN_KEY_PREFIX, Call, Graph, Read, Size, Value, View
from ..probe import Growth
from . import operators
from .operators import Reduction


class Kind(enum.Enum):
    # The same in all micro-batches: weights, constants, and what comes of them.
    UNIFORM = enum.auto()
    # It has an element, or several, for each sample.
    SAMPLES = enum.auto()
    # A function of sums over the batch that need no weights.
    COUNT = enum.auto()
    # Any other function of the batch as a whole.
    STATISTIC = enum.auto()
    # A statistic in which samples interact, so that it is taken within its micro-batch.
    LOCAL = enum.auto()


class Per(enum.Enum):
    """What a statistic is divided by, where that is neither one size nor one value."""

    NOTHING = enum.auto()
    MIXED = enum.auto()


@dataclass(frozen=True, eq=False)
class Site:
    """A value that a micro-batch computes otherwise than the global batch does."""

    value: Value
    call: Call | None


@dataclass(frozen=True, eq=False)
class Sum(Site):
    """A sum over the batch or, with a `count`, a mean."""

    count: Size | Value | None
    is_count: bool


@dataclass(frozen=True, eq=False)
class Scaling(Site):
    """A product with `size` to the power `degree`, where `size` is proportional to the number of samples."""

    size: Size | float
    degree: int


@dataclass(frozen=True, eq=False)
class Mixing(Site):
    """`call` adds the local statistic `value` to global ones."""


@dataclass(frozen=True)
class Term:
    kind: Kind
    # Whether the batch gives it without weights or random numbers.
    is_from_batch: bool = True
    has_gradient: bool = False
    # The value is a sum over the batch, divided by this. For samples: a statistic in them is.
    per: Per | Size | Value = Per.MIXED
    # Whether it gets larger with the batch, as a sum does and a mean does not.
    grows: bool = False
    # Whether all the sums in it have several elements, as a router's loads of its experts have.
    is_of_vectors: bool = False
    # Whether it comes of a key of the batch that has no samples.
    has_setting: bool = False
    # The sites that need their global meaning, and those that keep their micro-batch's because samples interact.
    sites: frozenset[Site] = frozenset()
    local_sites: frozenset[Site] = frozenset()
    # The counts by which sums in it are divided.
    divisors: frozenset[Value] = frozenset()
    # Why it is not linear in its sums. For samples: why their sum or mean would not be.
    obstacle: Read | View | Call | None = None


_COEFFICIENTS = (Kind.UNIFORM, Kind.COUNT)
_GLOBAL = (Kind.COUNT, Kind.STATISTIC)


def _without_factor(size: Size | float) -> Size:
    """Weights that differ by a constant factor give the same mean."""
    return size.as_content_primitive()[1] if isinstance(size, sympy.Expr) else 1


def _merged(kind: Kind, terms: Sequence[Term]) -> Term:
    return Term(
        kind,
        is_from_batch=all(term.is_from_batch for term in terms),
        has_gradient=any(term.has_gradient for term in terms),
        grows=any(term.grows for term in terms),
        is_of_vectors=all(term.is_of_vectors for term in terms if term.kind is Kind.STATISTIC),
        has_setting=any(term.has_setting for term in terms),
        sites=frozenset().union(*(term.sites for term in terms)),
        local_sites=frozenset().union(*(term.local_sites for term in terms)),
        divisors=frozenset().union(*(term.divisors for term in terms)),
        obstacle=next((term.obstacle for term in terms if term.obstacle), None),
    )


def _keeping(term: Term, kept: frozenset[Site]) -> Term:
    return term if kept == term.sites else replace(term, sites=kept, local_sites=term.local_sites | term.sites - kept)


def _as_local(term: Term) -> Term:
    return replace(
        _keeping(term, frozenset()), kind=Kind.LOCAL, per=Per.MIXED, grows=False, divisors=frozenset(), obstacle=None
    )


def _with_site(term: Term, site: Site | None) -> Term:
    return term if site is None else replace(term, sites=term.sites | {site})


class Terms:
    def __init__(self, graph: Graph, growth: Growth) -> None:
        self.growth = growth
        self.producers: dict[Value, Read | View | Call] = {}
        # By their results.
        self.sums: dict[Value, Sum] = {}
        self.scalings: dict[Value, Scaling] = {}
        self._terms: dict[Value, Term] = {}
        for node in graph.nodes:
            if isinstance(node, Read | View):
                self.producers[node.result] = node
                self._terms[node.result] = self._read(node) if isinstance(node, Read) else self._view(node)
            elif isinstance(node, Call):
                self.producers.update(dict.fromkeys(node.results, node))
                self._terms.update({value: self._call(node, value) for value in node.results})

    def __getitem__(self, value: Value) -> Term:
        return self._terms[value]

    def _read(self, read: Read) -> Term:
        if read.kind == "parameter":
            return Term(Kind.UNIFORM, is_from_batch=False, has_gradient=True)
        if read.kind == "batch":
            has_samples = read.result.type.sizes and self.growth.of_value(read.result) != 0
            has_setting = not has_samples and not read.name.startswith(HIDDEN_KEY_PREFIX)
            return Term(Kind.SAMPLES if has_samples else Kind.UNIFORM, has_setting=has_setting)
        degree = self.growth.of_constant(read.name)
        if degree == 1:
            return self._sum(Term(Kind.SAMPLES), read.result, None, Reduction())
        return Term(Kind.UNIFORM) if degree == 0 else Term(Kind.STATISTIC, obstacle=read)

    def _view(self, view: View) -> Term:
        term, degree = self._terms[view.source], self.growth.of_value(view.result)
        if term.kind is not Kind.SAMPLES:
            return replace(self._as_samples(term, view, is_factor=True), per=Per.MIXED) if degree else term
        is_selection = degree == 0 and not self._is_repeated(view.source)
        return replace(term, kind=Kind.STATISTIC, per=Per.MIXED, obstacle=view) if is_selection else term

    def _is_repeated(self, value: Value) -> bool:
        producer = self.producers[value]
        return isinstance(producer, Call) and bool(self.growth.repeats_of(producer))

    def _call(self, call: Call, result: Value) -> Term:
        operands = [] if operators.ignores_values(call) else call.operands()
        terms = [self._terms[value] for value in operands]
        has_samples = any(term.kind is Kind.SAMPLES for term in terms)
        repeats, degree = self.growth.repeats_of(call), self.growth.of_value(result)
        if repeats and any(term.kind is not Kind.UNIFORM for term in terms):
            term = _merged(Kind.SAMPLES, [replace(term, obstacle=None) for term in terms])
            # A Python loop adds up the samples' losses.
            if call is repeats[-1] and operators.name_of(call) == "add" and operators.elements_of(result) == 1:
                term = self._sum(replace(term, is_from_batch=False), result, call, Reduction())
        elif degree or (degree is None and has_samples and self._keeps_samples(call, result)):
            term = self._per_sample(call, result, terms, is_reduction=False)
        elif has_samples:
            term = self._reduction(call, result, operands, terms)
        else:
            term = self._of_statistics(call, result, operands, terms)
        has_gradient = term.has_gradient and (call.autograd.node is not None or call.autograd.in_custom_function)
        is_from_batch = term.is_from_batch and call.random_key is None
        if (has_gradient, is_from_batch) == (term.has_gradient, term.is_from_batch):
            return term
        return replace(term, has_gradient=has_gradient, is_from_batch=is_from_batch)

    @staticmethod
    def _keeps_samples(call: Call, result: Value) -> bool:
        """With no sizes to go by, only a reduction to a scalar is taken to be over the batch."""
        return bool(result.type.sizes) or not any(operand.type.sizes for operand in call.operands())

    @staticmethod
    def _as_samples(term: Term, node: Call | View, is_factor: bool) -> Term:
        """What a statistic is to the samples that it is spread over.

        A count that scales them is a divisor of their sum. Any other statistic of the data lets them interact.
        """
        if term.kind is Kind.COUNT and is_factor:
            return replace(term, kind=Kind.SAMPLES, per=Per.MIXED)
        is_term_of_loss = term.has_gradient and not term.is_of_vectors
        stands_in_way = term.kind is Kind.STATISTIC and (is_term_of_loss or (term.grows and is_factor))
        obstacle = node if stands_in_way else None
        return replace(_keeping(term, frozenset()), kind=Kind.SAMPLES, obstacle=obstacle, divisors=frozenset())

    def _per_sample(self, call: Call, result: Value, terms: Sequence[Term], is_reduction: bool) -> Term:
        is_scaling = operators.is_product(call) if is_reduction else operators.is_scaling(call)
        terms = [self._as_samples(term, call, is_scaling) if term.kind in _GLOBAL else term for term in terms]
        term = _merged(Kind.SAMPLES, terms)
        if is_scaling:
            site = self._scaling(call, result)
            is_irregular = site is None and self.growth.of_argument(call, 1) != 0
            return replace(term, obstacle=call) if is_irregular else _with_site(term, site)
        if operators.is_additive(call) or operators.name_of(call) == "nansum":
            pers = {term.per for term in terms if term.obstacle}
            return replace(term, per=pers.pop()) if len(pers) == 1 else term
        if term.sites or term.obstacle:
            term = _keeping(term, frozenset(site for site in term.sites if isinstance(site, Scaling)))
            return replace(term, obstacle=None)
        return term

    def _scaling(self, call: Call, result: Value) -> Scaling | None:
        degree = self.growth.of_argument(call, 1)
        if degree not in (1, -1):
            return None
        number = call.arguments[1]
        assert isinstance(number, int | float | sympy.Expr)
        size = number if degree == 1 else 1 / number
        self.scalings[result] = Scaling(result, call, size, int(-degree if operators.is_division(call) else degree))
        return self.scalings[result]

    def _reduction(self, call: Call, result: Value, operands: Sequence[Value], terms: Sequence[Term]) -> Term:
        reduction = operators.reduction_of(call) if result is call.results[0] else None
        term = self._per_sample(call, result, terms, is_reduction=True)
        is_vector = operators.elements_of(result) != 1
        is_over_pairs = not operators.is_over_labels(call) and any((self.growth.of_value(v) or 0) > 1 for v in operands)
        if is_over_pairs or (reduction is None and is_vector and call.autograd.in_model):
            return _as_local(term)
        if reduction is None:
            grows = operators.name_of(call) == "linalg_vector_norm"
            return replace(
                term, kind=Kind.STATISTIC, per=Per.MIXED, grows=grows, is_of_vectors=is_vector, obstacle=call
            )
        # A mean of which every sample holds a copy is that mean, if both weigh alike.
        if not isinstance(reduction.count, Value | None) and term.per == _without_factor(reduction.count):
            term = replace(term, obstacle=None)
        return self._sum(term, result, call, reduction)

    def _sum(self, samples: Term, result: Value, call: Call | None, reduction: Reduction) -> Term:
        count = reduction.count
        is_static = all(isinstance(size, int) for size in result.type.sizes)
        is_count = samples.is_from_batch and not samples.sites and not samples.local_sites and is_static
        is_count = is_count and not isinstance(count, Value) and samples.obstacle is None
        per = Per.NOTHING if count is None else count if isinstance(count, Value) else _without_factor(count)
        self.sums[result] = Sum(result, call, count, is_count)
        return replace(
            _with_site(samples, self.sums[result]),
            kind=Kind.COUNT if is_count else Kind.STATISTIC,
            per=Per.MIXED if samples.sites or samples.obstacle else per,
            grows=count is None and not samples.sites,
            is_of_vectors=operators.elements_of(result) != 1,
            divisors=frozenset([count] if isinstance(count, Value) else []),
            obstacle=samples.obstacle or (call if isinstance(count, Value) else None),
        )

    def _of_statistics(self, call: Call, result: Value, operands: Sequence[Value], terms: Sequence[Term]) -> Term:
        kinds = {term.kind for term in terms}
        kind = next((kind for kind in (Kind.STATISTIC, Kind.LOCAL, Kind.COUNT) if kind in kinds), Kind.UNIFORM)
        term = _merged(kind, terms)
        if kind is Kind.LOCAL:
            return _as_local(term)
        numbers = [index for index in range(len(call.arguments)) if self.growth.of_argument(call, index) != 0]
        if numbers == [operators.fill_position(call)] and self.growth.of_argument(call, numbers[0]) == 1:
            return self._sum(Term(Kind.SAMPLES), result, call, Reduction())
        if numbers == [1] and operators.is_scaling(call) and (site := self._scaling(call, result)):
            per = _without_factor(site.size) if terms[0].per is Per.NOTHING and site.degree == -1 else Per.MIXED
            kind = Kind.COUNT if kind is Kind.UNIFORM else kind
            return replace(_with_site(term, site), kind=kind, per=per, grows=site.degree == 1)
        if numbers:
            return self._nonlinear(call, replace(term, kind=Kind.STATISTIC), terms)
        if kind is Kind.UNIFORM:
            return term
        if operators.is_additive(call):
            return self._addition(call, term, operands, terms)
        if operators.is_product(call):
            return self._product(call, term, operands, terms)
        return term if kind is Kind.COUNT else self._nonlinear(call, term, terms)

    def _addition(self, call: Call, term: Term, operands: Sequence[Value], terms: Sequence[Term]) -> Term:
        condition = operators.condition_of(call)
        if isinstance(condition, Value) and self._terms[condition].kind not in _COEFFICIENTS:
            return self._nonlinear(call, term, terms)
        for operand in operands:
            if self._terms[operand].kind is Kind.LOCAL:
                term = _with_site(term, Mixing(operand, call))
        pers = {each.per for each in terms if each.kind is not Kind.UNIFORM}
        per = pers.pop() if len(pers) == 1 else Per.MIXED
        # A constant is its own mean, but neither a sum nor a ratio whose count may be 0.
        has_constant = operators.adds_number(call) or any(each.kind is Kind.UNIFORM for each in terms)
        return replace(term, per=Per.MIXED if has_constant and isinstance(per, Per | Value) else per)

    def _product(self, call: Call, term: Term, operands: Sequence[Value], terms: Sequence[Term]) -> Term:
        varying = [each for each in terms if each.kind is not Kind.UNIFORM]
        divisor = terms[1] if operators.is_division(call) and len(terms) == 2 else None
        if divisor is not None and divisor.kind is Kind.UNIFORM and divisor.has_setting and terms[0].grows:
            # Nothing shows whether the divisor counts this micro-batch or the global batch.
            return replace(term, kind=Kind.STATISTIC, obstacle=term.obstacle or call)
        if len(varying) == 1 and varying[0] is not divisor and isinstance(call.arguments[0], Value):
            return replace(term, per=varying[0].per)
        if divisor is not None and divisor.kind is not Kind.UNIFORM:
            term = replace(term, grows=terms[0].grows and not divisor.grows)
            is_scalar = operators.elements_of(operands[1]) == 1
            if terms[0].per is Per.NOTHING and divisor.kind in _GLOBAL and is_scalar and not divisor.has_gradient:
                obstacle = term.obstacle or (call if divisor.kind is Kind.STATISTIC else None)
                return replace(term, per=operands[1], divisors=term.divisors | {operands[1]}, obstacle=obstacle)
        factors = [each for each in terms if each.kind not in _COEFFICIENTS]
        if not factors or (len(factors) == 1 and factors[0] is not divisor):
            return term
        # A router's balance loss multiplies its experts' loads, which have no gradient, by their probabilities.
        is_balance = divisor is None and term.is_of_vectors and not all(each.has_gradient for each in factors)
        return _as_local(term) if is_balance else self._nonlinear(call, term, terms)

    @staticmethod
    def _nonlinear(call: Call, term: Term, terms: Sequence[Term]) -> Term:
        is_of_vectors = term.is_of_vectors and any(each.kind is Kind.STATISTIC for each in terms)
        if is_of_vectors and call.autograd.in_model:
            return _as_local(term)
        return replace(term, obstacle=term.obstacle or call)
