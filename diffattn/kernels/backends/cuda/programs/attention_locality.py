"""The Triton programs that estimate a head's locality and covariance from samples, for grouping.

`order` holds each head's query indices and then its key indices; `queries` and `keys` count them.
"""

import triton
import triton.language as tl

from diffattn.kernels.backends.cuda.programs.common import finite, sliced_rows, token_rows
from diffattn.kernels.backends.cuda.programs.top_k import boundary, ranks, within


@triton.jit
def sampled(order, size, numbers, SAMPLES: tl.constexpr, JITTER: tl.constexpr):
    """Return the entries of `order` picked by the samples `numbers`, out of SAMPLES in all.

    Sample i lies in the i-th of SAMPLES equal intervals of the first `size` entries.
    """
    spread = SAMPLES * numbers + numbers * JITTER % SAMPLES
    return tl.load(order + spread.to(tl.int64) * size // (SAMPLES * SAMPLES))


@triton.jit(do_not_specialize=["heads", "queries", "keys", "tiles", "block_size", "stride"])
def probe_tiles(
    q,
    q_strides,
    k,
    k_strides,
    order,
    mass,
    scale,
    heads,
    queries,
    keys,
    tiles,
    block_size,
    stride,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    SAMPLES: tl.constexpr,
    JITTER: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Store in `mass` each sampled query's log-sum-exp of logits over one block of keys.

    To save time, only every `stride`th key of the block is used.
    """
    head, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    own, numbers = order + head * (queries + keys), tl.arange(0, SAMPLES)
    chosen = sampled(own, queries, numbers, SAMPLES, JITTER)
    pointers, exists = token_rows(q, head, heads, chosen, q_strides, DIM, WIDTH)
    slots = tl.arange(0, KEYS) * stride
    places = tile * block_size + slots
    tokens = tl.load(own + queries + places, (slots < block_size) & (places < keys), other=-1)
    rows, is_key = token_rows(k, head, heads, tokens, k_strides, DIM, WIDTH)
    query, key = tl.load(pointers, exists, other=0.0), tl.load(rows, is_key, other=0.0)
    logits = scale * tl.dot(query, tl.trans(key), input_precision="ieee")
    logits = tl.where((tokens >= 0)[None, :], logits, -float("inf"))
    peak = tl.maximum(tl.max(logits, 1), -3e38)
    total = tl.sum(tl.exp(logits - peak[:, None]), 1)
    tl.store(mass + (head * SAMPLES + numbers) * tiles + tile, peak + tl.log(total))


@triton.jit(do_not_specialize=["tiles", "count"])
def share_of_best(mass, shares, tiles, count, STEP: tl.constexpr):
    """Store the share of one sampled query's attention on the `count` tiles it attends most."""
    row = mass + tl.program_id(0).to(tl.int64) * tiles
    last, room = boundary(row, tiles, count, True, STEP)
    peak, total, best = tl.full([], -3e38, tl.float32), 0.0, 0.0
    for first in range(0, tiles, STEP):
        places = first + tl.arange(0, STEP)
        is_best, room = within(ranks(row, places, tiles, True), last, room)
        logits = tl.load(row + places, places < tiles, other=-float("inf"))
        new_peak = tl.maximum(peak, tl.max(logits, 0))
        weights, decay = tl.exp(logits - new_peak), tl.exp(peak - new_peak)
        total = total * decay + tl.sum(weights, 0)
        peak, best = new_peak, best * decay + tl.sum(tl.where(is_best, weights, 0.0), 0)
    tl.store(shares + tl.program_id(0), best / total)


@triton.jit
def _covariance(
    x,
    strides,
    order,
    size,
    head,
    heads,
    first,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    SAMPLES: tl.constexpr,
    JITTER: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Return rows `first` to `first` + 15 of x's unnormalised covariance between channels.

    It is estimated from SAMPLES of the tokens listed in `order`.
    """
    mean, own_mean = tl.zeros([WIDTH], tl.float32), tl.zeros([16], tl.float32)
    for start in range(0, SAMPLES, 16):
        tokens = sampled(order, size, start + tl.arange(0, 16), SAMPLES, JITTER)
        whole = finite(sliced_rows(x, head, heads, tokens, strides, 0, DIM, WIDTH))
        part = finite(sliced_rows(x, head, heads, tokens, strides, first, DIM, 16))
        mean, own_mean = mean + tl.sum(whole, 0) / SAMPLES, own_mean + tl.sum(part, 0) / SAMPLES
    sums = tl.zeros([16, WIDTH], tl.float32)
    for start in range(0, SAMPLES, 16):
        tokens = sampled(order, size, start + tl.arange(0, 16), SAMPLES, JITTER)
        whole = finite(sliced_rows(x, head, heads, tokens, strides, 0, DIM, WIDTH)) - mean[None, :]
        part = finite(sliced_rows(x, head, heads, tokens, strides, first, DIM, 16)) - own_mean
        sums = tl.dot(tl.trans(part), whole, sums, input_precision=PRECISION)
    return sums


@triton.jit(do_not_specialize=["heads", "queries", "keys"])
def metrics(
    q,
    q_strides,
    k,
    k_strides,
    order,
    results,
    heads,
    queries,
    keys,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    SAMPLES: tl.constexpr,
    JITTER: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Store 16 rows of one head's unnormalised covariance of sampled keys or queries.

    `results` is (heads, 2, WIDTH, WIDTH), with the keys' matrix before the queries'.
    """
    head, side, first = tl.program_id(0).to(tl.int64), tl.program_id(1), 16 * tl.program_id(2)
    own = order + head * (queries + keys)
    if side == 0:
        rows = _covariance(
            k,
            k_strides,
            own + queries,
            keys,
            head,
            heads,
            first,
            DIM,
            WIDTH,
            SAMPLES,
            JITTER,
            PRECISION,
        )
    else:
        rows = _covariance(
            q, q_strides, own, queries, head, heads, first, DIM, WIDTH, SAMPLES, JITTER, PRECISION
        )
    channels = (2 * head + side) * WIDTH + first + tl.arange(0, 16)
    tl.store(results + channels[:, None] * WIDTH + tl.arange(0, WIDTH), rows)
