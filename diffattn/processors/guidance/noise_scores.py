"""InitNO's two scores of a starting noise, from the attention calls of one pass."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from diffattn.errors import SettingError
from diffattn.extend import Call, Word
from diffattn.kernels.dense import widen
from diffattn.processors.analysis.running_maps import smoothed

SHARPNESS = 100


def noise_scores(calls: Sequence[Call], words: Sequence[Word]) -> tuple[Tensor, Tensor]:
    """Score starting noise by the attention `calls` that it caused. Return two (batch,) costs.

    The first is 1 minus the peak attention of the least attended of `words`. The second is how much
    the self-attention at the words' peaks overlaps.
    """
    finest = on_finest_grid(calls, "OptiPrune")
    # Some models attend one row at a time.
    by_row = [
        _scores([call for call in finest if call.attention.row == row], words)
        for row in dict.fromkeys(call.attention.row for call in finest)
    ]
    neglect, conflict = map(torch.cat, zip(*by_row, strict=True))
    return neglect, conflict


def on_finest_grid(calls: Sequence[Call], method: str) -> list[Call]:
    """Return the calls at the highest resolution that has text attention. Errors name `method`."""
    grids = [call.geometry.grid for call in calls if call.layer.kind != "self"]
    if not grids:
        raise SettingError(f"{method} needs a layer that attends to the text. Widen `layers=`.")
    return [call for call in calls if call.geometry.grid == max(grids)]


def by_kind(calls: Sequence[Call]) -> tuple[list[Call], list[Call]]:
    """Split calls into text attention and self-attention. Joint attention is in both lists."""
    with_text = [call for call in calls if call.layer.kind != "self"]
    return with_text, [call for call in calls if call.layer.kind != "cross"]


def _scores(calls: Sequence[Call], words: Sequence[Word]) -> tuple[Tensor, Tensor]:
    with_text, with_itself = by_kind(calls)
    _, maps, is_named = subject_maps(with_text, words)
    peaks, places = maps.flatten(2).max(2)
    neglect = 1 - peaks.masked_fill(~is_named, 1).amin(1)
    if not with_itself or len(words) < 2:
        return neglect, torch.zeros_like(neglect)

    rows = _mean(with_itself, lambda call: _own_attention(call, places))
    rows = smoothed(rows.view(maps.shape)).flatten(2)
    a, b = map(list, zip(*itertools.combinations(range(len(words)), 2), strict=True))
    overlap = torch.minimum(rows[:, a], rows[:, b]).sum(2) / (rows[:, a] + rows[:, b]).sum(2)
    counts = is_named[:, a] & is_named[:, b]
    return neglect, (overlap * counts).sum(1) / counts.sum(1).clamp(min=1)


def subject_maps(calls: Sequence[Call], words: Sequence[Word]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the subjects' attention maps, sharpened maps, and which subjects each prompt has.

    The maps are (batch, subjects, *grid), and the last tensor is bool (batch, subjects).
    """
    first = calls[0]
    keys = first.find(words)
    columns = [position - first.text.start for position in keys.positions]
    p = _mean(calls, _text_attention)
    # The first token draws most of CLIP's attention, and would win everywhere.
    competes = (p > 0).any(1, keepdim=True)
    competes[..., [0, -1]] = False
    competes[:, 0, columns] |= keys.members.amax(2) > 0
    sharp = (SHARPNESS * p).masked_fill(~competes, -math.inf).softmax(-1)
    plain, maps = (
        (each[..., columns] @ keys.members).mT.unflatten(2, first.geometry.grid)
        for each in (p, sharp)
    )
    return plain, smoothed(maps), keys.members.amax(1) > 0


def _text_attention(call: Call) -> Tensor:
    """Return attention normalised over the text alone: (batch, picture tokens, text tokens)."""
    a = call.attention
    bias = 0 if a.bias is None else a.bias[:, :, :1, call.text]

    def of(q: Tensor, k: Tensor) -> Tensor:
        logits = a.scale * widen(q[:, :, call.picture]) @ widen(k[:, :, call.text]).mT
        return (logits + bias).softmax(-1).mean(1).float()

    return checkpoint(of, a.q, a.k, use_reentrant=False)  # keeps no map for each head


def _own_attention(call: Call, places: Tensor) -> Tensor:
    """Return how the tokens at `places` attend to the picture: (batch, subjects, tokens)."""
    a = call.attention
    q = a.q[:, :, call.picture].take_along_dim(places[:, None, :, None], 2)
    return (a.scale * widen(q) @ widen(a.k[:, :, call.picture]).mT).softmax(-1).mean(1)


def _mean(calls: Sequence[Call], of: Callable[[Call], Tensor]) -> Tensor:
    return sum(map(of, calls[1:]), of(calls[0])) / len(calls)
