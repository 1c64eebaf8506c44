"""Triton helpers that find the k highest or lowest of some numbers without sorting them."""

import triton
import triton.language as tl

LAST = tl.constexpr(2**31 - 1)


@triton.jit
def ranks(numbers, places, size, HIGHEST: tl.constexpr):
    """Return `numbers[places]` as int32 sort keys: the smallest number gets the smallest key.

    With HIGHEST the largest number does. NaN counts as 0, and places from `size` on sort last.
    """
    x = tl.load(numbers + places, places < size, other=0.0)
    bits = tl.where(tl.abs(x) > 0, x, 0.0).to(tl.int32, bitcast=True)
    order = bits ^ (bits >> 31 & LAST)
    if HIGHEST:
        order = ~order
    return tl.where(places < size, order, LAST)


@triton.jit
def boundary(numbers, size, count, HIGHEST: tl.constexpr, STEP: tl.constexpr):
    """Return (cut-off, ties), which select the `count` lowest `numbers`, or with HIGHEST highest.

    Selected are all whose sort key from `ranks` is below the cut-off, and `ties` of those equal to
    it. The cut-off is found two bits at a time.
    """
    last, below, gap = tl.full([], -(2**31), tl.int32), tl.full([], 0, tl.int32), 2**30
    while (gap > 0) & (below < count):
        trials = last + gap, last + gap + gap, last + gap + gap + gap
        counts = tl.zeros([STEP], tl.int64)  # three of them, in fields of 21 bits
        for first in range(0, size, STEP):
            rank = ranks(numbers, first + tl.arange(0, STEP), size, HIGHEST)
            for n in tl.static_range(3):
                counts += (rank < trials[n]).to(tl.int64) << 21 * n
        for n in tl.static_range(3):
            found = tl.sum((counts >> 21 * n & 2**21 - 1).to(tl.int32), 0)
            last = tl.where(found <= count, trials[n], last)
            below = tl.where(found <= count, found, below)
        gap = gap >> 2
    return last, count - below


@triton.jit
def within(rank, last, room):
    """Return a mask of the `rank` entries below `last` and of the first `room` that equal it.

    Also return `room` less the number of equal entries, to pass in with the next entries.
    """
    is_tie = (rank == last).to(tl.int32)
    is_inside = (rank < last) | ((rank == last) & (tl.cumsum(is_tie, 0) <= room))
    return is_inside, room - tl.sum(is_tie, 0)


@triton.jit
def mark_highest(scores, chosen, size, count, STEP: tl.constexpr):
    """Set `chosen` to 1 for the `count` highest of `size` scores. Of equal ones, the first win."""
    last, room = boundary(scores, size, count, True, STEP)
    for first in range(0, size, STEP):
        places = first + tl.arange(0, STEP)
        is_chosen, room = within(ranks(scores, places, size, True), last, room)
        tl.store(chosen + places, is_chosen.to(tl.uint8), places < size)


@triton.jit(do_not_specialize=["size", "count"])
def mark_best(scores, chosen, size, count, STEP: tl.constexpr):
    """Set `chosen` to 1 for the `count` highest scores of one row, and to 0 for the others."""
    start = tl.program_id(0).to(tl.int64) * size
    mark_highest(scores + start, chosen + start, size, count, STEP)
