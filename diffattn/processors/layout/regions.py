from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from diffattn.extend import Bias, Call, Edit, Fraction, Keys, SelectiveProcessor, Word
from diffattn.families.base import Family, Kind
from diffattn.images.regions import Region, warn_if_stretched

Strength = Annotated[float, Field(gt=0, le=1000)]
PlacedWords = Annotated[dict[Word, Region], Field(min_length=1)]


class WeightsByPlace(SelectiveProcessor):
    """Weights each word by the query's place. Regions and SocialDirector build on this class."""

    needs_grid: ClassVar[bool] = True

    def weights(self, call: Call) -> tuple[Keys, Tensor]:
        """Return the keys of the words to reweight, and a factor on each token's attention to them.

        The factors are (batch, picture tokens, keys).
        """
        raise NotImplementedError

    def layer_kinds(self) -> Sequence[Kind]:
        return ("cross", "joint")

    def bias(self, call: Call) -> Iterator[Edit]:
        if (bias := call.once(self._bias)).amount.numel():
            yield bias

    def _bias(self, call: Call) -> Bias:
        keys, weights = self.weights(call)
        others = (call.picture.start, call.attention.q.shape[2] - call.picture.stop)
        amount = F.pad(weights.log(), (0, 0, *others))[:, None]
        return Bias(keys.positions, amount)


def by_key(of_words: Tensor, members: Tensor) -> Tensor:
    """Turn weights (words, picture tokens) into weights (batch, picture tokens, keys).

    `members`, (batch, keys, words), says which words each key is in. It takes their largest weight.
    """
    return (of_words.T.to(members.device)[None, :, None] * members[:, None]).amax(-1)


def video_requirement(regions: Iterable[Region], family: Family) -> str | None:
    moves = any(region.moves for region in regions)
    return "needs a video model for regions that move" if moves and not family.is_video else None


class Regions(WeightsByPlace):
    """Bind phrases to parts of the picture: boxes or masks, which may overlap, and move in video.

    P'[q, k] ∝ w · P[q, k] for the keys of a phrase, where w is `strength` inside its region and
    `outside` elsewhere. The rest of the prompt applies everywhere.
    """

    regions: PlacedWords
    """For each phrase a box (x0, y0, x1, y1) in fractions, a mask, or a list of them."""
    strength: Strength = 1.0
    """The multiplier on a phrase's attention inside its region."""
    outside: Fraction = 0.0
    """The multiplier outside a phrase's region. 0 makes regions hard, and more makes them soft."""

    def required_words(self) -> Sequence[Word]:
        return list(self.regions)

    def unmet_requirement(self, family: Family) -> str | None:
        return video_requirement(getattr(self, "regions", {}).values(), family)

    def edits(self, call: Call) -> Iterator[Edit]:
        if self.strength == self.outside == 1:
            call.log.note("both multipliers are 1")
            return iter(())
        return self.bias(call)

    def weights(self, call: Call) -> tuple[Keys, Tensor]:
        warn_if_stretched(self.regions.values(), call.geometry.latent_size, call.log.warn)
        keys, grid = call.find(self.regions), call.geometry.grid
        covers = torch.stack([region.cover(grid).flatten() for region in self.regions.values()])
        weights = self.outside + (self.strength - self.outside) * by_key(covers, keys.members)
        return keys, weights.where(keys.members.any(-1)[:, None], 1.0)
