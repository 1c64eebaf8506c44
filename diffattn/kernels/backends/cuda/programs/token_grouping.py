"""The Triton programs for one round of `grouping.group`, which halves queries and keys at once.

`parts` has a row for each group of tokens to halve: its start in the head's token order, its size,
the size of its left half, and whether it holds keys. A head is left as it is if `shares` is given
and shows that it attends mostly to a few tiles.
"""

import triton
import triton.language as tl

from diffattn.kernels.backends.cuda.programs.attention_locality import sampled
from diffattn.kernels.backends.cuda.programs.common import sliced_rows, tile_at
from diffattn.kernels.backends.cuda.programs.top_k import boundary, ranks, within


@triton.jit
def _own_part(parts, part_count, tokens, shares, local_mass, SHARES: tl.constexpr):
    """Return (head, start, size, left_size, side) of the token group that this program halves.

    `left_size` is the size of the first half, or 0 if the group stays whole. `side` is 0 for
    queries and 1 for keys.
    """
    head, part = (tl.program_id(0) // part_count).to(tl.int64), tl.program_id(0) % part_count
    row = parts + 4 * part
    left_size = tl.load(row + 2)
    if shares is not None:
        nearby = tl.sum(tl.load(shares + head * SHARES + tl.arange(0, SHARES)), 0) / SHARES
        left_size = tl.where(nearby < local_mass, left_size, 0)
    return head, head * tokens + tl.load(row), tl.load(row + 1), left_size, tl.load(row + 3)


@triton.jit
def _centred(x, head, heads, tokens, strides, first, DIM: tl.constexpr, WIDTH: tl.constexpr):
    rows = sliced_rows(x, head, heads, tokens, strides, first, DIM, WIDTH).to(tl.float32)
    return rows - tl.sum(rows, 0)[None, :] / tokens.shape[0]


@triton.jit
def _project(
    x,
    strides,
    metric,
    order,
    heights,
    head,
    heads,
    size,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    SAMPLES: tl.constexpr,
    JITTER: tl.constexpr,
    ITERATIONS: tl.constexpr,
    PIECE: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
):
    numbers = tl.arange(0, SAMPLES)
    chosen = sampled(order, size, numbers, SAMPLES, JITTER)
    in_metric = tl.zeros([SAMPLES, WIDTH], tl.float32)
    for channel in range(0, DIM, 32):
        part = _centred(x, head, heads, chosen, strides, channel, DIM, 32)
        rows = tl.load(tile_at(metric, channel, 32, WIDTH))
        in_metric = tl.dot(part, rows, in_metric, input_precision=PRECISION)
    samples = _centred(x, head, heads, chosen, strides, 0, DIM, WIDTH)
    axis = tl.sum(tl.where(numbers[:, None] < SAMPLES // 2, in_metric, 0.0), 0)
    axis /= tl.maximum(tl.max(tl.abs(axis), 0), 1e-30)
    for _ in tl.static_range(ITERATIONS):
        axis = tl.sum(tl.sum(samples * axis[None, :], 1)[:, None] * in_metric, 0)
        axis /= tl.maximum(tl.max(tl.abs(axis), 0), 1e-30)

    first = tl.program_id(1) * PIECE
    for offset in range(first, tl.minimum(first + PIECE, size), TILE):
        places = offset + tl.arange(0, TILE)
        own = tl.load(order + places, places < size, other=-1)
        tokens = sliced_rows(x, head, heads, own, strides, 0, DIM, WIDTH).to(tl.float32)
        tl.store(heights + places, tl.sum(tokens * axis[None, :], 1), places < size)


@triton.jit(do_not_specialize=["heads", "tokens", "part_count"])
def project(
    q,
    q_strides,
    k,
    k_strides,
    metrics,
    shares,
    order,
    parts,
    heights,
    local_mass,
    heads,
    tokens,
    part_count,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    SHARES: tl.constexpr,
    SAMPLES: tl.constexpr,
    JITTER: tl.constexpr,
    ITERATIONS: tl.constexpr,
    PIECE: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Project up to PIECE tokens of one group onto the direction in which the group varies most.

    The results go to `heights`, by which `split` then halves the group.
    """
    head, start, size, left_size, side = _own_part(
        parts, part_count, tokens, shares, local_mass, SHARES
    )
    metric = metrics + (2 * head + side) * WIDTH * WIDTH
    if (left_size > 0) & (tl.program_id(1) * PIECE < size):
        # Two branches, since choosing between the strides would hide their alignment.
        if side == 0:
            _project(
                q,
                q_strides,
                metric,
                order + start,
                heights + start,
                head,
                heads,
                size,
                DIM,
                WIDTH,
                SAMPLES,
                JITTER,
                ITERATIONS,
                PIECE,
                TILE,
                PRECISION,
            )
        else:
            _project(
                k,
                k_strides,
                metric,
                order + start,
                heights + start,
                head,
                heads,
                size,
                DIM,
                WIDTH,
                SAMPLES,
                JITTER,
                ITERATIONS,
                PIECE,
                TILE,
                PRECISION,
            )


@triton.jit(do_not_specialize=["tokens", "part_count"])
def split(
    heights,
    shares,
    order,
    new_order,
    parts,
    local_mass,
    tokens,
    part_count,
    SHARES: tl.constexpr,
    STEP: tl.constexpr,
):
    """Halve one group of tokens: copy its indices from `order` to `new_order`, lower half first.

    Tokens are compared by `heights`, and keep their relative order within each half.
    """
    _head, start, size, left_size, _side = _own_part(
        parts, part_count, tokens, shares, local_mass, SHARES
    )
    measured = tl.where(left_size > 0, size, 0)  # the others have no heights, and all go right
    median, room = boundary(heights + start, measured, left_size, False, STEP)
    lefts = 0
    for first in range(0, size, STEP):
        places = first + tl.arange(0, STEP)
        is_left, room = within(ranks(heights + start, places, measured, False), median, room)
        so_far = lefts + tl.cumsum(is_left.to(tl.int32), 0)
        targets = tl.where(is_left, so_far - 1, left_size + places - so_far)
        own = tl.load(order + start + places, places < size)
        tl.store(new_order + start + targets, own, places < size)
        lefts += tl.sum(is_left.to(tl.int32), 0)
