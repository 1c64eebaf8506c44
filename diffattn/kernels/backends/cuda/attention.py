"""Launching the Triton programs for sparse attention and its gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor

from diffattn.kernels.backends.cuda import programs, tiling
from diffattn.kernels.backends.cuda.launching import (
    INTERPRETED,
    in_tiles,
    launch,
    on_device,
    padded,
    rounded_up,
    tiled,
    with_strides,
)
from diffattn.kernels.backends.cuda.summaries import summarise
from diffattn.kernels.planning import int8
from diffattn.kernels.planning.blocks import empty_results, gather, scatter
from diffattn.kernels.planning.plan import BackwardInputs, Filter, Plan, Tail


@on_device
def attend(q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float) -> tuple[Tensor, Tensor]:
    """Pad the plan's blocks to whole tiles, run it, and return the output and log-sum-exp."""
    if plan.mean_key is not None and q.itemsize == 4:  # integers beside float32 spill registers
        return int8.simulating(attend)(q, k, v, plan, scale)
    if scale < 0:  # the program takes the largest product for the largest logit
        q, scale = -q, -scale
    (_, heads, tokens, dim), value_dim = q.shape, v.shape[3]
    width, value_width = tiling.width(dim), tiling.width(value_dim)
    tiles = tiling.for_attention(
        q, max(dim, value_dim), 1 if plan.filter else plan.queries.shape[3]
    )
    if plan.mean_key is not None:
        tiles = tiling.in_8_bits(tiles, q.device)
    query_slots = in_tiles(plan.queries, tiles.query_tile)
    key_slots = in_tiles(plan.keys, tiles.key_tile)
    query_blocks, key_blocks = plan.exact.shape[2:]
    if plan.packed:
        keys, values, filled = plan.packed
    else:
        filled = key_slots.new_empty(key_slots.shape[:3])
        keys, values = summarise(k, key_slots, True, filled), summarise(v, key_slots, True)
    # Under a filter no block counts as whole.
    listed = _listed(plan.exact, filled, -1 if plan.filter else key_slots.shape[3])

    of_8_bits: Sequence[Tensor | None] = (None, None, None)
    if plan.mean_key is not None:
        keys, *of_8_bits = _in_8_bits(q, query_slots, keys, padded(plan.mean_key, 1, width))

    tail: list[Tensor | None] = [None] * len(Tail._fields)
    tail_rows, terms = 0, 1
    if plan.tail is not None:
        tail_keys, tail_values, log_weights, slope, offsets, bounds = plan.tail
        if offsets is not None:  # `plan_grouped` leaves several terms, one batch after another
            terms = len(offsets) // len(q)
        tail_rows = rounded_up(tail_keys.shape[2], tiles.key_tile)
        tail = [
            tiled(padded(tail_keys.to(q.dtype), tail_rows, width), tiles.key_tile),
            tiled(padded(tail_values.to(q.dtype), tail_rows, value_width), tiles.key_tile),
            log_weights.contiguous(),
            None if slope is None else padded(slope.to(q.dtype), width, value_width),
            None if offsets is None else padded(offsets, query_blocks, value_width),
            None if bounds is None else padded(bounds, 1, value_width),
        ]

    positions, floors, substitute = plan.filter or Filter()
    key_positions = None if positions is None else positions[key_slots]
    if substitute is not None:  # it enters as the tail's offsets do
        tail[-2] = padded(substitute.expand(-1, -1, query_blocks, -1), query_blocks, value_width)
    limits = [x if x is None else x.contiguous() for x in (positions, key_positions, floors)]

    # A fixed peak pays on tensor cores, and needs float32's range. The interpreter has no bfloat16.
    fixes_peak = q.dtype == (torch.float32 if INTERPRETED else torch.bfloat16) and not plan.filter
    out, lse = empty_results(q, v)
    packed = (tiled(keys, tiles.key_tile), tiled(values, tiles.key_tile), filled)
    inputs = (q, q.stride(), query_slots, *packed, *listed, *tail, *limits, *of_8_bits)
    sizes = (heads, tokens, query_blocks, key_blocks, tail_rows, terms)
    launch(programs.attend, query_slots.numel() // tiles.query_tile)(
        *inputs,
        *with_strides(out),
        lse,
        float(scale),
        *sizes,
        DIM=dim,
        WIDTH=width,
        VALUE_DIM=value_dim,
        VALUE_WIDTH=value_width,
        QUERY_TILE=tiles.query_tile,
        QUERY_PARTS=query_slots.shape[3] // tiles.query_tile,
        KEY_TILE=tiles.key_tile,
        KEY_PARTS=key_slots.shape[3] // tiles.key_tile,
        FIXED_PEAK=fixes_peak,
        **tiles.options,
    )
    return out, lse


