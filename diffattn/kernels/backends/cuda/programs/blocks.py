"""The Triton program that cuts token orders into a Plan's blocks, as `TokenOrder.blocks` does."""

import triton
import triton.language as tl

LENGTHS = ["exact_count", "rest_count", "batch_step", "head_step", "blocks", "size"]


@triton.jit
def _fill(
    exact,
    rest,
    slots,
    mask,
    mask_strides,
    head,
    heads,
    block,
    exact_count,
    rest_count,
    batch_step,
    head_step,
    blocks,
    size,
    STEP: tl.constexpr,
):
    """Write one block's token indices into `slots`, dropping masked ones and padding with -1.

    The first blocks take their indices from the list `exact`, and the later ones from `rest`.
    """
    exact_blocks = tl.cdiv(exact_count, size)
    is_exact = block < exact_blocks
    first = tl.where(is_exact, block, block - exact_blocks) * size
    count = tl.minimum(size, tl.where(is_exact, exact_count, rest_count) - first)
    from_exact = tl.where(is_exact, count, 0)
    own_rest = rest + head // heads * batch_step + head % heads * head_step
    own_slots, filled = slots + (head * blocks + block) * size, 0
    for start in range(0, count, STEP):
        places = start + tl.arange(0, STEP)
        is_kept = places < count
        tokens = tl.load(exact + first + places, places < from_exact, other=0)
        others = tl.load(own_rest + first + places, places < count - from_exact, other=0)
        tokens += others.to(tl.int32)
        if mask is not None:
            own_mask = mask + head // heads * mask_strides[0]
            is_kept &= tl.load(own_mask + tokens * mask_strides[1], is_kept, other=0) != 0
        tl.store(own_slots + filled + tl.cumsum(is_kept.to(tl.int32), 0) - 1, tokens, is_kept)
        filled += tl.sum(is_kept.to(tl.int32), 0)
    for start in range(filled, size, STEP):
        places = start + tl.arange(0, STEP)
        tl.store(own_slots + places, -1, places < size)


@triton.jit(do_not_specialize=["heads", *(f"{x}_{name}" for x in "qk" for name in LENGTHS)])
def fill_blocks(
    q_exact,
    q_rest,
    q_slots,
    q_exact_count,
    q_rest_count,
    q_batch_step,
    q_head_step,
    q_blocks,
    q_size,
    k_exact,
    k_rest,
    k_slots,
    k_exact_count,
    k_rest_count,
    k_batch_step,
    k_head_step,
    k_blocks,
    k_size,
    key_mask,
    mask_strides,
    heads,
    STEP: tl.constexpr,
):
    """Store one block's token indices in `q_slots` or `k_slots`, dropping masked keys.

    The lists `*_exact` fill the first blocks and `*_rest` the others. Unused places get -1.
    """
    both = q_blocks + k_blocks
    head, block = (tl.program_id(0) // both).to(tl.int64), tl.program_id(0) % both
    if block < q_blocks:
        _fill(
            q_exact,
            q_rest,
            q_slots,
            None,
            None,
            head,
            heads,
            block,
            q_exact_count,
            q_rest_count,
            q_batch_step,
            q_head_step,
            q_blocks,
            q_size,
            STEP,
        )
    else:
        _fill(
            k_exact,
            k_rest,
            k_slots,
            key_mask,
            mask_strides,
            head,
            heads,
            block - q_blocks,
            k_exact_count,
            k_rest_count,
            k_batch_step,
            k_head_step,
            k_blocks,
            k_size,
            STEP,
        )
