"""Ends a traced forward pass with its tallies and its backward pass."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ...errors import CaptureError
from ..backward import Gradients, autograd_nodes, is_custom_function
from ..data.regions import Regions
from ..graph import EXCHANGE, BackwardStart, Call, Graph, Origin, Size, TensorType, Value, View, live_nodes, to_size
from ..growth import Growth
from ..lookups import Frequencies
from ..probe import Probe
from ..python_state.watch import paused
from ..recorder import Recorder
from . import operators
from .builder import Builder, float64
from .counts import Counts
from .linearity import nonlinear_calls
from .results import results_of
from .rewrite import Rewrite
from .tables import tables_of, use_of_length
from .term import Kind
from .terms import Terms
from .totals import Totals
from .weighting import Share, Underivable, Weighting


def _is_mean_over_labels(terms: Terms, value: Value) -> bool:
    def source_of(value: Value) -> object:
        node = terms.producers[value]
        if isinstance(node, View):
            return source_of(node.source)
        return source_of(node.operands()[0]) if isinstance(node, Call) and node.operator == "aten._to_copy" else node

    ratio = source_of(value)
    if not isinstance(ratio, Call) or not operators.is_division(ratio) or not isinstance(terms[value].per, Value):
        return False
    total = source_of(ratio.operands()[0])
    return isinstance(total, Call) and operators.is_over_labels(total)


def _may_hide_counts(blind: Terms, value: Value) -> bool:
    """With no sizes to go by, a count for each class looks like a number for each sample."""
    return any(
        blind[result].kind is Kind.SAMPLES and blind[result].is_from_batch and not blind.layers.is_fed_by(result)
        for node in live_nodes(list(dict.fromkeys(blind.producers.values())), [value])
        if isinstance(node, Call) and node.results and operators.may_reduce(node)
        for result in node.results
    )


def _scale_output(output: int, factor: Tensor, gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(g if g is None or n != output else (g * factor).to(g.dtype) for n, g in enumerate(gradients))


class Loss:
    """What a loss function returned, while the trace is still running."""

    def __init__(self, returned: object, graph: Graph, recorder: Recorder, regions: Regions) -> None:
        self._graph, self._recorder, self._regions = graph, recorder, regions
        results = results_of(returned)
        self._root = results["loss"].number
        self._values = {name: self._value_of(result.number) for name, result in results.items()}
        self._given_counts = {name: self._value_of(r.count) for name, r in results.items() if r.count is not None}

    def values(self) -> list[Value]:
        return [*self._values.values(), *self._given_counts.values()]

    def _value_of(self, tensor: Tensor) -> Value:
        with paused(), torch._C.DisableTorchFunction():
            return self._recorder.value_of(tensor, Origin())

    def finish(
        self, probe: Probe, gradients: Gradients | None, has_hooks: bool, frequencies: Sequence[Frequencies]
    ) -> None:
        """Adds the tallies and reports to the graph and, with `gradients`, the backward pass."""
        graph = self._graph
        with paused():
            terms, samples = self._analyse(probe)
        step = Builder(
            graph.nodes, getattr(terms.producers[self._values["loss"]], "origin", Origin()), graph.may_be_zero
        )
        nodes = autograd_nodes(self._root)
        counts, totals = Counts(graph, step), Totals(graph, terms, step, samples)
        weighting = Weighting(terms, step, counts, samples, nodes)
        share = self._report_loss(terms, weighting, totals)
        for name in list(self._values)[1:]:
            graph.reports[f"metrics/{name}"] = self._metric(name, weighting, totals)

        # Starting from the total saves a pass over each gradient. But that could overflow float16, and a user's hook
        # or function may clip. There, backward gets the very numbers that it would on the global batch.
        has_user_backward = has_hooks or any(map(is_custom_function, nodes.values()))
        has_float16 = any(value.type.dtype == torch.float16 for value in terms.producers)
        is_global = terms.is_from_batch(share.weight)
        # Backward's collectives add up the ranks' gradients, so all must have one scale.
        communicates = any(isinstance(node, Call) and node.operator == EXCHANGE for node in graph.nodes)
        scale = None
        if gradients is not None and (has_user_backward or has_float16) and (is_global or not communicates):
            weight = counts.total(share.weight) if is_global else step.wide(share.weight)
            scale = step.unless_zero(weight, weight, 1)
        for each in frequencies if gradients is not None else ():
            # Indices that do not grow with the batch, such as positions, are looked up once for all of it.
            if (degree := terms.growth.of_value(each.indices)) in (0, 1) and terms.is_from_batch(each.indices):
                each.total = counts.total(each.own) if degree else each.own
        counts.close()
        graph.nodes.append(BackwardStart())
        if gradients is None:
            self._regions.drop_conditions(graph.nodes, share.rewrite)
            return
        if communicates and share.needs_weight:
            self._refuse("loss", "a rank whose count is 0 would pass NaN to the others in backward's collectives")
        if not self._root.requires_grad:
            raise CaptureError("the loss does not depend on any parameter that is trained")
        for (number, output), factor in share.gradient_factors.items():
            if number in nodes:
                nodes[number].register_prehook(
                    functools.partial(_scale_output, output, self._recorder.tensor_of(factor))
                )
        start = len(graph.nodes)
        graph.used_if = self._regions.gates.close(self._root, gradients.names)
        seed = self._run_backward(gradients, step, share, scale)
        self._regions.drop_conditions(graph.nodes, share.rewrite)
        if not has_user_backward:
            return
        for call in nonlinear_calls(live_nodes(graph.nodes[start:], graph.gradients.values()), seed):
            if not (is_global and operators.is_pointwise(call) and terms.growth.of_value(call.results[0])):
                graph.indivisible = graph.indivisible or (
                    f"{call.autograd.user_line}: a hook or a custom backward applies {call.operator} to a gradient, "
                    "which it would see for one micro-batch only; to clip, pass max_grad_norm, and to add to the "
                    "gradient, add a term to the loss"
                )

    def _analyse(self, probe: Probe) -> tuple[Terms, Size]:
        """Also returns the number of samples."""
        graph, growth = self._graph, probe.from_symbols(self._graph)
        derived = {name: value for name, value in self._values.items() if name not in self._given_counts}
        if growth is None:
            blind = Terms(graph, Growth())
            if all(_is_mean_over_labels(blind, v) and not _may_hide_counts(blind, v) for v in derived.values()):
                return blind, to_size(probe.samples)
            growth = probe.from_comparison(graph)
        tables = tables_of(graph, growth) - probe.tables
        for key, (name, value) in itertools.product(sorted(tables), derived.items()):
            if call := use_of_length(graph, growth, probe, key, [value]):
                self._refuse(
                    name,
                    f"{call.origin}: nothing shows whether the rows of '{key}' are the same in all micro-batches, as "
                    "a buffer's would be, or add up over them",
                )
        if tables and not graph.indivisible:
            return self._analyse(probe.with_tables(tables))
        return Terms(graph, growth), to_size(probe.samples)

    def _plain_share(self, name: str, weighting: Weighting) -> Share | None:
        if name in self._given_counts:
            return Share(self._values[name], self._given_counts[name], Rewrite(Builder([], Origin())))
        return weighting.without_counts(self._values[name])

    def _linear_share(self, name: str, weighting: Weighting) -> Share:
        """Without one, the step is still right as long as its batch is not divided."""
        try:
            return weighting.with_counts(self._values[name])
        except Underivable as error:
            self._refuse(name, str(error))
        return weighting.of_mean(self._values[name])

    def _refuse(self, name: str, cause: str) -> None:
        self._graph.indivisible = self._graph.indivisible or (
            f"the value of '{name}' on the global batch cannot be derived from its parts: {cause}; return it as "
            "(sum, count), which the step adds up over all micro-batches and then divides"
        )

    def _report_loss(self, terms: Terms, weighting: Weighting, totals: Totals) -> Share:
        graph, value = self._graph, self._values["loss"]
        term, share, late = terms[value], self._plain_share("loss", weighting), None
        if term.kind is Kind.LOCAL and term.auxiliary and "loss" not in self._given_counts:
            self._refuse("loss", f"{term.auxiliary.origin}: all of it is a function of statistics of the batch")
        # A divisor that needs the weights, and is more than a sum, is known only after the last micro-batch.
        if share is None and term.obstacle and isinstance(term.per, Value) and totals.can_defer(term.per):
            share = weighting.of_dividend(value)
            late = share and term.per
        share = share or self._linear_share("loss", weighting)
        total, graph.divisor = totals.tally("loss", share.total, share.weight)
        if late:
            graph.divisor = totals.ending.wide(totals.defer("count", late))
        graph.reports["loss"] = totals.ending.over(total, graph.divisor)
        graph.reports["count"] = graph.divisor if share.count is None else totals.tally("count", share.count, 1)[0]
        return share

    def _metric(self, name: str, weighting: Weighting, totals: Totals) -> Value:
        share, tally = self._plain_share(name, weighting), f"metrics/{name}"
        if share is None and totals.can_defer(self._values[name]):
            return totals.defer(tally, self._values[name])
        share = share or self._linear_share(name, weighting)
        return totals.ending.over(*totals.tally(tally, share.total, share.weight))

    def _run_backward(self, gradients: Gradients, step: Builder, share: Share, scale: Value | None) -> Value:
        """Returns the seed. With a `scale`, backward runs at that fraction of the total."""
        graph, tensor_of = self._graph, self._recorder.tensor_of
        if scale is None and share.seed == 1:
            seed = step.call("aten.ones_like", share.total, type=share.total.type)
        elif scale is None and isinstance(share.seed, Value):
            seed = step.call("aten.clone", step.wide(share.seed), type=float64())
        else:
            seed = step.wide(share.seed) if scale is None else step.over(share.seed, scale)
        graph.seed = seed
        start = len(graph.nodes)
        found = {name: self._value_of(g) for name, g in gradients.of([self._root], [tensor_of(seed)]).items()}
        share.rewrite.backward(graph.nodes[start:])
        for name, gradient in found.items():
            gradient = share.rewrite(gradient)
            if scale is not None:
                factor = step.narrow(scale, TensorType(gradient.type.dtype, (), ()))
                gradient = step.call("aten.mul.Tensor", gradient, factor, type=gradient.type.row_major())
            if share.needs_weight:
                gradient = step.unless_zero(step.wide(share.weight), gradient, 0)
            graph.gradients[name] = gradient
        return seed
