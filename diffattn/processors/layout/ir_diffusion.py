import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from pydantic import BeforeValidator, Field, StringConstraints, model_validator
from torch import Tensor

from diffattn.errors import SettingError
from diffattn.extend import (
    Call,
    Channels,
    Edit,
    Evaluation,
    ExtraKeys,
    Layer,
    SelectiveProcessor,
    Settings,
)
from diffattn.families.base import Family, Kind
from diffattn.images.heat import as_image
from diffattn.images.pictures import Picture, read_rgba
from diffattn.images.regions import Region, warn_if_stretched

APART = 100.0  # its square comes off the logits between subjects. Channels cannot hold -inf

Subject = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Pictures = Annotated[
    tuple[Picture, ...], BeforeValidator(lambda x: x if isinstance(x, list | tuple) else [x])
]


@dataclass
class _State:
    references: "References | None" = None
    masks: Sequence[Tensor] = ()  # of the subjects in the references, once those have been moved


class SubjectSettings(Settings):
    strength: Annotated[float, Field(ge=0, le=1e4)] = 1.0
    """The multiplier on a subject's attention to its reference. 0 turns it off."""
    isolate: bool = True
    """Hide the subjects from one another. It needs dense attention."""
    reposition: bool = True
    """Scale and move each reference so that its subject lies where the new one will."""


class IRDiffusion(SubjectSettings, SelectiveProcessor):
    """Give each of several subjects the looks of a reference picture, and keep them apart.

    In its region a subject also attends to its reference's keys and values, and not to the other
    subjects. It does not put them there: stack Regions, or let Cast find their places. Built from
    the abstract of IR-Diffusion (He et al., 2024, arXiv 2411.19261).
    """

    regions: Annotated[dict[Subject, Region], Field(min_length=1)]
    """For the words of each subject, its box (x0, y0, x1, y1) or mask. The first wins overlaps."""
    images: Pictures
    """A reference picture for each subject, in the same order."""
    masks: tuple[Region, ...] | None = None
    """For each picture, the subject's box or mask in it. By default all that is not transparent."""
    branch: Literal["positive", "both"] = "both"
    """The guidance branch: positive or both."""

    runs_side_passes: ClassVar[bool] = True

    @model_validator(mode="after")
    def _one_for_each(self) -> Self:
        for name, given in (("images", self.images), ("masks", self.masks)):
            if given is not None and len(given) != len(self.regions):
                raise SettingError(
                    f"IRDiffusion has {len(self.regions)} subjects and {len(given)} `{name}`. "
                    "Give one for each, in the same order."
                )
        if any(region.moves for region in (*self.regions.values(), *(self.masks or ()))):
            raise SettingError("IRDiffusion's regions cannot move. Give boxes or masks.")
        return self

    def layer_kinds(self) -> Sequence[Kind]:
        return ("self", "joint")

    def unmet_requirement(self, family: Family) -> str | None:
        is_other = family.is_video or family.is_audio or not family.text
        return "needs a model of pictures that reads text" if is_other else None

    def kept_bytes(self, keys: float) -> float:
        return 2 * len(self.images) * keys  # each reference's keys and values

    def required_kernel(self) -> Literal["dense"] | None:
        return "dense" if self._isolates else None

    @property
    def _isolates(self) -> bool:
        return self.isolate and len(self.regions) > 1

    def start(self) -> _State:
        return _State()

    def before_evaluation(self, now: Evaluation) -> None:
        state: _State = now.state
        if not self.strength:
            now.log.note("its strength is 0, so it reads no reference")
            return
        if state.references is None:
            size = [side * now.geometry.vae_stride[1] for side in now.latents.shape[3:]]
            moved = [self._reference(n, *size) for n in range(len(self.images))]
            pictures, state.masks = zip(*moved, strict=True)
            state.references = References(now, pictures, list(self.regions))
        state.references.follow(now)

    def edits(self, call: Call) -> Iterator[Edit]:
        warn_if_stretched(self.regions.values(), call.geometry.latent_size, call.log.warn)
        inside, shown = call.once(self._tokens)
        q, references = call.attention.q, call.state.references
        inside = F.pad(inside, (0, 0, call.picture.start, q.shape[2] - call.picture.stop))
        if self._isolates:
            of_another = inside.sum(1, keepdim=True) - inside
            yield Channels((APART * inside).to(q), (-APART * of_another).to(q))
        for n, tokens in enumerate(shown):
            k, v = (x[:, :, tokens] for x in references.at(call, n))
            yield ExtraKeys(k, v, query_bias=(self.strength * inside[:, n, None]).log())

    def _tokens(self, call: Call) -> tuple[Tensor, list[Tensor]]:
        """Return each subject's tokens in the output, and in its reference picture.

        The first is (tokens, subjects), and 1 for the subject that a token belongs to, if any. The
        second holds the positions of the subject's tokens, for each reference.
        """
        masks, grid, device = call.state.masks, call.geometry.grid, call.attention.q.device
        claims = torch.stack([each.tokens(grid).flatten() for each in self.regions.values()], 1)
        inside = claims & (claims.cumsum(1) == 1)
        for subject, has_tokens in zip(self.regions, inside.any(0), strict=True):
            if not has_tokens:
                call.log.note(f"in some layers, earlier regions leave no token to {subject!r}")
        shares = [F.adaptive_avg_pool2d(mask[None], grid[1:]).flatten() for mask in masks]
        shown = [(x >= x.max().clamp(max=0.5)).nonzero()[:, 0].to(device) for x in shares]
        return inside.float().to(device), shown

    def _reference(self, n: int, height: int, width: int) -> tuple[Image.Image, Tensor]:
        """Return reference picture `n` and its subject's mask, resized to `height` and `width`.

        With `reposition`, the subject is also moved and scaled to fit its region.
        """
        rgba = torch.from_numpy(np.array(read_rgba(self.images[n]))).permute(2, 0, 1) / 255
        if self.masks:
            rgba[3] = self.masks[n].cover((1, rgba.shape[1], rgba.shape[2]))[0]
        if not rgba[3].any():
            raise SettingError(f"Reference picture {n + 1} is all transparent. Give `masks`.")
        places = rgba[3], [*self.regions.values()][n].cover((1, height, width))[0]
        source, target = (_box(x if self.reposition else torch.ones_like(x)) for x in places)
        pixels, mask = _moved(rgba, source, target, (height, width))
        return as_image(pixels.permute(1, 2, 0)), mask


