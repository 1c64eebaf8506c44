"""The Triton programs for a few keys with edited logits, as in `kernels.explicit_keys`."""

import triton
import triton.language as tl

from diffattn.kernels.backends.cuda.programs.common import sliced_rows, token_rows

LENGTHS = ["heads", "queries", "count", "edited"]


@triton.jit
def _own_queries(queries, TILE: tl.constexpr):
    """Return this program's head and its queries' numbers, which are -1 past the last query."""
    tiles = tl.cdiv(queries, TILE)
    rows = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    return (tl.program_id(0) // tiles).to(tl.int64), tl.where(rows < queries, rows, -1)


@triton.jit
def _entries(table, strides, head, heads, rows, columns, exists, other):
    """Load these rows and columns of a table (batch, heads, queries, keys), as float32."""
    start = table + head // heads * strides[0] + head % heads * strides[1]
    places = rows.to(tl.int64)[:, None] * strides[2] + columns.to(tl.int64)[None, :] * strides[3]
    inside = (rows >= 0)[:, None] & exists[None, :]
    return tl.load(start + places, inside, other=other).to(tl.float32)


@triton.jit
def _logits(
    query,
    k,
    k_strides,
    places,
    gain,
    gain_strides,
    bias,
    bias_strides,
    mask,
    mask_strides,
    scale,
    head,
    heads,
    rows,
    columns,
    count,
    edited,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Return the logits of `query` for the keys `places[columns]`, and those keys' token indices.

    A logit is scale · q·k · gain + bias + mask. Only the first `edited` keys have a gain and bias.
    """
    tokens = tl.load(places + columns, columns < count, other=-1)
    keys = sliced_rows(k, head, heads, tokens, k_strides, 0, DIM, WIDTH)
    logits = scale * tl.dot(query, tl.trans(keys), input_precision="ieee")
    if gain is not None:
        logits *= _entries(gain, gain_strides, head, heads, rows, columns, columns < edited, 1.0)
    if bias is not None:
        logits += _entries(bias, bias_strides, head, heads, rows, columns, columns < edited, 0.0)
    if mask is not None:
        logits += _entries(mask, mask_strides, head, heads, rows, tokens, tokens >= 0, 0.0)
    return tl.where((tokens >= 0)[None, :], logits, -float("inf")), tokens


@triton.jit(do_not_specialize=LENGTHS)
def merge_keys(
    q,
    q_strides,
    k,
    k_strides,
    places,
    gain,
    gain_strides,
    bias,
    bias_strides,
    mask,
    mask_strides,
    scale,
    heads,
    queries,
    count,
    edited,
    v,
    v_strides,
    rest,
    rest_strides,
    rest_lse,
    lse_strides,
    out,
    out_strides,
    lse,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
):
    """Store in `out` and `lse` a tile of queries' attention output and log-sum-exp over all keys.

    Only the keys listed in `places` are computed here; `rest` and `rest_lse` hold the results over
    the others. If `v` is None, only `lse` is stored.
    """
    head, rows = _own_queries(queries, TILE)
    query = sliced_rows(q, head, heads, rows, q_strides, 0, DIM, WIDTH)
    peak, mass = tl.full([TILE], -3e38, tl.float32), tl.zeros([TILE], tl.float32)
    sums = tl.zeros([TILE, VALUE_WIDTH], tl.float32)
    if rest_lse is not None:
        own = rest_lse + head // heads * lse_strides[0] + head % heads * lse_strides[1]
        given = tl.load(own + rows * lse_strides[2], rows >= 0, other=0.0)
        peak = tl.maximum(peak, given)
        mass = tl.exp(given - peak)
    if rest is not None:
        seen = tl.where(mass == 0, -1, rows)  # a row without keys may hold anything
        sums += sliced_rows(rest, head, heads, seen, rest_strides, 0, VALUE_DIM, VALUE_WIDTH)

    for start in range(0, count, KEY_TILE):
        logits, tokens = _logits(
            query,
            k,
            k_strides,
            places,
            gain,
            gain_strides,
            bias,
            bias_strides,
            mask,
            mask_strides,
            scale,
            head,
            heads,
            rows,
            start + tl.arange(0, KEY_TILE),
            count,
            edited,
            DIM,
            WIDTH,
        )
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        weights, decay = tl.exp(logits - new_peak[:, None]), tl.exp(peak - new_peak)
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
        if v is not None:
            values = sliced_rows(v, head, heads, tokens, v_strides, 0, VALUE_DIM, VALUE_WIDTH)
            sums *= decay[:, None]
            sums = tl.dot(weights.to(values.dtype), values, sums, input_precision="ieee")

    tl.store(lse + head * queries + rows, peak + tl.log(mass), rows >= 0)
    if v is not None:
        targets, wanted = token_rows(out, head, heads, rows, out_strides, VALUE_DIM, VALUE_WIDTH)
        sums /= tl.where(mass == 0, 1.0, mass)[:, None]
        tl.store(targets, sums.to(out.dtype.element_ty), wanted)


@triton.jit(do_not_specialize=LENGTHS)
def key_probabilities(
    q,
    q_strides,
    k,
    k_strides,
    places,
    gain,
    gain_strides,
    bias,
    bias_strides,
    mask,
    mask_strides,
    scale,
    heads,
    queries,
    count,
    edited,
    lse,
    lse_strides,
    results,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
):
    """Store a tile of queries' probabilities for the keys at `places`, given the overall `lse`."""
    head, rows = _own_queries(queries, TILE)
    query = sliced_rows(q, head, heads, rows, q_strides, 0, DIM, WIDTH)
    own = lse + head // heads * lse_strides[0] + head % heads * lse_strides[1]
    total = tl.maximum(tl.load(own + rows * lse_strides[2], rows >= 0, other=0.0), -3e38)
    for start in range(0, count, KEY_TILE):
        columns = start + tl.arange(0, KEY_TILE)
        logits, tokens = _logits(
            query,
            k,
            k_strides,
            places,
            gain,
            gain_strides,
            bias,
            bias_strides,
            mask,
            mask_strides,
            scale,
            head,
            heads,
            rows,
            columns,
            count,
            edited,
            DIM,
            WIDTH,
        )
        targets = results + (head * queries + rows)[:, None] * count + columns[None, :]
        inside = (rows >= 0)[:, None] & (tokens >= 0)[None, :]
        tl.store(targets, tl.exp(logits - total[:, None]), inside)
