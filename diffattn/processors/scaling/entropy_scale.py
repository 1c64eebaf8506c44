import math
from collections.abc import Iterator, Sequence
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor

from diffattn.errors import SettingError
from diffattn.extend import Branches, Call, Edit, Geometry, Scale, SelectiveProcessor, Size
from diffattn.families.base import Kind

Form = Literal["sqrt", "ssmax"]


class EntropyScale(SelectiveProcessor):
    """Keep attention as focused at other sizes as it was at the training size.

    Entropy grows like ln N with the number of keys N. Each layer's logits are multiplied by
    √(ln N / ln T), where T is that layer's N in training (Jin et al., 2023, arXiv 2306.08645), or
    by ln N / ln T, which is SSMax (Nakanishi, 2025, arXiv 2501.19399) without its learned factor.
    """

    trained_size: Size | None = None
    """Width and height of the training pictures, in pixels. By default the model's own."""
    trained_frames: PositiveInt | None = None
    """Length of the training videos. By default the model's own."""
    trained_tokens: PositiveInt | None = None
    """The picture's tokens in training, for audio and for models whose grid is unknown."""
    closest_size: bool = True
    """Take the closest training size where a model has a range of them, and not its usual one."""
    form: Form = "sqrt"
    """sqrt scales by √(ln N / ln T); ssmax by ln N / ln T."""
    branch: Branches = "both"
    """The guidance branch: positive, negative or both."""

    def layer_kinds(self) -> Sequence[Kind]:
        return ("self", "joint")

    def edits(self, call: Call) -> Iterator[Edit]:
        tokens, trained_tokens = math.prod(call.geometry.grid), self._trained_tokens(call.geometry)
        if tokens == trained_tokens:
            call.log.note("this is the training size, so there is nothing to scale")
        else:
            yield entropy_scale(call, trained_tokens, self.form)

    def _trained_tokens(self, geometry: Geometry) -> int:
        if self.trained_tokens:
            return math.ceil(self.trained_tokens / 4**geometry.level)
        if grid := geometry.trained_grid(self.trained_size, self.trained_frames, self.closest_size):
            return math.prod(grid)
        remedy = "trained_size=(width, height), and for video trained_frames"
        raise SettingError(
            "The size that this model was trained at is unknown. Give EntropyScale "
            f"{'trained_tokens' if geometry.flat or geometry.probed else remedy}."
        )


def entropy_scale(call: Call, trained_tokens: int, form: Form) -> Scale:
    unmasked, a = call.once(_unmasked, trained_tokens, form), call.attention
    tokens = math.prod(call.geometry.grid)
    call.log.note(f"logits × {unmasked:.2f} for {tokens} tokens, trained on {trained_tokens}")
    if a.mask is None:
        return Scale(unmasked)
    return Scale(_factor(call, a.visible_keys(), trained_tokens, form))


def _factor(call: Call, keys: Tensor, trained_tokens: int, form: Form) -> Tensor:
    trained = keys - math.prod(call.geometry.grid) + trained_tokens
    ratio = keys.clamp(min=2).log() / trained.clamp(min=2).log()
    return ratio if form == "ssmax" else ratio.sqrt()


def _unmasked(call: Call, trained_tokens: int, form: Form) -> float:
    return float(_factor(call, torch.tensor(call.attention.k.shape[2]), trained_tokens, form))
