"""
An ``nn.LSTM`` over a rollout in which episodes begin at any step.

torch's own routine cannot clear a state part-way, and autograd through single steps would build a weight-sized
gradient at each. Here a step costs one matrix product in each direction, and all else is done for all steps at once.
"""

from typing import Any

import torch as th
from torch import nn

State = tuple[list[th.Tensor], list[th.Tensor]]
"""h and c, each with a tensor for each layer."""


def step(lstm: nn.LSTM, inputs: th.Tensor, state: State) -> tuple[th.Tensor, State]:
    """The output of one step, and the state after it."""
    if not _is_plain(lstm):
        outputs, (h, c) = lstm(inputs[None], (th.stack(state[0]), th.stack(state[1])))
        return outputs[0], (list(h), list(c))
    # The module repacks its weights on each call, which for one step costs more than the step.
    hs, cs = [], []
    for weights, h, c in zip(lstm.all_weights, *state, strict=True):
        inputs, c = th.lstm_cell(inputs, (h, c), *weights)
        hs.append(inputs)
        cs.append(c)
    return inputs, (hs, cs)


def unroll(lstm: nn.LSTM, inputs: th.Tensor, state: State, kept: th.Tensor) -> tuple[th.Tensor, State]:
    """
    The output of each step and the state after it, as ``(steps, envs, units)`` tensors.

    :param inputs: ``(steps, envs, features)``
    :param state: That before the first step. It gets no gradient.
    :param kept: ``(steps, envs, 1)``: 0 where an episode begins, and so the state before it is cleared, else 1.
    """
    if not _is_plain(lstm):
        return _unroll_by_steps(lstm, inputs, state, kept)
    hs, cs = [], []
    for (input_weight, weight, *biases), h, c in zip(lstm.all_weights, *state, strict=True):
        gates = nn.functional.linear(inputs, input_weight, biases[0] + biases[1] if biases else None)
        inputs, c = _Recurrence.apply(gates, weight, h, c, kept)
        hs.append(inputs)
        cs.append(c)
    return inputs, (hs, cs)


def _unroll_by_steps(lstm: nn.LSTM, inputs: th.Tensor, state: State, kept: th.Tensor) -> tuple[th.Tensor, State]:
    outputs, states = [], []
    for row, keep in zip(inputs, kept, strict=True):
        output, state = step(lstm, row, ([h * keep for h in state[0]], [c * keep for c in state[1]]))
        outputs.append(output)
        states.append(state)
    hs, cs = ([th.stack(layer) for layer in zip(*part, strict=True)] for part in zip(*states, strict=True))
    return th.stack(outputs), (hs, cs)


def _is_plain(lstm: nn.LSTM) -> bool:
    hooks = lstm._forward_hooks or lstm._forward_pre_hooks or lstm._backward_hooks or lstm._backward_pre_hooks
    return type(lstm) is nn.LSTM and not (lstm.dropout or hooks or "forward" in vars(lstm))


class _Recurrence(th.autograd.Function):
    """
    One layer, given the inputs' share of the gates::

        i, f, g, o = sigmoid, sigmoid, tanh, sigmoid of (gates_t + weight @ h_{t-1})
        c_t        = f * c_{t-1} + i * g
        h_t        = o * tanh(c_t)
    """

    @staticmethod
    def forward(
        ctx: Any, gates: th.Tensor, weight: th.Tensor, h: th.Tensor, c: th.Tensor, kept: th.Tensor
    ) -> tuple[th.Tensor, th.Tensor]:
        gates, first, transposed = gates.clone(), (h, c), weight.T
        hs, cs = h.new_empty(len(gates), *h.shape), c.new_empty(len(gates), *c.shape)
        clears = (kept == 0).any(1).flatten().tolist()
        rows = zip(gates, gates[..., : 2 * h.shape[1]], *gates.chunk(4, 2), hs, cs, strict=True)
        for t, (all_gates, i_and_f, i, f, g, o, next_h, next_c) in enumerate(rows):
            if clears[t]:
                h, c = h * kept[t], c * kept[t]
            all_gates.addmm_(h, transposed)
            i_and_f.sigmoid_()
            c = th.mul(f, c, out=next_c).addcmul_(i, g.tanh_())
            h = th.tanh(c, out=next_h).mul_(o.sigmoid_())
        ctx.save_for_backward(gates, weight, hs, cs, *first, kept)
        ctx.clears = clears
        return hs, cs

    @staticmethod
    def backward(ctx: Any, d_hs: th.Tensor, d_cs: th.Tensor) -> tuple[th.Tensor | None, ...]:
        gates, weight, hs, cs, first_h, first_c, kept = ctx.saved_tensors
        i, f, g, o = gates.chunk(4, 2)
        earlier_hs, earlier_cs = th.cat([first_h[None], hs[:-1]]) * kept, th.cat([first_c[None], cs[:-1]]) * kept
        squashed = cs.tanh()
        # The slopes of c_t by the first three gates, and of h_t by the last. The loop scales them to derivatives.
        d_gates = th.addcmul(gates, gates, gates, value=-1)
        d_i, d_f, d_g, d_o = d_gates.chunk(4, 2)
        d_i.mul_(g)
        d_f.mul_(earlier_cs)
        th.addcmul(i, i * g, g, value=-1, out=d_g)
        d_o.mul_(squashed)
        h_by_c, c_by_earlier_c = th.addcmul(o, hs, squashed, value=-1), f * kept
        d_ifg = d_gates.unflatten(2, (4, -1))[:, :, :3].transpose(1, 2)

        d_h, d_c = d_hs.clone().unbind(), d_cs.clone().unbind()
        rows = enumerate(zip(d_gates, d_ifg, d_o, h_by_c, c_by_earlier_c, strict=True))
        for t, (d_all_gates, d_first_gates, d_last_gate, h_slope, c_slope) in reversed(list(rows)):
            d_first_gates.mul_(d_c[t].addcmul_(d_h[t], h_slope))
            d_last_gate.mul_(d_h[t])
            if t > 0:
                d_c[t - 1].addcmul_(d_c[t], c_slope)
                d_h[t - 1].addmm_(d_all_gates * kept[t] if ctx.clears[t] else d_all_gates, weight)
        return d_gates, d_gates.flatten(0, 1).T @ earlier_hs.flatten(0, 1), None, None, None
