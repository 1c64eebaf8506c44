"""Multiplying q·k in 8 bits, with smoothed keys, after SageAttention (arXiv 2410.02367).

    s q·k ≈ s [q]·[k − μ] + s q·μ

[x] rounds each token to 255 levels of its own, and μ is the head's mean key. What all keys share
would use up those levels, and is the same for a whole row of logits, so it only enters its
log-sum-exp.
"""

import functools
from collections.abc import Callable
from typing import Literal, get_args

from torch import Tensor

from diffattn.kernels.planning.plan import EMPTY, Backend, Plan

Precision = Literal["full", "int8"]
PRECISIONS = get_args(Precision)
Attend = Callable[[Tensor, Tensor, Tensor, Plan, float], tuple[Tensor, Tensor]]


def in_precision(plan: Plan, precision: str, k: Tensor, backend: Backend) -> Plan:
    """Return `plan` unchanged for "full" precision, and with `mean_key` filled in for "int8".

    A backend multiplies q and k in 8 bits whenever the plan has a `mean_key`.
    """
    if precision == "full":
        return plan
    counts = (plan.keys != EMPTY).sum(-1, keepdim=True).float().mT
    total = counts @ backend.moments(k, plan.keys)[0]
    return plan._replace(mean_key=total / counts.sum(-1, keepdim=True).clamp(min=1))


def rounded(x: Tensor) -> Tensor:
    """Return x as floats after int8 rounding, with a separate scale for each token."""
    step = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return (x / step + 0.5).floor_().mul_(step)


def simulating(attend: Attend) -> Attend:
    """Wrap a backend's `attend` so that it imitates int8 attention with floats.

    If the plan asks for int8, the returned function rounds q and k before it calls `attend`.
    """

    @functools.wraps(attend)
    def wrapper(q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float) -> tuple[Tensor, Tensor]:
        if (mean := plan.mean_key) is None:
            return attend(q, k, v, plan, scale)
        queries, plan = rounded(q.float()), plan._replace(mean_key=None, packed=())
        out, lse = attend(queries, rounded(k - mean).add_(mean), v.float(), plan, scale)
        return out.to(v.dtype), lse + scale * ((q - queries) @ mean.mT)[..., 0]

    return wrapper
