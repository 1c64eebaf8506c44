"""The functions of `kernels.explicit_keys` on Triton, in one launch each and without copies."""

from typing import Any

import torch
import triton
from torch import Tensor

from diffattn.kernels import explicit_keys
from diffattn.kernels.backends.comparing import compared_with
from diffattn.kernels.backends.cuda import programs, tiling
from diffattn.kernels.backends.cuda.launching import launch, on_device, with_strides
from diffattn.kernels.explicit_keys import ExplicitKeys
from diffattn.kernels.planning.blocks import empty_results


@compared_with(explicit_keys.merge)
@on_device
def merge(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: ExplicitKeys,
    rest: tuple[Tensor, Tensor] | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    out, lse = empty_results(q, v)
    further = with_strides(v, *(rest or (None, None)), out)
    _launch(programs.merge_keys, q, k, keys, scale, [*further, lse], v.shape[3])
    return out, lse


@compared_with(explicit_keys.merged_lse)
@on_device
def merged_lse(
    q: Tensor, k: Tensor, keys: ExplicitKeys, rest_lse: Tensor | None, scale: float
) -> Tensor:
    lse = q.new_empty(q.shape[:3], dtype=torch.float32)
    further = with_strides(None, None, rest_lse, None)
    _launch(programs.merge_keys, q, k, keys, scale, [*further, lse], value_dim=1)
    return lse


@compared_with(explicit_keys.probabilities)
@on_device
def probabilities(q: Tensor, k: Tensor, keys: ExplicitKeys, lse: Tensor, scale: float) -> Tensor:
    results = q.new_empty(*q.shape[:3], len(keys.positions), dtype=torch.float32)
    _launch(programs.key_probabilities, q, k, keys, scale, [*with_strides(lse), results])
    return results


def _launch(
    program: Any,
    q: Tensor,
    k: Tensor,
    keys: ExplicitKeys,
    scale: float,
    further: list[Any],
    value_dim: int = 0,
) -> None:
    batch, heads, queries, dim = q.shape
    tables = (
        None if table is None else table.expand(batch, heads, queries, columns)
        for table, columns in (
            (keys.gain, keys.edited),
            (keys.bias, keys.edited),
            (keys.mask, k.shape[2]),
        )
    )
    tiles = tiling.for_explicit(q.itemsize, max(dim, value_dim))
    values = {"VALUE_DIM": value_dim, "VALUE_WIDTH": tiling.width(value_dim)} if value_dim else {}
    launch(program, batch * heads * triton.cdiv(queries, tiles.query_tile))(
        *with_strides(q, k),
        keys.positions,
        *with_strides(*tables),
        float(scale),
        heads,
        queries,
        len(keys.positions),
        keys.edited,
        *further,
        DIM=dim,
        WIDTH=tiling.width(dim),
        TILE=tiles.query_tile,
        KEY_TILE=tiles.key_tile,
        **values,
        **tiles.options,
    )
