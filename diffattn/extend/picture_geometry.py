"""The grid of picture tokens in one attention layer."""

import math
from dataclasses import dataclass
from typing import Any

from diffattn.families.base import Family, Grid


@dataclass(frozen=True)
class Geometry:
    """Says how the picture's latents become the grid of tokens in one layer."""

    family: Family
    config: Any  # the denoiser's
    latent_size: Grid
    vae_stride: tuple[int, int]  # in time, and in space
    level: int = 0  # how many times the grid has been halved
    flat: int | None = None  # the number of tokens, where their grid is unknown
    inner: tuple[int, int] | None = None  # the sides at level 1, where a processor resizes them
    probed: Grid | None = None  # the grid, where a probe found it

    @property
    def grid(self) -> Grid:
        """Return the layer's tokens as (frames, height, width)."""
        if self.probed:
            return self.probed
        if self.inner and self.level:
            height, width = (math.ceil(side / 2 ** (self.level - 1)) for side in self.inner)
            return (1, height, width)
        return (1, 1, self.flat) if self.flat else self._tokens(self.latent_size)

    def trained_grid(
        self, size: tuple[int, int] | None = None, frames: int | None = None, closest: bool = False
    ) -> Grid | None:
        """Return the grid at the model's training size, or None if that is unknown.

        `size` (width, height) and `frames` override the training size. Where only the size is
        known, the length is taken to be that of this generation. With `closest`, the size is turned
        like this generation's, and is the closest one where the model was trained at a range.
        """
        known = self.family.trained_latent_size(self.config)
        if self.flat or self.probed or not (known or size):
            return None
        length, height, width = (
            trained or now
            for trained, now in zip(known or (0, 0, 0), self.latent_size, strict=True)
        )
        in_time, in_space = self.vae_stride
        if size:
            height, width = max(1, size[1] // in_space), max(1, size[0] // in_space)
        (_, high, wide), most = self.latent_size, self.family.largest_side
        if closest and most and not size:
            height, width = (high, wide) if high * wide <= most**2 else (most, most)
        elif closest and (height - width) * (high - wide) < 0:
            height, width = width, height
        if frames and self.family.is_video:
            length = (frames - 1) // in_time + 1
        return self._tokens((length, height, width))

    def _tokens(self, latent_size: Grid) -> Grid:
        frames, height, width = latent_size
        long, high, wide = self.family.patch(self.config)
        shrink = 2**self.level
        return (
            math.ceil(frames / long),
            math.ceil(height // high / shrink),
            math.ceil(width // wide / shrink),
        )
