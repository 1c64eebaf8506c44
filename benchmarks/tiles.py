"""The tuning sweep: time the Triton kernel in other tilings than the shipped one."""

import functools
import itertools
from unittest import mock

from benchmarks import speed
from benchmarks.measure import race, table
from diffattn.kernels import piecewise_attention

CANDIDATES = [(4, 2, None), (4, 3, None), (8, 2, None), (8, 3, None), (8, 2, 128)]


def run(tokens: int = 32_760, heads: int = 12) -> None:
    from diffattn.kernels.backends.cuda import tiling

    rows = []
    for dim, query_block in itertools.product((64, 128), (64, 128)):
        q, k, v = speed.inputs(speed.Problem(tokens, heads, dim))
        call = functools.partial(
            piecewise_attention, q, k, v, block_size=(query_block, 64), groups={}
        )
        shipped = tiling.for_attention(q, dim, query_block)
        probes = tiling.for_probes(q, dim, 64)
        row = {"d": str(dim), "query block": str(query_block), "shipped": str(tuple(shipped))}
        expected = call().float()
        for warps, stages, registers in CANDIDATES:
            candidate = tiling.Tiling(*shipped[:2], warps, stages, registers)
            patches = {
                "for_attention": mock.Mock(return_value=candidate),
                "for_probes": mock.Mock(return_value=probes),
            }
            with mock.patch.multiple(tiling, **patches):
                try:
                    is_right = (call() - expected).norm() < speed.TOLERANCE * expected.norm()
                    result = f"{1000 * race({'it': call})['it']:.2f} ms" if is_right else "wrong"
                except Exception as error:  # too much shared memory, mostly
                    result = type(error).__name__
            row[f"{warps} warps, {stages} stages, {registers or 'any'} registers"] = result
        rows.append(row)
    table(f"Tilings, on {tokens:,} tokens × {heads} heads with blocks kept", rows)
