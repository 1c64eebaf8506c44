"""Choosing the exact blocks, and approximating the others.

Each variant returns the bitmap and the Tail for given blocks. With `exact` passed in it returns
the Tail alone anew, which is how gradients are computed.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, cast, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from diffattn.kernels.dense import softmax_with_lse
from diffattn.kernels.planning.blocks import gather, in_chunks
from diffattn.kernels.planning.plan import EMPTY, Backend, Blocked, Plan, Probing, Summaries, Tail

Variant = Literal["grouped", "pisa", "pisa-bias"]
VARIANTS = get_args(Variant)
GROUPED = ("grouped", "refined")  # below the public functions, refining makes a variant
ROWS_AT_ONCE = 512


def exact_block_count(density: float, blocks: int) -> int:
    # The epsilon keeps 0.29 * 100 from rounding down to 28.
    return min(blocks, max(1, math.floor(density * blocks + 1e-9)))


class Sparsity(NamedTuple):
    variant: str
    density: float
    text_blocks: Sequence[int] = (0, 0)  # the first blocks of queries, and of keys: always exact


def plan_piecewise(
    inputs: Blocked, sparsity: Sparsity, backend: Backend, exact: Tensor | None = None
) -> Plan:
    (q, _, _, queries, keys, _), (variant, density, (rows, columns)) = inputs, sparsity
    if rows == queries.shape[2] or columns == keys.shape[2]:
        return Plan(queries, keys, q.new_ones(*queries.shape[:3], keys.shape[2], dtype=torch.bool))
    if variant in GROUPED and hasattr(backend, "plan_grouped"):
        own_rows, own_columns = queries.shape[2] - rows, keys.shape[2] - columns
        left_out = own_rows * (own_columns - exact_block_count(density, own_columns))
        budget = queries.shape[2] * keys.shape[2] - left_out
        return backend.plan_grouped(inputs, (rows, columns), budget, variant == "refined")
    given = None if exact is None else exact[:, :, rows:, columns:]
    picture = inputs._replace(queries=queries[:, :, rows:], keys=keys[:, :, columns:])
    if variant in GROUPED:
        exact, tail = _probed(picture, sparsity, cast(Probing, backend), given)
    else:
        exact, tail = _pisa(picture, sparsity, backend, given)
    if rows or columns:
        exact = F.pad(exact, (columns, 0, rows, 0), value=True)
        tail = Tail(
            F.pad(tail.keys, (0, 0, columns, 0)),
            F.pad(tail.values, (0, 0, columns, 0)),
            F.pad(tail.log_weights, (columns, 0, rows, 0), value=-math.inf),
            tail.slope,
            None if tail.offsets is None else F.pad(tail.offsets, (0, 0, rows, 0)),
        )
    return Plan(queries, keys, exact, tail)


def _pisa(
    inputs: Blocked, sparsity: Sparsity, backend: Backend, exact: Tensor | None
) -> tuple[Tensor, Tail]:
    """PISA (arXiv 2602.01077): expand exp(s q·k) to first order around each block's mean key.

    o = (Σ e_n v_n + Σ_j n_j a_j (v̄_j + s qC/T)) / (Σ e_n + Σ_j n_j a_j),   a_j = exp(s q·k̄_j)
    """
    (q, k, v, queries, keys, scale), (variant, density, _) = inputs, sparsity
    k_mean, v_mean = backend.moments(k, keys)[0], backend.moments(v, keys)[0]
    counts = (keys != EMPTY).sum(-1).float()[..., None, :]
    if exact is None:
        scores = scale * backend.moments(q, queries)[0] @ k_mean.mT
        if variant == "pisa-bias":
            scores += (_covariance_norms(k, v, keys, k_mean) + 1e-5).log()[..., None, :]
        exact = backend.best(
            scores.masked_fill_(counts == 0, -math.inf), exact_block_count(density, keys.shape[2])
        )
    slope = backend.covariance(k, v, keys, k_mean) / counts.sum(-1, keepdim=True).clamp(min=1)
    return exact, Tail(k_mean, v_mean, torch.where(exact, -math.inf, counts.log()), slope=slope)


def _covariance_norms(k: Tensor, v: Tensor, keys: Tensor, k_mean: Tensor) -> Tensor:
    """‖C_j‖, from ‖DᵀV‖² = ⟨DDᵀ, VVᵀ⟩, which needs no dim × dim matrix for each block."""
    squares = []
    for chunk in in_chunks(keys, max(k.shape[3], keys.shape[3])):
        deviations = gather(k, keys[:, :, chunk]).float() - k_mean[:, :, chunk, None]
        values = gather(v, keys[:, :, chunk]).float()
        squares.append(((deviations @ deviations.mT) * (values @ values.mT)).sum((-2, -1)))
    return torch.cat(squares, dim=2).clamp(min=0).sqrt()


def _probed(
    inputs: Blocked, sparsity: Sparsity, backend: Probing, exact: Tensor | None
) -> tuple[Tensor, Tail]:
    """Attend exactly with each block's mean query q̄, and fit the tail so that it is right for q̄.

    Block j has the mass exp(L_ij + s (q − q̄_i)·k̄_j), where L_ij = ln Σ_{n∈j} exp(s q̄_i·k_n), and
    the value v̄_j + r_i, where r_i is what the mean values miss in q̄_i's own tail.

    To refine is to expand around the head's mean query and not around 0: it weighs the tokens in
    k̄_j and v̄_j, and the value gains s (q − q̄_i) C, where C is the covariance of k and v in blocks.
    """
    (q, k, v, queries, keys, scale), (variant, density, _) = inputs, sparsity
    q_mean, q_variance = backend.moments(q, queries)
    probes = scale * q_mean
    if variant == "refined":
        summaries = backend.tilted(probes.mean(2, keepdim=True), k, v, keys)
    else:
        summaries = Summaries(*backend.moments(k, keys), backend.moments(v, keys)[0])
    k_mean, k_variance, v_mean, slope = summaries
    mass = backend.probe_mass(probes, k, keys)
    if exact is None:
        exact = _most_in_error(mass, q_variance @ k_variance.mT, density, backend)

    mass = mass.masked_fill(exact, -math.inf)
    means_only, total = _averaged(v_mean, mass)
    shifts = torch.where(exact, -math.inf, -total.nan_to_num(neginf=0.0)[..., None])
    offsets = backend.probe_values(probes, k, v, keys, shifts) - means_only
    del shifts  # tables of block pairs are the largest things here
    if slope is not None:
        offsets = offsets - probes @ slope
    return exact, Tail(k_mean, v_mean, (-probes @ k_mean.mT).add_(mass), slope, offsets)


def _averaged(values: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """softmax(logits) @ values, and the log-sum-exp, with no temporary as large as the logits."""
    parts = (softmax_with_lse(rows) for rows in logits.split(ROWS_AT_ONCE, dim=2))
    means, totals = zip(*((shares @ values, total) for shares, total in parts), strict=True)
    return torch.cat(means, dim=2), torch.cat(totals, dim=2)


def _most_in_error(
    mass: Tensor, logit_variance: Tensor, density: float, backend: Backend
) -> Tensor:
    """Spend each head's budget on the pairs with the largest second-order term: share × variance.

    Every query block gets its best key block, and hard ones get more than easy ones.
    """
    scores = logit_variance.add_(1e-30).log_().add_(mass).sub_(mass.logsumexp(-1, keepdim=True))
    scores.nan_to_num_(-math.inf).scatter_(-1, scores.argmax(-1, keepdim=True), math.inf)
    budget = mass.shape[2] * exact_block_count(density, mass.shape[3])
    return backend.best(scores.flatten(2), budget).view(scores.shape)
