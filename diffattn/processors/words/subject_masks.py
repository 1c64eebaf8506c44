"""DeLeak's masks, made from maps of the shape (batch, subjects, frames, height, width)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

PUBLISHED_GRID = 32  # the side of the grid for which the 3×3 opening was chosen


def z_scores(maps: Tensor) -> Tensor:
    attention = maps.flatten(2)
    spread = attention.std(-1, keepdim=True) if attention.shape[-1] > 1 else attention
    return ((attention - attention.mean(-1, keepdim=True)) / spread.clamp(min=1e-30)).view_as(maps)


def thresholded(z: Tensor, threshold: float, radius: int | None, exclusive: bool) -> Tensor:
    """Return masks of where each z-scored map exceeds `threshold`, without specks of `radius`.

    With `exclusive`, a token in several masks stays only in that of the highest map.
    """
    if radius is None:
        radius = int(math.sqrt(math.prod(z.shape[-2:])) / PUBLISHED_GRID + 0.49)
    masks = _smoothed(z > threshold, radius)
    if exclusive:
        winner = z.masked_fill(~masks, -math.inf).argmax(1, keepdim=True)
        masks = masks & torch.zeros_like(masks).scatter_(1, winner, True)
    return masks


def compact(z: Tensor, threshold: float) -> Tensor:
    """Turn z-scored maps (batch, subjects, frames, height, width) into disc-shaped bool masks.

    Each disc is centred on its map's peak, and has the area where the map exceeds `threshold`. The
    highest peak is placed first. Later centres must lie outside the earlier discs.
    """
    axes = (torch.arange(side, device=z.device).float() for side in z.shape[-2:])
    places = torch.cartesian_prod(*axes)
    frames = z.transpose(1, 2).flatten(0, 1)  # (batch × frames, subjects, height, width)
    areas = (frames > threshold).flatten(2).sum(-1, keepdim=True)
    free = F.avg_pool2d(frames, 3, 1, 1, count_include_pad=False).flatten(2)
    distances = torch.full_like(free, math.inf)  # from its peak, within a subject's disc
    subjects = torch.arange(z.shape[1], device=z.device)[:, None]
    for _ in subjects:
        best = free.flatten(1).argmax(1)[:, None, None]
        is_chosen = (subjects == best // len(places)) & distances.isinf().all(-1, keepdim=True)
        from_peak = (places - places[best % len(places)]).square().sum(-1)
        area = (areas * is_chosen).sum(1, keepdim=True)
        reach = from_peak.sort(-1).values.gather(-1, (area - 1).clamp(0, len(places) - 1))
        disc = (from_peak <= reach) & (area > 0)
        distances = torch.where(is_chosen & disc, from_peak, distances)
        free = free.masked_fill(disc | is_chosen, -math.inf)
    masks = (subjects == distances.argmin(1, keepdim=True)) & distances.isfinite()
    return masks.unflatten(0, (len(z), -1)).transpose(1, 2).reshape(z.shape)


def _smoothed(masks: Tensor, radius: int) -> Tensor:
    """Apply a morphological opening to each frame, then a closing of twice the radius."""

    def dilate(x: Tensor, by: int) -> Tensor:
        return F.max_pool2d(x, 2 * by + 1, stride=1, padding=by)

    def erode(x: Tensor, by: int) -> Tensor:
        return -dilate(-x, by)

    if radius == 0:
        return masks
    opened = dilate(erode(masks.flatten(1, 2).float(), radius), radius)
    return erode(dilate(opened, 2 * radius), 2 * radius).view(masks.shape) > 0
