"""Scores of recorded maps. Each takes (outputs, [frames,] height, width), and scores each output.

In a spectrogram, time runs down the height and the mel bins rise along the width.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from diffattn.errors import SettingError
from diffattn.images.heat import over_time, stretched

__all__ = ["Alignment", "alignment", "attention_iou", "mel_band", "time_frequency"]


class Alignment(NamedTuple):
    """Holds how well attention maps match a mask: one number per output, or NaN if undefined."""

    iou: Tensor  # of the cells at or above the threshold, as are precision and recall
    precision: Tensor
    recall: Tensor
    average_precision: Tensor
    profile_correlation: Tensor  # of the means over time
    pointing: Tensor  # 1 where the peak lies in the target
    chance: Tensor  # the target's share of the cells: what AP and pointing give for a random map


def attention_iou(maps: Any, others: Any) -> Tensor:
    """Return Σ A·B / Σ((A + B) / 2)², where A and B each sum to 1 (Serianni et al., 2025).

    It is 1 for equal maps, 0 for disjoint ones and NaN for an empty one. `others` are maps or
    masks, for each output or one for all, and are resized to `maps`.
    """
    a = _as_maps(maps, "maps")
    b = _resized(_for_each_output(a, others, "others"), a.shape[1:])
    a, b = (x.flatten(1) / x.flatten(1).sum(1, keepdim=True) for x in (a, b))
    return (a * b).sum(1) / ((a + b) / 2).square().sum(1)


def time_frequency(maps: Any, size: tuple[int, int]) -> Tensor:
    """Return the maps resized to `size`, (time steps, mel bins), and each rescaled to [0, 1].

    This follows AIBA (arXiv 2509.20891).
    """
    given = _as_maps(maps, "maps")
    if given.ndim != 3 or len(size) != 2 or min(size) < 1:
        raise SettingError(
            "time_frequency needs maps of (outputs, time, frequency) and a size of (time steps, "
            f"bins), and got {tuple(given.shape)} and {size}."
        )
    return _projected(given, size)


def mel_band(low: float, high: float, size: tuple[int, int], top: float = 8000) -> Tensor:
    """Return a mask of (time steps, bins) for the bins centred from `low` to `high` Hz.

    The bins divide 0 to `top` Hz evenly on Slaney's mel scale.
    """
    if not (0 <= low < high and top > 0) or len(size) != 2 or min(size) < 1:
        raise SettingError(
            "mel_band needs 0 ≤ low < high, a top above 0 and a size of (time steps, bins), and "
            f"got {low}, {high}, {top} and {size}."
        )
    centres = torch.linspace(0, _mel(top), size[1] + 2, dtype=torch.float64)[1:-1]
    inside = (centres >= _mel(low)) & (centres <= _mel(high))
    if not inside.any():
        raise SettingError(f"No mel bin has its centre from {low} to {high} Hz. Widen the band.")
    return inside.repeat(size[0], 1)


def alignment(maps: Any, target: Any, threshold: float = 0.5) -> Alignment:
    """Score how well maps find a binary target, after AIBA (arXiv 2509.20891).

    `target` is a mask for each output or one for all, such as a `mel_band`. The maps are brought to
    its size and stretched to [0, 1], where `threshold` cuts them.
    """
    if not 0 <= threshold <= 1:
        raise SettingError(f"The threshold should lie from 0 to 1, and is {threshold}.")
    given = _as_maps(maps, "maps")
    wanted = _for_each_output(given, target, "target")
    if len(wanted[wanted > 0].unique()) > 1 or not wanted.flatten(1).any(1).all():
        raise SettingError(
            "The target should be a mask of two values, with some cell set for each output. "
            "Threshold it first."
        )
    heat, truth = _projected(given, wanted.shape[1:]), (wanted > 0).double()
    profiles = [x.flatten(1, -2).mean(1) for x in (heat, truth)]
    h, y = heat.flatten(1), truth.flatten(1)
    chosen, peaks = h >= threshold, h == h.amax(1, keepdim=True)
    hits = (chosen * y).sum(1)
    return Alignment(
        iou=hits / (chosen.sum(1) + y.sum(1) - hits),
        precision=hits / chosen.sum(1),
        recall=hits / y.sum(1),
        average_precision=torch.stack([*map(_average_precision, h, y)]),
        profile_correlation=_correlation(*profiles),
        pointing=(peaks * y).sum(1) / peaks.sum(1),  # tied peaks share the point
        chance=y.mean(1),
    )


def _average_precision(heat: Tensor, truth: Tensor) -> Tensor:
    """Return Σ (recall_n − recall_{n−1}) · precision_n over the map's distinct values."""
    _, rank, cells = (-heat).unique(return_inverse=True, return_counts=True)
    hits = rank.bincount(truth)
    return (hits / truth.sum() * hits.cumsum(0) / cells.cumsum(0)).sum()


def _correlation(a: Tensor, b: Tensor) -> Tensor:
    is_flat = (a.amax(1) == a.amin(1)) | (b.amax(1) == b.amin(1))
    a, b = (x - x.mean(1, keepdim=True) for x in (a, b))
    return ((a * b).sum(1) / (a.norm(dim=1) * b.norm(dim=1))).masked_fill(is_flat, math.nan)


def _mel(hertz: float) -> float:
    """Convert hertz to Slaney's mel scale, which is linear to 1 kHz and logarithmic above."""
    return 15 * hertz / 1000 if hertz < 1000 else 15 + 27 * math.log(hertz / 1000, 6.4)


def _projected(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    return torch.stack([*map(stretched, _resized(maps, size))])


def _resized(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    # Antialiased, or a thin mask could vanish between a coarse grid's samples.
    frames = maps.reshape(len(maps), -1, *maps.shape[-2:])
    frames = F.interpolate(frames, size[-2:], mode="bilinear", antialias=True)
    return torch.stack([over_time(x, size[0]) for x in frames]) if len(size) > 2 else frames[:, 0]


def _as_maps(given: Any, name: str, axes: tuple[int, ...] = (3, 4)) -> Tensor:
    try:
        maps = given if isinstance(given, Tensor) else torch.tensor(np.array(given, np.float64))
    except (TypeError, ValueError):
        raise SettingError(f"`{name}` should be an array of numbers, such as maps[word].") from None
    if maps.ndim not in axes or not maps.numel():
        raise SettingError(
            f"`{name}` should have the shape (outputs, [frames,] height, width) of the maps, and "
            f"has {tuple(maps.shape)}."
        )
    maps = maps.detach().cpu().double()
    if not (maps.isfinite() & (maps >= 0)).all():
        raise SettingError(f"`{name}` holds values that are negative, infinite or NaN.")
    return maps


def _for_each_output(maps: Tensor, given: Any, name: str) -> Tensor:
    """Check `given`, and return it expanded to one map for each output of `maps`."""
    others = _as_maps(given, name, (maps.ndim - 1, maps.ndim))
    others = others if others.ndim == maps.ndim else others[None]
    if len(others) not in (1, len(maps)):
        raise SettingError(
            f"`{name}` has {len(others)} outputs and the maps have {len(maps)}. Give one for each, "
            "or one for all."
        )
    return others.expand(len(maps), *others.shape[1:])
