"""Stretching rotary positions by s.

In NTK scaling the slowest pair of channels slows by s, the fastest not. Interpolation slows all.
"""

import torch
from torch import Tensor

from diffattn.extend import Call, Inputs
from diffattn.families.base import Rotary


def further_turns(
    call: Call, rotary: Rotary, stretches: tuple[float, float], interpolates: bool = False
) -> Tensor:
    """From the model's own angles to the scaled ones: complex (tokens, pairs of channels)."""
    (frames, *sides), device = call.geometry.grid, call.attention.q.device
    axes = [torch.arange(side, device=device) for side in sides]
    places = torch.zeros(call.attention.q.shape[2], 2, device=device)
    places[call.picture] = torch.cartesian_prod(*axes).repeat(frames, 1).float()
    if rotary.is_centred:
        places[call.text] = (
            max(sides) // 2 + torch.arange(len(places[call.text]), device=device)[:, None]
        )
        for axis, side in enumerate(sides):
            places[call.picture, axis] -= side - side // 2
    angles = [places.new_zeros(len(places), size // 2) for size in rotary.channels]
    for axis, stretch in enumerate(stretches):
        pairs = rotary.channels[1 + axis] // 2
        rates = rotary.base ** -(torch.arange(pairs, device=device) / pairs)
        slowed = rates / stretch ** torch.linspace(int(interpolates), 1, pairs, device=device)
        angles[1 + axis] = places[:, axis, None] * (slowed - rates)
    return torch.exp(1j * torch.cat(angles, 1))


def turned(turns: Tensor) -> Inputs:
    def turn(x: Tensor) -> Tensor:
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)

    return Inputs(lambda q, k, v: (turn(q), turn(k), v))
