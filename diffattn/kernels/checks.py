"""Checks of the kernels' arguments, which run before any pointer is touched."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from diffattn.errors import SettingError, suggest
from diffattn.kernels.planning.int8 import PRECISIONS

MAX_HEAD_SIZE = 256
MAX_BLOCK_SIZE = 1024
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
NEEDS_ADAPTIVE = (
    "A tolerance, or a density for each row, needs the default method. Set variant to 'grouped', "
    "and refine and adaptive to true."
)

Positions = slice | Sequence[int] | Tensor


def _check_qkv(q: Tensor, k: Tensor, v: Tensor) -> None:
    def refuse(rule: str) -> SettingError:
        found = ", ".join(f"{tuple(x.shape)} {x.dtype} on {x.device}" for x in (q, k, v))
        return SettingError(f"q, k and v {rule}; got {found}.")

    if not q.ndim == k.ndim == v.ndim == 4:
        raise refuse("must have the shape (batch, heads, tokens, dim)")
    if q.shape[:2] != k.shape[:2] or k.shape[:3] != v.shape[:3] or q.shape[3] != k.shape[3]:
        raise refuse("must agree in batch and heads, q and k in dim, and k and v in tokens")
    if q.numel() == 0 or v.numel() == 0:
        raise refuse("must not be empty")
    if max(q.shape[3], v.shape[3]) > MAX_HEAD_SIZE:
        raise refuse(f"may have a head size of at most {MAX_HEAD_SIZE}")
    if not q.dtype == k.dtype == v.dtype or q.dtype not in DTYPES:
        raise refuse("must all be float32, all float16 or all bfloat16")
    if not q.device == k.device == v.device:
        raise refuse("must be on one device")


def check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    """Raise, with a suggestion, unless the value of this argument is one of the choices."""
    if value not in choices:
        raise SettingError(f"There is no {name} {value!r}. {suggest(str(value), choices)}")


def checked_inputs(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, key_mask: Tensor | None, precision: str
) -> tuple[float, Tensor | None]:
    """Check the arguments that both kernels take. Return the scale and key mask to use."""
    _check_qkv(q, k, v)
    check_choice("precision", precision, PRECISIONS)
    if key_mask is not None:
        key_mask = checked_mask("key_mask", key_mask, (k.shape[0], k.shape[2]), 1, q)
    if scale is not None and not -math.inf < scale < math.inf:
        raise SettingError(f"scale must be a finite number, not {scale}.")
    return q.shape[3] ** -0.5 if scale is None else scale, key_mask


def check_budget(density: float | Tensor, tolerance: float | None, variant: str, q: Tensor) -> None:
    """Raise unless the density and the tolerance are in range and suit the variant."""
    if isinstance(density, Tensor):
        if density.shape != q.shape[:1] or density.device != q.device:
            raise SettingError(
                f"A tensor of densities must have shape ({len(q)},) and be on {q.device}; "
                f"got {tuple(density.shape)} on {density.device}."
            )
    elif not 0 < density <= 1:
        raise SettingError(f"density must be above 0 and at most 1, not {density}.")
    if tolerance is not None and not 0 < tolerance < 1:
        raise SettingError(f"tolerance must be above 0 and below 1, as in 0.05, not {tolerance}.")
    if variant != "adaptive" and (tolerance is not None or isinstance(density, Tensor)):
        raise SettingError(NEEDS_ADAPTIVE)


def checked_block_size(block_size: int | Sequence[int]) -> tuple[int, int]:
    """Return the sizes of query blocks and key blocks, given one size or a pair."""
    sizes = tuple(block_size) if isinstance(block_size, Sequence) else (block_size, block_size)
    if len(sizes) != 2 or not all(isinstance(n, int) and 1 <= n <= MAX_BLOCK_SIZE for n in sizes):
        raise SettingError(
            f"block_size must be a whole number from 1 to {MAX_BLOCK_SIZE}, "
            f"or a (query, key) pair of them; got {block_size!r}."
        )
    return sizes[0], sizes[1]


def checked_mask(name: str, mask: Tensor, shape: Sequence[int], free: int, q: Tensor) -> Tensor:
    """Return a boolean mask on q's device, in `shape`. Its first `free` axes may be given as 1."""
    fits = mask.ndim == len(shape) and all(
        have == want or (axis < free and have == 1)
        for axis, (have, want) in enumerate(zip(mask.shape, shape, strict=False))
    )
    if mask.dtype != torch.bool or not fits:
        raise SettingError(
            f"{name} must be boolean with shape {tuple(shape)}, True where attention is allowed; "
            f"got {mask.dtype} with shape {tuple(mask.shape)}."
        )
    return mask.to(q.device).expand(*shape)


def checked_positions(name: str, positions: Positions | None, tokens: int) -> list[int]:
    """Return sorted token numbers, given a slice, a list of positions or a boolean mask."""
    if positions is None:
        return []
    if isinstance(positions, slice):
        return sorted(range(tokens)[positions])
    if isinstance(positions, Tensor):
        if positions.dtype == torch.bool and positions.shape[-1:] == (tokens,):
            rows = positions.reshape(-1, tokens)
            if (rows == rows[0]).all():
                return rows[0].nonzero().flatten().tolist()
        positions = positions.tolist()
    if isinstance(positions, Sequence) and all(
        type(n) is int and 0 <= n < tokens for n in positions
    ):
        return sorted(set(positions))
    raise SettingError(
        f"{name} must be a slice, positions from 0 to {tokens - 1}, "
        f"or a boolean mask of length {tokens} that is the same for the whole batch."
    )
