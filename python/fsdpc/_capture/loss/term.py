"""What a value of a forward graph is to the global batch."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace

import sympy

from ..graph import Call, Read, Size, Value, View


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
class Summary(Site):
    """A count that is no sum but follows from sums, as `any` and `std` do."""


@dataclass(frozen=True, eq=False)
class Reweighting(Site):
    """A mean over `old` elements, which a dimension that varies has turned into one over `new`."""

    old: Size
    new: Size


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
    # For a statistic: the power of the number of samples to which it is about proportional.
    degree: float = 0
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
    # For samples: where a term of the loss was spread over them, if only linear calls have followed.
    spread: View | Call | None = None
    # For a local statistic: where it became one, if it may only stand beside another term, as a balance loss does.
    auxiliary: Call | None = None
    # For a statistic: whether a sum in it flows into a layer of the model.
    feeds_layer: bool = False
    # Whether it comes of a router's probabilities or choices, with no layer and no labels since.
    is_routed: bool = False
    # Whether it comes of a tensor with an element for each pair of samples.
    is_of_pairs: bool = False
    # For samples: whether a statistic was added to them after the last layer.
    is_centred: bool = False
    # Whether it is the logarithm of a sum over the batch, or samples that such a logarithm has shifted.
    is_logarithmic: bool = False
    # For samples: whether it has those of one iteration of a Python loop only.
    is_piece: bool = False
    # Whether a collective has given all ranks what it comes of.
    is_shared: bool = False


COEFFICIENTS = (Kind.UNIFORM, Kind.COUNT)
GLOBAL = (Kind.COUNT, Kind.STATISTIC)


def without_factor(size: Size | float) -> Size:
    """Weights that differ by a constant factor give the same mean."""
    return size.as_content_primitive()[1] if isinstance(size, sympy.Expr) else 1


def merged(kind: Kind, terms: Sequence[Term]) -> Term:
    has_samples = kind is Kind.SAMPLES
    # Of a statistic, these are properties of all its parts; of samples, of any.
    parts = [term for term in terms if term.kind in ((Kind.SAMPLES,) if has_samples else (Kind.STATISTIC, Kind.LOCAL))]
    joined = any if has_samples or not parts else all
    auxiliaries = [term.auxiliary for term in terms if term.kind is Kind.LOCAL and not has_samples]
    return Term(
        kind,
        is_from_batch=all(term.is_from_batch for term in terms),
        has_gradient=any(term.has_gradient for term in terms),
        grows=any(term.grows for term in terms),
        degree=0 if has_samples else max((term.degree for term in terms), key=abs, default=0),
        is_of_vectors=all(term.is_of_vectors for term in terms if term.kind is Kind.STATISTIC),
        has_setting=any(term.has_setting for term in terms),
        sites=frozenset().union(*(term.sites for term in terms)),
        local_sites=frozenset().union(*(term.local_sites for term in terms)),
        divisors=frozenset().union(*(term.divisors for term in terms)),
        obstacle=next((term.obstacle for term in terms if term.obstacle), None),
        spread=next((term.spread for term in terms if term.spread and has_samples), None),
        auxiliary=auxiliaries[0] if auxiliaries and all(auxiliaries) else None,
        feeds_layer=not has_samples and any(term.feeds_layer for term in terms),
        is_routed=joined(term.is_routed for term in parts),
        is_of_pairs=joined(term.is_of_pairs for term in parts),
        is_centred=has_samples and any(term.is_centred for term in terms),
        is_shared=any(term.is_shared for term in terms),
        is_logarithmic=any(term.is_logarithmic for term in terms),
    )


def keeping(term: Term, kept: frozenset[Site]) -> Term:
    return term if kept == term.sites else replace(term, sites=kept, local_sites=term.local_sites | term.sites - kept)


def as_local(term: Term, auxiliary: Call | None = None) -> Term:
    return replace(
        keeping(term, frozenset()),
        kind=Kind.LOCAL,
        per=Per.MIXED,
        grows=False,
        degree=0,
        divisors=frozenset(),
        obstacle=None,
        spread=None,
        auxiliary=None if term.feeds_layer else auxiliary or term.auxiliary,
    )


def with_site(term: Term, site: Site | None) -> Term:
    return term if site is None else replace(term, sites=term.sites | {site})
