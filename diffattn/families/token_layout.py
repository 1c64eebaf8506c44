"""Which tokens a denoiser attends to in one evaluation, and in which order."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Grid = tuple[int, int, int]  # frames, height, width


class Extras(NamedTuple):
    """Counts the tokens beside the picture's. The order is before, picture, references, after."""

    before: int = 0
    references: int = 0  # of other pictures, so that they may be approximated like the picture
    after: int = 0


class Order(NamedTuple):
    """Gives each token's position in joint attention, for models with an unusual token order."""

    keys: Tensor  # (rows or 1, tokens): each token's place among the keys
    queries: Tensor  # each token's place among the queries; -1 for a token that is only a key
    other_keys: (
        Tensor  # the places of keys that are none of these tokens, such as cached references
    )

    @staticmethod
    def of_rows(places: Tensor) -> "Order":
        """Return an Order with keys and queries both at `places`: (batch or 1, tokens)."""
        return Order(places, places, places.new_zeros(0))

    @staticmethod
    def of_keys(keys: Sequence[int], count: int, asking: range) -> "Order":
        """Return an Order for tokens at positions `keys`, out of `count` keys in all.

        `asking` is the range of those tokens that are queries too.
        """
        queries = torch.full((len(keys),), -1)
        queries[asking.start : asking.stop] = torch.arange(len(asking))
        other_keys = torch.tensor(sorted(set(range(count)).difference(keys)), dtype=torch.long)
        return Order(torch.tensor(keys)[None], queries[None], other_keys)

    @property
    def key_count(self) -> int:
        return self.keys.shape[1] + len(self.other_keys)


class Tokens(NamedTuple):
    """Holds the token layout of one forward pass of the denoiser."""

    latent_size: Grid
    extras: Extras
    text_length: int
    order: Order | None = None
    is_tile: bool = False  # whether the latents are only a part of the picture or clip
