"""The torch backend, which runs on any device, needs no compiler and is differentiable.

`planning.plan.Backend` and `PlanningBackend` document its functions.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from diffattn.kernels.dense import chunk_size, dense_attention, merged, softmax_with_lse, widen
from diffattn.kernels.planning import int8
from diffattn.kernels.planning.blocks import (
    block_of_each_token,
    empty_results,
    gather,
    in_chunks,
    scatter,
)
from diffattn.kernels.planning.plan import (
    EMPTY,
    BackwardInputs,
    BlockedInputs,
    Filter,
    Plan,
    SampledQueries,
    Summaries,
    Tail,
)
from diffattn.kernels.planning.token_grouping import group as group


@int8.simulating
def attend(q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float) -> tuple[Tensor, Tensor]:
    """Gather each query block's key blocks, and hand them to dense attention."""
    heads, query_blocks, key_blocks = plan.exact.shape[1:]
    queries, keys, values = (
        gather(x, slots).flatten(0, 2)
        for x, slots in ((q, plan.queries), (k, plan.keys), (v, plan.keys))
    )
    is_empty, exact = plan.keys.flatten(0, 2) == EMPTY, plan.exact.flatten(0, 2)
    out, lse = empty_results(q, v)
    for rows, width in _rows_of_like_width(exact, keys[0].numel()):
        head = rows // query_blocks  # counted through the batch
        is_chosen, chosen = exact[rows].float().topk(width)
        blocks = (head[:, None] * key_blocks + chosen).flatten()
        own_k, own_v = (
            x.index_select(0, blocks).view(len(rows), 1, -1, x.shape[2]) for x in (keys, values)
        )
        hidden = (is_empty[blocks] | (is_chosen.view(-1, 1) == 0)).view(len(rows), 1, 1, -1)
        own_q = queries.index_select(0, rows)[:, None]
        tokens, bias = plan.queries.flatten(0, 2)[rows], torch.where(hidden, -math.inf, 0.0)
        positions, floors, substitute = plan.filter or Filter()
        if positions is not None:
            key_tokens = plan.keys.flatten(0, 2)[blocks].view(len(rows), 1, -1)
            is_far = (positions[tokens][..., None] - positions[key_tokens]).abs() > 1
            bias = bias + torch.where(is_far[:, None], -math.inf, 0.0)
        if floors is None or substitute is None:
            part, part_lse = dense_attention(own_q, own_k, own_v, bias, scale, recompute=False)
        else:
            logits = scale * widen(own_q) @ widen(own_k).mT + bias
            is_low = logits < floors.flatten(0, 1)[head[:, None], tokens][:, None, :, None]
            shares, part_lse = softmax_with_lse(logits)
            low_share = (shares * is_low).sum(-1, keepdim=True)
            part = (shares * ~is_low) @ widen(own_v)
            part = part + low_share * substitute.flatten(0, 1)[head, None]
        if plan.tail is not None:
            part, part_lse = _with_tail(part, part_lse, scale * widen(own_q), plan.tail, rows, head)
        row, slot = (tokens != EMPTY).nonzero(as_tuple=True)
        places = (head[row] // heads, head[row] % heads, tokens[row, slot])
        out[places], lse[places] = part[row, 0, slot].to(out.dtype), part_lse[row, 0, slot]
    return out, lse


def gradients(
    q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float, upstream: BackwardInputs
) -> tuple[Tensor, Tensor, Tensor]:
    """Return dq, dk and dv, summed a few pairs of blocks at a time to bound the memory."""
    out_gradient, lse, delta = upstream
    per_query = torch.stack([lse, delta], dim=-1)
    qs, dos, numbers = (
        gather(x, plan.queries).flatten(0, 2).float() for x in (q, out_gradient, per_query)
    )
    ks, vs = (gather(x, plan.keys).flatten(0, 2).float() for x in (k, v))
    dq, dk, dv = map(torch.zeros_like, (qs, ks, vs))
    _, _, query_blocks, key_blocks = plan.exact.shape
    is_empty = plan.keys.flatten(0, 2) == EMPTY
    per_pair = max(qs.shape[1:]) * max(*ks.shape[1:], vs.shape[2])
    for pairs in plan.exact.flatten(0, 2).nonzero().split(chunk_size(4 * per_pair, q.device)):
        i, j = pairs[:, 0], pairs[:, 0] // query_blocks * key_blocks + pairs[:, 1]
        exponents = (scale * qs[i] @ ks[j].mT - numbers[i, :, :1]).clamp_(max=0)
        shares = exponents.exp_().masked_fill_(is_empty[j, None], 0)
        slopes = scale * shares * (dos[i] @ vs[j].mT - numbers[i, :, 1:])
        dq.index_add_(0, i, slopes @ ks[j])
        dk.index_add_(0, j, slopes.mT @ qs[i])
        dv.index_add_(0, j, shares.mT @ dos[i])
    return scatter(dq, plan.queries, q), scatter(dk, plan.keys, k), scatter(dv, plan.keys, v)


def _rows_of_like_width(exact: Tensor, block_elements: int) -> Iterator[tuple[Tensor, int]]:
    """Yield query blocks that attend to about equally many key blocks, and the largest count."""
    widths, rows = exact.sum(-1).clamp(min=1).sort(descending=True, stable=True)
    start, widths = 0, widths.cpu()  # torch 2.8 has no `tolist` under `vjp`
    while start < len(widths):
        width = int(widths[start])
        count = chunk_size(4 * width * block_elements, exact.device)
        yield rows[start : start + count], width
        start += count


def _with_tail(
    out: Tensor, lse: Tensor, q: Tensor, tail: Tail, rows: Tensor, head: Tensor
) -> tuple[Tensor, Tensor]:
    """Return `out` and `lse` of the query blocks `rows`, with approximated key blocks merged in."""

    def pick(x: Tensor, index: Tensor, axes: int) -> Tensor:
        return x.flatten(0, axes - 1).index_select(0, index)[:, None]

    bias = pick(tail.log_weights, rows, 3)[:, None]
    tail_out, tail_lse = dense_attention(
        q, pick(tail.keys, head, 2), pick(tail.values, head, 2), bias, 1.0, recompute=False
    )
    if tail.slope is not None:
        tail_out = tail_out + q @ pick(tail.slope, head, 2)
    if tail.offsets is not None:
        tail_out = tail_out + pick(tail.offsets, rows, 3)[:, None]
    out, lse = merged((out, lse), (tail_out, tail_lse))
    if tail.bounds is not None:
        bounds = pick(tail.bounds, head, 2)
        out = out.clamp(-bounds, bounds)
    return out, lse


def as_multiplied(x: Tensor, k: Tensor) -> Tensor:
    return x


def moments(x: Tensor, blocks: Tensor) -> tuple[Tensor, Tensor]:
    means, variances = [], []
    for chunk in in_chunks(blocks, x.shape[3]):
        rows = gather(x, blocks[:, :, chunk]).float().nan_to_num(0, 0, 0)
        filled = blocks[:, :, chunk, :, None] != EMPTY
        count = filled.sum(3).clamp(min=1)
        means.append(rows.sum(3) / count)
        variances.append(((rows - means[-1][..., None, :]) * filled).square().sum(3) / count)
    return torch.cat(means, dim=2), torch.cat(variances, dim=2)


def covariance(k: Tensor, v: Tensor, blocks: Tensor, k_means: Tensor) -> Tensor:
    total = k_means.new_zeros(*k.shape[:2], k.shape[3], v.shape[3])
    for chunk in in_chunks(blocks, k.shape[3]):
        # Empty slots have zero values, so their deviations add nothing.
        deviations = gather(k, blocks[:, :, chunk]).float() - k_means[:, :, chunk, None]
        values = gather(v, blocks[:, :, chunk]).float()
        total = total + deviations.flatten(2, 3).mT @ values.flatten(2, 3)
    return total


def tilted(probe: Tensor, k: Tensor, v: Tensor, blocks: Tensor) -> Summaries:
    parts, total = [], probe.new_zeros(*k.shape[:2], k.shape[3], v.shape[3])
    for chunk in in_chunks(blocks, max(k.shape[3], v.shape[3])):
        keys, values = (gather(x, blocks[:, :, chunk]).float() for x in (k, v))
        filled = blocks[:, :, chunk] != EMPTY
        logits = (keys @ probe[..., None])[..., 0].masked_fill(~filled, -math.inf)
        weights = softmax_with_lse(logits)[0][..., None]
        k_mean, v_mean = (weights * keys).sum(3), (weights * values).sum(3)
        deviations = keys - k_mean[..., None, :]
        k_variance = (weights * deviations.square()).sum(3)
        v_variance = (weights * (values - v_mean[..., None, :]).square()).sum((3, 4))
        parts.append((k_mean, k_variance, v_mean, v_variance, values.abs().amax(3)))
        weighted = filled.sum(3)[..., None, None] * weights * deviations
        total = total + weighted.flatten(2, 3).mT @ values.flatten(2, 3)
    k_means, k_variances, v_means, v_variances, bounds = (
        torch.cat(each, dim=2) for each in zip(*parts, strict=True)
    )
    slope = total / (blocks != EMPTY).sum((2, 3), keepdim=True).clamp(min=1)
    return Summaries(k_means, k_variances, v_means, slope, v_variances, bounds.amax(2, True))


def best(scores: Tensor, count: int | Tensor) -> Tensor:
    chosen = torch.zeros_like(scores, dtype=torch.bool)
    if not isinstance(count, Tensor):
        return chosen.scatter_(-1, scores.topk(count, sorted=False).indices, True)
    is_kept = torch.arange(scores.shape[-1], device=scores.device) < count[..., None]
    return chosen.scatter_(-1, scores.argsort(dim=-1, descending=True, stable=True), is_kept)


def _probe_logits(probes: Tensor, k: Tensor, blocks: Tensor) -> Tensor:
    logits = (probes @ gather(k, blocks).float().flatten(2, 3).mT).unflatten(3, blocks.shape[2:])
    return logits.masked_fill(blocks[:, :, None] == EMPTY, -math.inf)


def probe_mass(probes: Tensor, k: Tensor, blocks: Tensor) -> Tensor:
    chunks = in_chunks(blocks, max(probes.shape[2:]))
    return torch.cat(
        [softmax_with_lse(_probe_logits(probes, k, blocks[:, :, c]))[1] for c in chunks], dim=3
    )


def probe_peak(probes: Tensor, k: Tensor, blocks: Tensor) -> Tensor:
    chunks = in_chunks(blocks, max(probes.shape[2:]))
    return torch.cat([_probe_logits(probes, k, blocks[:, :, c]).amax(-1) for c in chunks], dim=3)


def probe_values(probes: Tensor, k: Tensor, v: Tensor, blocks: Tensor, shifts: Tensor) -> Tensor:
    total = probes.new_zeros(*probes.shape[:3], v.shape[3])
    for chunk in in_chunks(blocks, max(probes.shape[2:])):
        weights = (_probe_logits(probes, k, blocks[:, :, chunk]) + shifts[..., chunk, None]).exp()
        total = total + weights.flatten(3) @ gather(v, blocks[:, :, chunk]).float().flatten(2, 3)
    return total


def own_logits(inputs: BlockedInputs, centres: Tensor) -> Tensor:
    q, k, _, queries, keys, scale = inputs
    columns = block_of_each_token(keys, k.shape[2])
    columns = columns.gather(2, queries.clamp(min=0).flatten(2).long()).view(queries.shape).long()
    table = centres.new_full((*queries.shape[:3], keys.shape[2]), -math.inf)
    for chunk in in_chunks(queries, q.shape[3]):
        own_q, own_k = (gather(x, queries[:, :, chunk]).float() for x in (q, k))
        logits = scale * (own_q * (own_k - centres[:, :, chunk, None])).sum(-1)
        is_absent = (queries[:, :, chunk] == EMPTY) | (columns[:, :, chunk] == EMPTY)
        logits.masked_fill_(is_absent | logits.isnan(), -math.inf)
        table[:, :, chunk].scatter_reduce_(3, columns[:, :, chunk].clamp(min=0), logits, "amax")
    return table


def sampled_errors(
    sampled: SampledQueries, k: Tensor, v: Tensor, blocks: Tensor, summaries: Summaries, levels: int
) -> tuple[Tensor, Tensor]:
    """Return the sampled queries' squared errors at each trial density, and squared outputs."""
    k_means, _, v_means, slope, _, bounds = summaries
    assert slope is not None
    assert bounds is not None
    samples = sampled.queries.shape[2] // sampled.probes.shape[2]
    own = torch.arange(sampled.queries.shape[2], device=k.device) // samples
    is_exact = sampled.levels[..., None, :] <= torch.arange(levels, device=k.device)[:, None]

    def mean(mass: Tensor, values: Tensor, is_included: Tensor) -> tuple[Tensor, Tensor]:
        shares, lse = softmax_with_lse(mass[..., None, :].masked_fill(~is_included, -math.inf))
        return shares @ values, lse

    probe_mass, probe_values = _by_block(sampled.probes, k, v, blocks)
    offsets, _ = mean(probe_mass, probe_values - v_means[:, :, None], ~is_exact)
    steps = sampled.queries - sampled.probes[:, :, own]
    tail_mass = probe_mass[:, :, own] + steps @ k_means.mT
    tail, tail_lse = mean(tail_mass, v_means[:, :, None], ~is_exact[:, :, own])
    tail = tail + offsets[:, :, own] + (steps @ slope)[..., None, :]
    exact = mean(*_by_block(sampled.queries, k, v, blocks), is_exact[:, :, own])
    out = merged(exact, (tail, tail_lse))[0].clamp(-bounds[:, :, None], bounds[:, :, None])
    truth = exact[0][..., -1:, :]
    return (out - truth).square().sum(-1), truth.square().sum((-2, -1))


def _by_block(rows: Tensor, k: Tensor, v: Tensor, blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Attend from the queries `rows` to each key block separately, as if it held the only keys.

    Return the log-sum-exps (batch, heads, queries, blocks), and the outputs with one more axis.
    """
    masses, values = [], []
    for chunk in in_chunks(blocks, max(rows.shape[2:])):
        shares, mass = softmax_with_lse(_probe_logits(rows, k, blocks[:, :, chunk]))
        masses.append(mass)
        values.append(shares.transpose(2, 3) @ gather(v, blocks[:, :, chunk]).float())
    return torch.cat(masses, dim=3), torch.cat(values, dim=2).transpose(2, 3)
