"""Ordering a grid along a Hilbert curve."""

import torch
from torch import Tensor


def hilbert_order(grid: tuple[int, ...]) -> Tensor:
    """The grid's tokens in the order of the curve through the smallest cube of side 2ⁿ round it.

    Each token's place is found by Skilling's method ("Programming the Hilbert curve", 2004).
    """
    sides = [side for side in grid if side > 1] or [1]
    axes = [*torch.unravel_index(torch.arange(torch.Size(sides).numel()), sides)]
    bits = range((max(sides) - 1).bit_length() - 1, -1, -1)
    # From the coarsest level down, turn each sub-cube into the standard orientation.
    for bit in bits[:-1]:
        below = (1 << bit) - 1
        for n in range(len(axes)):
            is_upper = axes[n] >> bit & 1 == 1
            exchanged = torch.where(is_upper, 0, (axes[0] ^ axes[n]) & below)
            axes[0] = axes[0] ^ torch.where(is_upper, below, exchanged)
            axes[n] = axes[n] ^ exchanged
    # The interleaved bits are now the Gray code of the place.
    place, parity = torch.zeros_like(axes[0]), torch.zeros_like(axes[0])
    for bit in bits:
        for axis in axes:
            parity = parity ^ (axis >> bit & 1)
            place = place << 1 | parity
    return place.argsort()
