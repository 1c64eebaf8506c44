"""The kernels' formulas in float64, with the whole attention matrix. Slow, for checking only.

Nothing here is shared with the fast code.
"""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Blocks = list[list[int]]


def attention(
    q: Tensor, k: Tensor, v: Tensor, allowed: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """Masked softmax attention, and its log-sum-exp."""
    logits = (scale * q.double() @ k.double().mT).masked_fill(~allowed, -math.inf)
    return logits.softmax(-1).nan_to_num() @ v.double(), logits.logsumexp(-1)


def runs(tokens: Sequence[int], size: int) -> Blocks:
    return [list(tokens[start : start + size]) for start in range(0, len(tokens), size)]


def pisa_selection(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_blocks: Blocks,
    key_blocks: Blocks,
    density: float,
    scale: float,
    bias: bool = False,
) -> Blocks:
    """For each query block of one head, the key blocks that PISA computes exactly."""
    q, k, v = q.double(), k.double(), v.double()
    count = max(1, math.floor(density * len(key_blocks) + 1e-9))
    live = [j for j, block in enumerate(key_blocks) if block]
    if not live:
        return [[] for _ in query_blocks]
    k_means = torch.stack([k[key_blocks[j]].mean(0) for j in live])
    norms = torch.stack([_moment(k, v, key_blocks[j]).norm() for j in live])
    scores = [
        scale * k_means @ q[block].mean(0) + bias * (norms + 1e-5).log() for block in query_blocks
    ]
    return [sorted(live[j] for j in row.argsort(descending=True)[:count]) for row in scores]


def _moment(k: Tensor, v: Tensor, block: list[int]) -> Tensor:
    """C_j = Σ (k_n − k̄_j)ᵀ v_n."""
    return (k[block] - k[block].mean(0)).T @ v[block]


def pisa_terms(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_blocks: Blocks,
    key_blocks: Blocks,
    selection: Blocks,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """One head's logits under PISA, which of them are approximate, and the term s·qC/T.

    An approximated key takes its block's mean logit. Tokens in no block stay exact.
    """
    q, k, v = q.double(), k.double(), v.double()
    logits = scale * q @ k.T
    approximate = torch.zeros_like(logits, dtype=torch.bool)
    block_means = logits.clone()
    for j, keys in enumerate(key_blocks):
        block_means[:, keys] = logits[:, keys].mean(1, keepdim=True)
        rows = [
            i
            for block, kept in zip(query_blocks, selection, strict=True)
            if j not in kept
            for i in block
        ]
        approximate[torch.tensor(rows, dtype=torch.int64)[:, None], keys] = True
    moment = sum((_moment(k, v, block) for block in key_blocks if block), k.T @ v * 0)
    first_order = scale * q @ moment / max(1, sum(map(len, key_blocks)))
    return torch.where(approximate, block_means, logits), approximate, first_order


def _weights(
    q: Tensor, k: Tensor, query_blocks: Blocks, key_blocks: Blocks, tilt: float
) -> list[Tensor]:
    """Within each key block: equal, or with the scale as `tilt`, the mean query's attention."""
    mean_query = sum((q[rows].mean(0) / len(query_blocks) for rows in query_blocks), 0 * q[0])
    return [(tilt * k[block] @ mean_query).softmax(0) for block in key_blocks]


def summaries(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_blocks: Blocks,
    key_blocks: Blocks,
    scale: float,
    refine: bool,
) -> tuple[Tensor, Tensor]:
    """For each key of one head the mean key of its block, and the slope C, 0 unless refined."""
    means, slope = torch.zeros_like(k), k.new_zeros(k.shape[1], v.shape[1])
    weights = _weights(q, k, query_blocks, key_blocks, refine * scale)
    for keys, w in zip(key_blocks, weights, strict=True):
        means[keys] = w @ k[keys]
        slope = slope + len(keys) * (k[keys] - w @ k[keys]).T * w @ v[keys]
    return means, refine * slope / max(1, sum(map(len, key_blocks)))


def grouped_selection(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_blocks: Blocks,
    key_blocks: Blocks,
    density: float,
    scale: float,
    refine: bool = False,
) -> Blocks:
    """For each query block of one head, the key blocks that "grouped" computes exactly."""
    q, k = q.double(), k.double()
    live = [j for j, block in enumerate(key_blocks) if block]
    weights = _weights(q, k, query_blocks, key_blocks, refine * scale)
    spreads = [
        w @ (k[keys] - w @ k[keys]) ** 2 for w, keys in zip(weights, key_blocks, strict=True)
    ]
    errors = {}
    for i, rows in enumerate(query_blocks):
        mass = torch.tensor(
            [(scale * k[key_blocks[j]] @ q[rows].mean(0)).logsumexp(0).item() for j in live],
            dtype=q.dtype,
        )
        for j, log_share in zip(live, mass.log_softmax(0), strict=True):
            variance = q[rows].var(0, correction=0) @ spreads[j]
            errors[i, j] = (log_share + (variance + 1e-30).log()).item()
        if live:
            errors[max(((i, j) for j in live), key=errors.__getitem__)] = math.inf
    budget = len(query_blocks) * max(1, math.floor(density * len(key_blocks) + 1e-9))
    chosen = sorted(errors, key=errors.__getitem__, reverse=True)[:budget]
    return [[j for row, j in chosen if row == i] for i in range(len(query_blocks))]


def adaptive_scores(
    q: Tensor, k: Tensor, v: Tensor, query_blocks: Blocks, key_blocks: Blocks, scale: float
) -> Tensor:
    """Return the log of the squared error that "adaptive" expects of each pair of one head."""
    q, k, v = q.double(), k.double(), v.double()
    weights = _weights(q, k, query_blocks, key_blocks, scale)

    def moments(x: Tensor) -> tuple[Tensor, Tensor]:
        blocks = [(w, x[keys]) for w, keys in zip(weights, key_blocks, strict=True)]
        means = [w @ rows for w, rows in blocks]
        return torch.stack(means), torch.stack([w @ (rows - w @ rows) ** 2 for w, rows in blocks])

    (k_means, k_variances), (v_means, v_variances) = moments(k), moments(v)
    sizes = q.new_tensor([len(keys) for keys in key_blocks])
    sizes = sizes / sizes.sum().clamp(min=1)
    variance_of_keys = sizes @ (k_variances + (k_means - sizes @ k_means) ** 2)
    scores = []
    for rows in query_blocks:
        probe, variance = scale * q[rows].mean(0), scale**2 * q[rows].var(0, correction=0)
        mass = torch.stack([(k[keys] @ probe).logsumexp(0) for keys in key_blocks])
        shares = (mass / (1 + 0.2 * variance @ variance_of_keys).sqrt()).softmax(0).nan_to_num()
        centre, distances = shares @ k_means, (v_means - shares @ v_means).square().sum(1)
        for j, keys in enumerate(key_blocks):
            for n in set(rows) & set(keys) if len(q) == len(k) else ():
                total = mass.logsumexp(0) + (scale * q[n] - probe) @ centre
                shares[j] = max(shares[j], (scale * q[n] @ k[n] - total).clamp(max=0).exp())
        spread = (k_variances @ variance) * (distances + v_variances.sum(1))
        scores.append(2 * shares.log() + (spread + 1e-30).log())
    table = torch.stack(scores)
    return table.scatter(1, table.argmax(1, keepdim=True), math.inf)


def adaptive_selection(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_blocks: Blocks,
    key_blocks: Blocks,
    density: float,
    scale: float,
) -> Blocks:
    """For each query block of a head that was given this density, the exact key blocks."""
    scores = adaptive_scores(q, k, v, query_blocks, key_blocks, scale)
    chosen = scores.flatten().argsort(descending=True, stable=True)[
        : round(density * scores.numel())
    ]
    pairs = [divmod(n, len(key_blocks)) for n in chosen.tolist()]
    return [[j for row, j in pairs if row == i] for i in range(len(query_blocks))]


def grouped_terms(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_blocks: Blocks,
    key_blocks: Blocks,
    selection: Blocks,
    scale: float,
    refine: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """As `pisa_terms`, for "grouped": the last is the correction of the tail's value.

    An approximated block's mass is spread over its keys in the proportions of `_weights`.
    """
    q, k, v = q.double(), k.double(), v.double()
    logits = scale * q @ k.T
    approximate = torch.zeros_like(logits, dtype=torch.bool)
    corrections = q.new_zeros(len(q), v.shape[1])
    weights = _weights(q, k, query_blocks, key_blocks, refine * scale)
    live = [(j, keys, weights[j]) for j, keys in enumerate(key_blocks) if keys]
    means, slope = summaries(q, k, v, query_blocks, key_blocks, scale, refine)
    for block, kept in zip(query_blocks, selection, strict=True):
        rows, probe = torch.tensor(block)[:, None], q[block].mean(0)
        tail = [(keys, w) for j, keys, w in live if j not in kept]
        for keys, w in tail:
            mass = (scale * k[keys] @ probe).logsumexp(0)
            mass = mass + scale * (q[block] - probe) @ means[keys[0]]
            logits[rows, keys] = mass[:, None] + w.log()
            approximate[rows, keys] = True
        if tail:
            shares = (scale * torch.cat([k[keys] for keys, _ in tail]) @ probe).softmax(0)
            missed = shares @ torch.cat([v[keys] - w @ v[keys] for keys, w in tail])
            corrections[block] = missed + scale * (q[block] - probe) @ slope
    return logits, approximate, corrections


def in_8_bits(q: Tensor, k: Tensor, visible: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """One head's q and k as precision="int8" rounds them, and what q·k then lacks in each row."""

    def rounded(x: Tensor) -> Tensor:
        step = x.abs().amax(1, keepdim=True) / 127
        return (x / step).round().nan_to_num() * step

    q, k = q.double(), k.double()
    mean = k[list(visible)].mean(0)
    return rounded(q), rounded(k - mean) + mean, (q - rounded(q)) @ mean


def output(
    logits: Tensor, approximate: Tensor, correction: Tensor, v: Tensor
) -> tuple[Tensor, Tensor]:
    """From the terms of either variant to one head's output and log-sum-exp."""
    p = logits.softmax(-1).nan_to_num()
    return p @ v.double() + (p * approximate).sum(-1, keepdim=True) * correction, logits.logsumexp(
        -1
    )


# The selection and the terms of each variant.
VARIANTS: dict[str, tuple[Callable[..., Blocks], Callable[..., tuple[Tensor, Tensor, Tensor]]]] = {
    "grouped": (grouped_selection, grouped_terms),
    "refined": (
        functools.partial(grouped_selection, refine=True),
        functools.partial(grouped_terms, refine=True),
    ),
    "adaptive": (adaptive_selection, functools.partial(grouped_terms, refine=True)),
    "pisa": (pisa_selection, pisa_terms),
    "pisa-bias": (functools.partial(pisa_selection, bias=True), pisa_terms),
}


def piecewise(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_blocks: Blocks,
    key_blocks: Blocks,
    density: float,
    scale: float,
    variant: str,
    hidden: Sequence[int] = (),
) -> tuple[Tensor, Tensor]:
    """One head of piecewise attention on given blocks. No query sees the `hidden` keys."""
    select, terms = VARIANTS[variant]
    head = (q, k, v, query_blocks, [[n for n in block if n not in hidden] for block in key_blocks])
    logits, approximate, correction = terms(*head, select(*head, density, scale), scale)
    logits[:, list(hidden)] = -math.inf
    out, lse = output(logits, approximate, correction, v)
    if variant in ("refined", "adaptive"):
        bound = v.double().index_fill(0, torch.tensor(hidden, dtype=torch.int64), 0).abs().amax(0)
        out = out.clamp(-bound, bound)
    return out, lse
