"""LSTM, GRU and plain RNN layers and their cells, unrolled into operators that every device has.

PyTorch's own would be traced to a oneDNN operator whose workspace has no known size, or lose their dropout.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

# The hidden state, and for an LSTM the cell state. Each is [batch, width].
State = tuple[Tensor, ...]
# Takes the input's and the hidden state's shares of the gates, and the old state.
Cell = Callable[[Tensor, Tensor, State], State]


def _lstm(of_input: Tensor, of_hidden: Tensor, state: State) -> State:
    admit, forget, candidate, emit = (of_hidden + of_input).chunk(4, 1)
    cell = forget.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell


def _gru(of_input: Tensor, of_hidden: Tensor, state: State) -> State:
    inputs, hiddens = of_input.chunk(3, 1), of_hidden.chunk(3, 1)
    reset, keep = (hiddens[0] + inputs[0]).sigmoid(), (hiddens[1] + inputs[1]).sigmoid()
    candidate = (inputs[2] + hiddens[2] * reset).tanh()
    return ((state[0] - candidate) * keep + candidate,)


def _tanh(of_input: Tensor, of_hidden: Tensor, _state: State) -> State:
    return ((of_hidden + of_input).tanh(),)


def _relu(of_input: Tensor, of_hidden: Tensor, _state: State) -> State:
    return ((of_hidden + of_input).relu(),)


def _as_state(hx: Tensor | Sequence[Tensor]) -> State:
    return (hx,) if isinstance(hx, Tensor) else tuple(hx)


def _one_step(
    cell: Cell,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor | State:
    state = _as_state(hx)
    torch._check(state[0].shape[0] == input.shape[0], lambda: "the input and the hidden state differ in batch size")
    state = cell(linear(input, w_ih, b_ih), linear(state[0], w_hh, b_hh), state)
    return state[0] if isinstance(hx, Tensor) else state


@dataclass(frozen=True)
class _Direction:
    """One direction of one layer."""

    cell: Cell
    weights: Sequence[Tensor]
    biases: Sequence[Tensor | None]
    projection: Tensor | None

    def run(self, sequence: Tensor, state: State) -> tuple[Tensor, State]:
        """`sequence` is [length, batch, width]. If its length varies, the loop is unrolled to the maximum.

        The surplus steps repeat the last input, and leave the state as it is.
        """
        length = sequence.shape[0]
        gates = linear(sequence, self.weights[0], self.biases[0])
        is_real = None
        if isinstance(length, torch.SymInt):
            steps = torch.arange(int(length.node.shape_env.bound_sympy(length.node.expr).upper))
            is_real = steps < length
            gates = gates.index_select(0, torch.where(is_real, steps, is_real.sum() - 1))
        outputs = []
        for step, of_input in enumerate(gates.unbind(0)):
            new = self.cell(of_input, linear(state[0], self.weights[1], self.biases[1]), state)
            if self.projection is not None:
                new = linear(new[0], self.projection), *new[1:]
            outputs.append(new[0])
            if is_real is not None and step > 0:
                new = tuple(torch.where(is_real[step], *pair) for pair in zip(new, state, strict=True))
            state = new
        output = torch.stack(outputs)
        return output if is_real is None else output.index_select(0, torch.arange(length)), state


def _layers(
    cell: Cell,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    if isinstance(has_biases, Sequence):
        raise RuntimeError("a PackedSequence has a shape that depends on the data; pad the batch, and mask the loss")
    directions = 2 if bidirectional else 1
    each = len(params) // (num_layers * directions)
    sequence = input.transpose(0, 1) if batch_first else input
    finals = []
    for layer in range(num_layers):
        if layer > 0:
            sequence = torch.dropout(sequence, dropout, train)
        outputs = []
        for number in range(layer * directions, (layer + 1) * directions):
            own = params[number * each : (number + 1) * each]
            direction = _Direction(
                cell, own[:2], own[2:4] if has_biases else (None, None), own[-1] if each % 2 else None
            )
            is_reverse = number % directions == 1
            first = tuple(part[number] for part in _as_state(hx))
            output, final = direction.run(sequence.flip(0) if is_reverse else sequence, first)
            outputs.append(output.flip(0) if is_reverse else output)
            finals.append(final)
        sequence = torch.cat(outputs, 2) if bidirectional else outputs[0]
    return sequence.transpose(0, 1) if batch_first else sequence, *map(torch.stack, zip(*finals, strict=True))


_CELLS: dict[str, Cell] = {"lstm": _lstm, "gru": _gru, "rnn_tanh": _tanh, "rnn_relu": _relu}
REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    **{getattr(torch, name): functools.partial(_layers, cell) for name, cell in _CELLS.items()},
    **{getattr(torch, name + "_cell"): functools.partial(_one_step, cell) for name, cell in _CELLS.items()},
}
