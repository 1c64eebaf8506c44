"""Fitting settings to a model (tune, calibrate, distil, profile), and scoring outputs by PSNR."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from diffattn.extend import Processor

# One seeded generation with these processors added. Gives its outputs' pixels, in [0, 1].
Sample = Callable[[Sequence[Processor]], Tensor]
PERFECT_PSNR = 80.0  # so that outputs which happen to be equal do not decide a mean


def psnrs(outputs: Sequence[Tensor], dense: Sequence[Tensor]) -> Tensor:
    """Return the PSNR of each output against the same output of dense attention, in decibels."""
    errors = [(a - b).flatten(1).square().mean(1) for a, b in zip(outputs, dense, strict=True)]
    return (-10 * torch.cat(errors).log10()).clamp(max=PERFECT_PSNR)


def psnr(outputs: Sequence[Tensor], dense: Sequence[Tensor]) -> float:
    """Return the mean PSNR of the outputs against those of dense attention, in decibels."""
    return psnrs(outputs, dense).mean().item()
