"""Keeping an edit to its processor's heads and guidance branch."""

import math
from dataclasses import replace
from typing import Any

from torch import Tensor

from diffattn.extend import (
    Bias,
    Call,
    Channels,
    ExtraKeys,
    Forbid,
    Gain,
    Inputs,
    Output,
    Probe,
    Recompute,
    Scale,
    Weight,
)


def scoped(edit: Any, call: Call) -> Any:
    """Return the edit changed so that it does nothing outside the call's `heads` and `branches`."""

    def within(value: float | Tensor, otherwise: float | Tensor) -> Any:
        given = value.to(call.attention.q.device) if isinstance(value, Tensor) else value
        return call.in_scope(given, otherwise)

    def output(out: Tensor, again: Recompute) -> Tensor | None:
        changed = edit.change(out, again)
        return None if changed is None else within(changed, out)

    match edit:
        case Inputs():
            return Inputs(lambda *qkv: (*map(within, edit.change(*qkv), qkv),))
        case Scale() | Gain() | Weight():
            return replace(edit, factor=within(edit.factor, 1.0))
        case Bias():
            return replace(edit, amount=within(edit.amount, 0.0))
        case Channels():
            return replace(edit, queries=within(edit.queries, 0.0))
        case ExtraKeys():
            bias = 0.0 if edit.query_bias is None else edit.query_bias
            return replace(edit, query_bias=within(bias, -math.inf))
        case Probe():
            return Probe(edit.keys, lambda seen: [scoped(x, call) for x in edit.respond(seen)])
        case Forbid():
            is_ours = call.batch.rows[edit.row].branch in call.branches
            return replace(edit, pairs=call.in_heads(edit.pairs & is_ours, otherwise=False))
        case Output():
            return Output(output)
    return edit
