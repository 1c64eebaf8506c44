"""The Triton programs that keep the better of two token orders, as `by_content` does.

`given` and `grouped` each hold a head's query indices and then its key indices. Results are indexed
by head, then by order, then by sampled query.
"""

import triton
import triton.language as tl

from diffattn.kernels.backends.cuda.programs.common import (
    empty_softmax,
    finite,
    sliced_rows,
    softmax_step,
    tile_at,
)
from diffattn.kernels.backends.cuda.programs.top_k import boundary, ranks, within
from diffattn.kernels.planning import token_grouping

SAMPLES, TIE = tl.constexpr(token_grouping.COMPARED_SAMPLES), tl.constexpr(token_grouping.TIE)
SIZES = ["heads", "queries", "keys", "block_size"]


@triton.jit
def _own_order(given, grouped, number, length):
    """Return head `number // 2` and a pointer to its token indices.

    The pointer is into `given` if `number` is even, and into `grouped` if it is odd.
    """
    head = (number // 2).to(tl.int64)
    return head, tl.where(number % 2 == 0, given, grouped) + head * length


@triton.jit(do_not_specialize=SIZES)
def sample_probes(
    q,
    q_strides,
    given,
    grouped,
    places,
    rows,
    heads,
    queries,
    keys,
    block_size,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
):
    """Store one sampled query in `rows`, and the mean query of its block SAMPLES rows later.

    Each query is handled twice: for the blocks of the token order `given`, and of `grouped`.
    """
    number, sample = tl.program_id(0) // SAMPLES, tl.program_id(0) % SAMPLES
    head, order = _own_order(given, grouped, number, queries + keys)
    token, place = tl.load(given + head * (queries + keys) + tl.load(places + sample)), 0
    for start in range(0, queries, STEP):
        some = start + tl.arange(0, STEP)
        place += tl.sum(tl.where(tl.load(order + some, some < queries, other=-1) == token, some, 0))
    first = place // block_size * block_size
    end, sums = tl.minimum(first + block_size, queries), tl.zeros([WIDTH], tl.float32)
    for start in range(first, end, TILE):
        slots = start + tl.arange(0, TILE)
        tokens = tl.load(order + slots, slots < end, other=-1)
        sums += tl.sum(finite(sliced_rows(q, head, heads, tokens, q_strides, 0, DIM, WIDTH)), 0)
    row = 2 * number.to(tl.int64) * SAMPLES + sample
    query = sliced_rows(q, head, heads, token + tl.zeros([1], tl.int32), q_strides, 0, DIM, WIDTH)
    tl.store(tile_at(rows, row, 1, WIDTH), query)
    tl.store(tile_at(rows, row + SAMPLES, 1, WIDTH), sums[None, :] / (end - first))


@triton.jit(do_not_specialize=[*SIZES, "blocks"])
def compare_blocks(
    k,
    k_strides,
    given,
    grouped,
    rows,
    tables,
    scale,
    heads,
    queries,
    keys,
    block_size,
    blocks,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
):
    """Store in `tables` three log-sum-exps over one key block for each sampled query.

    The first uses the query itself, and the second the mean query of its block. The third
    approximates the first: it is the second plus scale · (query − mean query)·mean key.
    """
    number, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    head, order = _own_order(given, grouped, number, queries + keys)
    number = number.to(tl.int64)
    query = tl.load(tile_at(rows, 2 * number * SAMPLES, SAMPLES, WIDTH))
    probe = tl.load(tile_at(rows, (2 * number + 1) * SAMPLES, SAMPLES, WIDTH))
    peak, total = empty_softmax(SAMPLES)
    probe_peak, probe_total = empty_softmax(SAMPLES)
    end, count, gaps = (
        tl.minimum((block + 1) * block_size, keys),
        0,
        tl.zeros([SAMPLES], tl.float32),
    )
    for start in range(block * block_size, end, TILE):
        slots = start + tl.arange(0, TILE)
        tokens = tl.load(order + queries + slots, slots < end, other=-1)
        key = tl.trans(sliced_rows(k, head, heads, tokens, k_strides, 0, DIM, WIDTH))
        logits = scale * tl.dot(query, key, input_precision="ieee")
        probed = scale * tl.dot(probe, key, input_precision="ieee")
        count, gaps = count + tl.sum((tokens >= 0).to(tl.int32)), gaps + tl.sum(logits - probed, 1)
        hidden = tl.where(tokens >= 0, 0.0, -float("inf"))[None, :]
        _weights, _decay, peak, total = softmax_step(logits + hidden, peak, total)
        _weights, _decay, probe_peak, probe_total = softmax_step(
            probed + hidden, probe_peak, probe_total
        )
    targets = tables + 3 * (number * SAMPLES + tl.arange(0, SAMPLES)) * blocks + block
    mass = probe_peak + tl.log(probe_total)
    tl.store(targets, peak + tl.log(total))
    tl.store(targets + blocks, mass)
    tl.store(targets + 2 * blocks, mass + gaps / tl.maximum(count, 1))


@triton.jit
def _log_total(row, blocks, STEP: tl.constexpr):
    peak, total = empty_softmax(1)
    for start in range(0, blocks, STEP):
        places = start + tl.arange(0, STEP)[None, :]
        logits = tl.load(row + places, places < blocks, other=-float("inf"))
        _weights, _decay, peak, total = softmax_step(logits, peak, total)
    return peak + tl.log(total)


@triton.jit(do_not_specialize=["blocks", "count"])
def misplaced_share(tables, misplaced, blocks, count, STEP: tl.constexpr):
    """Store in `misplaced` how much of one sampled query's attention the approximation gets wrong.

    That is the sum over key blocks of the absolute error in the block's attention share. It omits
    the `count` blocks that the mean query of the sample's block attends to most.
    """
    exact = tables + 3 * tl.program_id(0).to(tl.int64) * blocks
    probed, approximate = exact + blocks, exact + 2 * blocks
    exact_total, total = _log_total(exact, blocks, STEP), _log_total(approximate, blocks, STEP)
    last, room = boundary(probed, blocks, count, True, STEP)
    result = 0.0
    for start in range(0, blocks, STEP):
        places = start + tl.arange(0, STEP)
        is_best, room = within(ranks(probed, places, blocks, True), last, room)
        is_tail = (places < blocks) & ~is_best
        gap = tl.exp(tl.load(exact + places, is_tail, other=-float("inf")) - exact_total)
        gap -= tl.exp(tl.load(approximate + places, is_tail, other=-float("inf")) - total)
        result += tl.sum(tl.where(gap == gap, tl.abs(gap), 0.0), 0)
    tl.store(misplaced + tl.program_id(0), result)


@triton.jit(do_not_specialize=["queries", "keys"])
def keep_better(
    given, grouped, misplaced, new_queries, new_keys, queries, keys, STEP: tl.constexpr
):
    """Copy STEP indices of a head's better token order into `new_queries` and `new_keys`.

    Of `given` and `grouped`, the better has the lower sum of errors in `misplaced`.
    """
    own = misplaced + 2 * tl.program_id(0) * SAMPLES + tl.arange(0, SAMPLES)
    is_grouped = tl.sum(tl.load(own + SAMPLES), 0) <= tl.sum(tl.load(own), 0) + TIE
    number = 2 * tl.program_id(0) + is_grouped.to(tl.int32)
    head, order = _own_order(given, grouped, number, queries + keys)
    places = tl.program_id(1) * STEP + tl.arange(0, STEP)
    tokens = tl.load(order + places, places < queries + keys)
    tl.store(new_queries + head * queries + places, tokens, places < queries)
    is_key = (places >= queries) & (places < queries + keys)
    tl.store(new_keys + head * keys + places - queries, tokens, is_key)
