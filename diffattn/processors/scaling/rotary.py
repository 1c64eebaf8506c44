"""Stretching rotary positions, by rotating queries and keys further than the model does."""

import math
from typing import Literal, get_args

import torch
from torch import Tensor

from diffattn.extend import Call, Inputs
from diffattn.families.base import Grid

Stretch = Literal["dype", "dype-ntk", "ntk", "interpolate"]
STRETCHES = get_args(Stretch)
# DyPE's ramps at pure noise, in turns of a pair of channels along the trained side.
TO_NTK, TO_LINEAR = (16, 2), (1.25, 0.75)


def extra_rotations(call: Call, method: str, trained: Grid, sigma: float) -> Tensor:
    """Return the factors that stretch positions at noise level `sigma`: complex (tokens, pairs)."""
    (_, *sides), device = call.geometry.grid, call.attention.q.device
    rotary = call.geometry.family.rotary(call.geometry.config)
    assert rotary is not None
    frame = torch.cartesian_prod(*(torch.arange(side, device=device) for side in sides))
    places = torch.zeros(call.attention.q.shape[2], 2, device=device)
    # In self-attention, any tokens before the picture's are reference frames on the same grid.
    own = places[: call.picture.stop] if call.layer.kind == "self" else places[call.picture]
    own[:] = rotary.spacing * frame.repeat(len(own) // len(frame), 1)
    if rotary.is_centred:
        start = max(sides) // 2 if rotary.text_at_corner else 0
        places[call.text] = start + torch.arange(len(places[call.text]), device=device)[:, None]
        for axis, side in enumerate(sides):
            own[:, axis] -= side - side // 2
    factors = [places.new_ones(len(places), size // 2) + 0j for size in rotary.channels]
    for axis, side in enumerate(trained[1:]):
        pairs, stretch = rotary.channels[1 + axis] // 2, max(1, sides[axis] / side)
        # NTK scaling slows the slowest pair by the whole stretch, and the fastest not at all.
        ntk = stretch ** -torch.linspace(0, 1, pairs, device=device)
        if method == "dype":
            turns = rotary.spacing * side / (2 * math.pi * sigma**2)
            to_ntk, to_linear = (_ramp(x, turns, rotary.base, ntk) for x in (TO_NTK, TO_LINEAR))
            speeds = 1 + to_ntk * (ntk + to_linear * (1 / stretch - ntk) - 1)
        elif method == "interpolate":
            speeds = torch.full_like(ntk, stretch ** -(sigma**2))
        else:
            speeds = ntk ** (2 * sigma**2 if method == "dype-ntk" else 1)
        rates = rotary.base ** -(torch.arange(pairs, device=device) / pairs)
        gain = 1 + 0.1 * math.log(stretch) if method == "dype" else 1  # YaRN's temperature
        factors[1 + axis] = gain * torch.exp(1j * places[:, axis, None] * rates * (speeds - 1))
    rotations = torch.cat(factors, 1)
    if method == "dype" and rotary.is_centred:  # DyPE leaves text alone that has places of its own
        rotations[call.text] = 1
    return rotations


def _ramp(ends: tuple[float, float], turns: float, base: float, like: Tensor) -> Tensor:
    """Return YaRN's ramp over the pairs, which rises from 0 to 1 as their turns fall past `ends`.

    `turns` are those of the fastest pair, and `like` has an entry for each pair.
    """
    pairs = len(like)
    start, stop = (pairs * math.log(turns / end, base) for end in ends)
    start, stop = max(math.floor(start), 0), min(math.ceil(stop), pairs)
    return ((torch.arange(pairs, device=like.device) - start) / max(stop - start, 1)).clamp(0, 1)


def rotate(rotations: Tensor) -> Inputs:
    """Return the edit that multiplies the channel pairs of queries and keys by `rotations`."""

    def turned(x: Tensor) -> Tensor:
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * rotations).flatten(-2).to(x.dtype)

    return Inputs(lambda q, k, v: (turned(q), turned(k), v))
