"""Setting a repainted part into a picture, without a seam."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from scipy import ndimage
from torch import Tensor

from diffattn.images.reading import current_options, our_limits

ITERATIONS = 30  # on each grid, from the coarsest to the finest
MOST_CELLS = 2**20  # of the finest. The function is smooth, so a larger part takes it enlarged


def dilated(mask: Tensor, margin: int) -> Tensor:
    """Dilate a float mask (..., height, width) by `margin` cells on every side."""
    side, planes = 2 * margin + 1, mask.reshape(-1, 1, *mask.shape[-2:])
    planes = F.max_pool2d(planes, (side, 1), 1, (margin, 0))
    return F.max_pool2d(planes, (1, side), 1, (0, margin)).view_as(mask)


def blended(old: Image.Image, new: Image.Image, mask: Image.Image, margin: int) -> Image.Image:
    """Return `old` with the masked part of `new` set in by Poisson blending (Pérez et al., 2003).

    Pixels further than `margin` from the mask stay as they are. The rest are `new` plus the
    harmonic function that meets `old` at the edge.
    """
    x0, y0, x1, y1 = mask.getbbox() or (0, 0, 0, 0)
    reach = margin + 1
    x0, y0 = max(0, x0 - reach), max(0, y0 - reach)
    box = (x0, y0, min(old.width, x1 + reach), min(old.height, y1 + reach))
    with our_limits():
        before, after, hole = (np.array(each.crop(box)) for each in (old, new, mask))
    # Not `dilated`, whose time grows with the margin, which grows with the picture.
    inside = ndimage.maximum_filter(hole > 0, 2 * margin + 1)
    edge = ndimage.maximum_filter(inside, 3) & ~inside
    step = math.ceil(math.sqrt(inside.size / MOST_CELLS)) if current_options().tidy_pictures else 1
    height, width = hole.shape
    for channel, offsets in enumerate(_offsets(before, after, edge, step)):
        fine = Image.fromarray(offsets.numpy()).resize(
            (width, height), Image.Resampling.BILINEAR, (0, 0, width / step, height / step)
        )
        values = after[..., channel] + np.asarray(fine)
        values.round(out=values).clip(0, 255, out=values)
        np.copyto(before[..., channel], values, "unsafe", inside)
    result = old.copy()
    result.paste(Image.fromarray(before), box)
    return result


def _offsets(before: np.ndarray, after: np.ndarray, edge: np.ndarray, step: int) -> Tensor:
    """Return a smooth colour correction that makes `after` match `before` where `edge` is True.

    It solves Laplace's equation on cells of `step` pixels. Its shape is (3, rows, columns).
    """
    rows, columns = edge.nonzero()
    shape = tuple(-(-side // step) for side in edge.shape)
    counts, sums = np.zeros(shape, np.float32), np.zeros((*shape, 3), np.float32)
    cells = rows // step, columns // step
    np.add.at(counts, cells, 1)
    np.add.at(sums, cells, before[rows, columns].astype(np.float32) - after[rows, columns])
    means = torch.from_numpy(sums / counts.clip(min=1)[..., None]).permute(2, 0, 1)
    return _solve_laplace(means, torch.from_numpy(counts))


def _solve_laplace(values: Tensor, fixed: Tensor) -> Tensor:
    """Return the harmonic function that takes `values` where `fixed` is above 0.

    Conjugate gradients find it, starting from the solution on a grid of half the side.
    """
    if max(fixed.shape) == 1:
        return values * (fixed > 0)
    weights, sums = (
        F.avg_pool2d(x, 2, ceil_mode=True) for x in _padded(fixed[None], values * fixed)
    )
    coarse = _solve_laplace(sums / weights.clamp(min=1e-12), weights[0])
    guess = F.interpolate(coarse[None], fixed.shape, mode="bilinear")[0]
    x, free = torch.where(fixed > 0, values, guess), fixed == 0
    direction = residual = -_laplacian(x) * free
    for _ in range(ITERATIONS):
        if (before := residual.square().sum()) < 1e-6:
            break
        bent = _laplacian(direction) * free
        length = before / (direction * bent).sum()
        x, residual = x + length * direction, residual - length * bent
        direction = residual + residual.square().sum() / before * direction
    return x


def _laplacian(x: Tensor) -> Tensor:
    """Return the negated Laplacian of `x`, with no flow across the picture's edge."""
    p = F.pad(x, (1, 1, 1, 1), mode="replicate")
    return 4 * x - p[:, :-2, 1:-1] - p[:, 2:, 1:-1] - p[:, 1:-1, :-2] - p[:, 1:-1, 2:]


def _padded(*planes: Tensor) -> list[Tensor]:
    return [F.pad(x, (0, x.shape[2] % 2, 0, x.shape[1] % 2)) for x in planes]