class _Box(NamedTuple):
    centre: Tensor  # (y, x) in pixels, as is the size
    size: Tensor


def _box(mask: Tensor) -> _Box:
    places = (mask >= mask.max() / 2).nonzero()
    start, stop = places.amin(0), places.amax(0) + 1
    return _Box((start + stop) / 2, stop - start)


def _moved(
    rgba: Tensor, source: _Box, target: _Box, size: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """Return colours and mask, scaled and shifted so that box `source` fits into `target`."""
    scale = float((target.size / source.size).min())
    places = torch.cartesian_prod(*map(torch.arange, size)).view(1, *size, 2) + 0.5
    origins = (places - target.centre) / scale + source.centre
    grid = (2 * origins / torch.tensor(rgba.shape[1:]) - 1).flip(-1)
    if scale < 1:  # sampling alone would alias
        smaller = [math.ceil(scale * side) for side in rgba.shape[1:]]
        rgba = F.interpolate(rgba[None], smaller, mode="bilinear", antialias=True)[0]
    return (
        F.grid_sample(rgba[None, :3], grid, padding_mode="border", align_corners=False)[0],
        F.grid_sample(rgba[None, 3:], grid, padding_mode="zeros", align_corners=False)[0, 0],
    )


class References:
    """Runs reference pictures through extra denoiser passes, and keeps their keys and values.

    All outputs and guidance branches share them, so each costs one row of a batch in each step.
    """

    def __init__(
        self, now: Evaluation, pictures: Sequence[Image.Image], captions: Sequence[str]
    ) -> None:
        self._clean = torch.cat([*map(now.encode_picture, pictures)])
        # Not an output's own noise, or outputs would depend on the others in their batch.
        noise = torch.randn(self._clean.shape[1:], generator=torch.Generator().manual_seed(0))
        self._noise, self._text = noise.to(self._clean), now.encode(captions)
        self._index: int | None = None
        self._seen: dict[tuple[Layer, int], tuple[Tensor, Tensor]] = {}

    def follow(self, now: Evaluation) -> None:
        """Run the denoiser on the noised reference pictures, and store their keys and values.

        Call it in `before_evaluation`. Further calls at the same timestep do nothing.
        """
        if self._index != now.inputs.index:
            self._index = now.inputs.index
            rows = now.inputs.only("positive").take([0] * len(self._clean))
            noised = now.schedule.noised(self._clean, self._noise, self._index)
            now.watch(rows.with_text(self._text).with_latents(noised), self._keep)

    def at(self, call: Call, reference: int) -> tuple[Tensor, Tensor]:
        """Return one reference's keys and values in this layer: (1, heads, tokens, dim)."""
        return self._seen[call.layer, reference]

    def _keep(self, call: Call) -> None:
        a = call.attention
        for row, k, v in zip(call.batch.rows, a.k, a.v, strict=True):
            self._seen[call.layer, row.prompt] = k[None, :, call.picture], v[None, :, call.picture]
