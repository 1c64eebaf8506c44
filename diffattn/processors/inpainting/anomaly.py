import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from diffattn.errors import error_field
from diffattn.extend import (
    Call,
    Edit,
    Evaluation,
    Fraction,
    Gain,
    OneOrMore,
    SelectiveProcessor,
    Stepped,
    Word,
    index_of,
)
from diffattn.families.base import Family, Kind
from diffattn.images.masks import DoubtfulMask, MaskPart
from diffattn.images.pictures import Picture, cropped, read_mask, read_picture
from diffattn.images.reading import size_text, warn_once

TINY = 1e-8  # keeps 1 / difference finite


@dataclass
class _State:
    """Holds the picture's latents, their noise, the mask and the current attention weights.

    Each is (outputs or 1, channels or 1, 1, height, width).
    """

    original: Tensor
    noise: Tensor
    mask: Tensor
    weights: Tensor


class AnomalyDiffusion(SelectiveProcessor):
    """Draw words into a mask on a picture, pressing them hardest where it has changed least.

    The adaptive attention reweighting of AnomalyDiffusion (Hu et al., 2024), after its authors'
    code and with its constants. Outside the mask the picture's latents are kept.
    """

    words: Annotated[tuple[Word, ...], Field(min_length=1), OneOrMore]
    """The words, learned tokens or token positions that describe what the mask should show."""
    image: Picture
    """The picture to change."""
    mask: Picture
    """White where the picture should change."""
    strength: Annotated[float, Field(ge=1, le=100)] = 1.5
    """The largest factor on the words' logits. 1 leaves plain masked generation."""
    dilation: Fraction = 0.25
    """How far the mask is widened at first, as a share of the picture's side. It shrinks to 0."""
    mask_part: MaskPart | None = None
    """The part of the mask that is meant, where that is not plain."""

    def layer_kinds(self) -> Sequence[Kind]:
        return ("cross", "joint")

    def required_words(self) -> Sequence[Word]:
        return self.words

    def unmet_requirement(self, family: Family) -> str | None:
        return "needs a model of pictures" if family.is_video or family.is_audio else None

    def start(self) -> list[_State]:
        return []

    def before_step(self, now: Evaluation) -> None:
        if not now.state:
            now.state.append(self._read(now))
        (state,), mask = now.state, self._widened(now, now.step)
        sameness = mask / ((now.latents - state.original).square().mean(1, keepdim=True) + TINY)
        share = sameness / sameness.sum((3, 4), keepdim=True)
        state.weights = (mask.sum() * share).clamp(1, self.strength)

    def edits(self, call: Call) -> Iterator[Edit]:
        keys, (state,) = call.find(self.words), call.state
        if self.strength == 1 or not keys.positions:
            return
        outputs = index_of((row.output for row in call.batch.rows), state.weights.device)
        weights = state.weights[outputs, 0]
        extra = F.interpolate(weights, call.geometry.grid[1:], mode="bilinear").flatten(2) - 1
        extra = F.pad(extra, (call.picture.start, call.attention.q.shape[2] - call.picture.stop))
        factor = 1 + extra[..., None] * keys.members.amax(2)[:, None, None]
        yield Gain(keys.positions, factor)

    def after_step(self, now: Evaluation, stepped: Stepped) -> Tensor:
        (state,) = now.state
        kept = now.schedule.noised(state.original, state.noise, now.schedule.index + 1)
        return torch.where(self._widened(now, now.step + 1) > 0, stepped.latents, kept)

    def _widened(self, now: Evaluation, step: int) -> Tensor:
        mask: Tensor = now.state[0].mask
        radius = math.floor(self.dilation * min(mask.shape[3:]) * (1 - step / now.steps) + 1e-9)
        return F.max_pool2d(mask[0], 2 * radius + 1, 1, radius)[None]

    def _read(self, now: Evaluation) -> _State:
        with error_field("AnomalyDiffusion.image"):
            picture, latents = read_picture(self.image), now.latents
        (height, width), stride = latents.shape[3:], now.geometry.vae_stride[1]
        size = (width * stride, height * stride)
        try:
            with error_field("AnomalyDiffusion.mask"):
                hole = read_mask(self.mask, picture.size, self.mask_part)
                picture, hole = cropped(picture, size), cropped(hole, size, "mask")
        except DoubtfulMask as error:
            raise error.naming("AnomalyDiffusion's `mask_part`") from None
        if picture.size != size:
            warn_once(
                f"The picture is scaled from {size_text(picture.size)} to the output's "
                f"{size_text(size)}. Set `size` for another."
            )
        original = now.encode_picture(picture)
        mask = now.encode_mask(hole)[None, None, None]
        alpha, sigma = now.schedule.level(now.schedule.index)
        # The same noise throughout, since deterministic samplers expect no new one.
        noise = (latents - alpha * original) / sigma
        return _State(original, noise, mask, torch.ones_like(mask))
