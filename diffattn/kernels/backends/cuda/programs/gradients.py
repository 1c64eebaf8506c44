"""The backward pass of block-sparse attention."""

import triton
import triton.language as tl

from diffattn.kernels.backends.cuda.programs.common import LOG2E, tile_at


@triton.jit(do_not_specialize=["own_blocks", "other_blocks"])
def pull_back(
    own_first,
    own_second,
    other_first,
    other_second,
    lse,
    delta,
    lists,
    lengths,
    first_gradient,
    second_gradient,
    scale,
    own_blocks,
    other_blocks,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    OWN_TILE: tl.constexpr,
    OWN_PARTS: tl.constexpr,
    OTHER_TILE: tl.constexpr,
    OTHER_PARTS: tl.constexpr,
    OWNS_KEYS: tl.constexpr,
):
    """Store the gradients of a tile of queries or keys, summed over the blocks paired with it.

    "own" is this tile's side. A side's first and second tensors are (q, output gradient) or (k, v),
    laid out by block and padded with zeros, which add nothing. Either gradient may be None.
    """
    tile = tl.program_id(0).to(tl.int64)
    row = tile // OWN_PARTS  # of the bitmap
    own = tile * OWN_TILE
    first = tl.load(tile_at(own_first, own, OWN_TILE, WIDTH))
    first_sums = tl.zeros([OWN_TILE, WIDTH], tl.float32)
    second_sums = tl.zeros([OWN_TILE, VALUE_WIDTH], tl.float32)
    if first_gradient is not None:
        second = tl.load(tile_at(own_second, own, OWN_TILE, VALUE_WIDTH))
    for i in range(tl.load(lengths + 2 * row) * OTHER_PARTS):
        block = row // own_blocks * other_blocks + tl.load(
            lists + row * other_blocks + i // OTHER_PARTS
        )
        other = (block * OTHER_PARTS + i % OTHER_PARTS) * OTHER_TILE
        if OWNS_KEYS:
            queries = (other + tl.arange(0, OTHER_TILE))[None, :]
        else:
            queries = (own + tl.arange(0, OWN_TILE))[:, None]
        firsts = tl.load(tile_at(other_first, other, OTHER_TILE, WIDTH))
        seconds = tl.load(tile_at(other_second, other, OTHER_TILE, VALUE_WIDTH))
        logits = tl.dot(first, tl.trans(firsts), input_precision="ieee") * scale
        shares = tl.exp2(tl.minimum(logits - tl.load(lse + queries), 0.0) * LOG2E)
        if second_gradient is not None:
            second_sums = tl.dot(
                shares.to(first.dtype), seconds, second_sums, input_precision="ieee"
            )
        if first_gradient is not None:
            products = tl.dot(second, tl.trans(seconds), input_precision="ieee")
            slopes = (shares * (products - tl.load(delta + queries))).to(first.dtype)
            first_sums = tl.dot(slopes, firsts, first_sums, input_precision="ieee")
    if first_gradient is not None:
        tl.store(
            tile_at(first_gradient, own, OWN_TILE, WIDTH), (first_sums * scale).to(first.dtype)
        )
    if second_gradient is not None:
        tl.store(tile_at(second_gradient, own, OWN_TILE, VALUE_WIDTH), second_sums.to(first.dtype))