@on_device
def gradients(
    q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float, upstream: BackwardInputs
) -> tuple[Tensor, Tensor, Tensor]:
    """Return dq, dk and dv through the plan's fully computed blocks. It must have no Filter."""
    out_gradient, lse, delta = upstream
    tiles = tiling.for_gradients(q.itemsize, max(q.shape[3], v.shape[3]))
    own_tile, other_tile = tiles[:2]
    query_slots, key_slots = (in_tiles(blocks, max(own_tile, other_tile)) for blocks in plan[:2])
    queries = [summarise(x, query_slots, pack=True) for x in (q, out_gradient)]
    keys = [summarise(x, key_slots, pack=True) for x in (k, v)]
    per_query = [gather(x[..., None], query_slots) for x in (lse, delta)]

    def side(
        own: list[Tensor], other: list[Tensor], wanted: int, listed: Sequence[Tensor]
    ) -> Tensor:
        gradient = torch.empty_like(own[wanted])
        launch(programs.pull_back, gradient.shape[:4].numel() // own_tile)(
            *own,
            *other,
            *per_query,
            *listed,
            *([None, gradient] if wanted else [gradient, None]),
            float(scale),
            own[0].shape[2],
            other[0].shape[2],
            WIDTH=own[0].shape[4],
            VALUE_WIDTH=own[1].shape[4],
            OWN_TILE=own_tile,
            OWN_PARTS=own[0].shape[3] // own_tile,
            OTHER_TILE=other_tile,
            OTHER_PARTS=other[0].shape[3] // other_tile,
            OWNS_KEYS=own is keys,
            **tiles.options,
        )
        return gradient

    # One gradient per launch: two accumulators do not fit the registers.
    by_key = _listed(plan.exact.mT)
    dq = side(queries, keys, 0, _listed(plan.exact))
    dk, dv = (side(keys, queries, wanted, by_key) for wanted in (0, 1))
    return (
        scatter(dq[..., : q.shape[3]], query_slots, q),
        scatter(dk[..., : k.shape[3]], key_slots, k),
        scatter(dv[..., : v.shape[3]], key_slots, v),
    )


def _in_8_bits(q: Tensor, slots: Tensor, packed_keys: Tensor, mean_key: Tensor) -> list[Tensor]:
    """Quantise keys and queries to int8. Return [keys, queries, query notes, key scales].

    The notes are the three numbers per query that `round_queries` stores.
    """
    keys, width = torch.empty_like(packed_keys, dtype=torch.int8), packed_keys.shape[4]
    steps, tile = mean_key.new_empty(keys.shape[:4]), tiling.streaming_tile(width, keys.shape[3])
    launch(programs.round_keys, steps.numel() // tile)(
        packed_keys, mean_key, keys, steps, steps.shape[2:].numel() // tile, WIDTH=width, TILE=tile
    )
    queries, notes = keys.new_empty(*slots.shape, width), mean_key.new_empty(*slots.shape, 3)
    tile = tiling.streaming_tile(2 * width, slots.shape[3])
    tensors = (q, q.stride(), slots, mean_key, queries, notes)
    sizes = (q.shape[1], slots.shape[2:].numel() // tile)
    launch(programs.round_queries, slots.numel() // tile)(
        *tensors, *sizes, DIM=q.shape[3], WIDTH=width, TILE=tile
    )
    return [keys, queries, notes, steps]


def _listed(exact: Tensor, filled: Tensor | None = None, slots: int = 0) -> tuple[Tensor, Tensor]:
    """Turn the boolean table `exact` into a list of chosen key blocks for each query block.

    Return the lists and two lengths for each: its number of full blocks and of shorter ones.
    """
    exact = exact.contiguous().view(torch.uint8)
    lists = torch.empty_like(exact, dtype=torch.int32)
    lengths = lists.new_empty(*exact.shape[:3], 2)
    launch(programs.list_exact_blocks, exact.shape[:3].numel())(
        exact, filled, lists, lengths, *exact.shape[2:], slots, STEP=512
    )
    return lists, lengths
