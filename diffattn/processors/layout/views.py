import math
from collections.abc import Iterator, Sequence
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from diffattn.errors import SettingError
from diffattn.extend import (
    Branches,
    Call,
    Channels,
    Edit,
    ExtraKeys,
    Geometry,
    SelectiveProcessor,
    Settings,
)
from diffattn.families.base import Family, Kind
from diffattn.images.pictures import Picture, cropped, read_picture

UNSEEN = -1e4  # finite, for a channel, and within float16


class ViewSettings(Settings):
    positions: Annotated[tuple[Picture, ...], Field(min_length=2)]
    """For each output a picture whose RGB is x, y, z. Black, white or transparent is background."""
    radius: Annotated[float, Field(ge=0.01, le=10)] = 0.1
    """How far attention reaches into the other views, where the range of a colour is 1."""
    strength: Annotated[float, Field(ge=0, le=1e4)] = 1.0
    """The multiplier on attention to the same point in another view. 0 turns it off."""


class Views(ViewSettings, SelectiveProcessor):
    """Let the outputs of one call, as views of one object, attend to each other where they meet.

    A token also sees the other views' tokens, with the bias ln strength − ‖x_i − x_j‖² / 2 radius²,
    where x is its place in space. Built from the abstract of GenesisTex2 (arXiv 2409.18401).
    """

    branch: Branches = "both"
    """The guidance branch: positive, negative or both."""

    def layer_kinds(self) -> Sequence[Kind]:
        return ("self", "joint")

    def unmet_requirement(self, family: Family) -> str | None:
        if family.is_guess:
            return "needs to know the model's grid and guidance branches"
        return "needs a model of still pictures" if family.is_video else None

    def edits(self, call: Call) -> Iterator[Edit]:
        a, own, views = call.attention, call.picture, len(self.positions)
        places = call.once(self._places).repeat(len(call.batch.parts), 1, 1)[:, None]
        if len(call.batch.rows) != views * len(call.batch.parts):
            raise SettingError(
                f"Views has {views} position maps, and this call makes {call.batch.outputs} "
                f"pictures. Ask for one picture for each: num_images_per_prompt={views}."
            )
        if not self.strength:
            call.log.note("its strength is 0")
            return
        x, on_object = places[..., :3] / self.radius, places[..., 3:] > 0
        # −‖x_i − x_j‖²/2 = x_i·x_j − ‖x_j‖²/2 − ‖x_i‖²/2: two terms in channels, one per query.
        square = -x.square().sum(-1, keepdim=True) / 2
        padding = (0, 0, own.start, a.q.shape[2] - own.stop)
        of_queries = F.pad(F.pad(x, (0, 1), value=1.0), padding)
        of_keys = torch.cat([x, square.where(on_object, UNSEEN)], -1)
        per_query = (square + math.log(self.strength)).where(on_object, -math.inf)
        bias = F.pad(per_query, padding, value=-math.inf)
        for turn in range(1, views):
            k, v, channels = (
                each.unflatten(0, (-1, views)).roll(turn, 1).flatten(0, 1)
                for each in (a.k[:, :, own], a.v[:, :, own], of_keys)
            )
            yield ExtraKeys(k, v, bias, channels=Channels(of_queries, channels))

    def _places(self, call: Call) -> Tensor:
        places = places_of(self.positions, call.geometry, call.geometry.grid[1:])
        return places.to(call.attention.q.device)


def places_of(sources: Sequence[str], geometry: Geometry, size: Sequence[int]) -> Tensor:
    """Read position maps, crop them to the output's shape, and pool them to a grid of `size`.

    The result is (views, cells, 4): the mean x, y and z, and the share on the object.
    """
    height, width = (side * geometry.vae_stride[1] for side in geometry.latent_size[1:])
    maps = [_read_map(each, view, (width, height)) for view, each in enumerate(sources)]
    sums = torch.stack([F.adaptive_avg_pool2d(each, (size[0], size[1])) for each in maps])
    totals, share = sums.flatten(2).mT.split(3, -1)
    centred = totals / share.clamp(min=1e-12) - 0.5  # small numbers round less
    return torch.cat([centred, share], -1)


def _read_map(source: str, view: int, shape: tuple[int, int]) -> Tensor:
    picture = cropped(read_picture(source, is_data=True), shape, "position map")
    rgb = torch.from_numpy(np.array(picture)).permute(2, 0, 1) / 255
    on_object = (rgb > 0).any(0) & (rgb < 1).any(0)
    if not on_object.any():
        raise SettingError(
            f"Position map {view} is all background. Give the object's x, y and z as red, green "
            "and blue."
        )
    return torch.cat([rgb, torch.ones_like(rgb[:1])]) * on_object
