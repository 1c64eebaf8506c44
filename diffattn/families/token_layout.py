"""Which tokens a denoiser attends to in one evaluation, and in which order."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Grid = tuple[int, int, int]  # frames, height, width


class Extras(NamedTuple):
    """Counts the tokens that share a sequence with the picture's own tokens.

    The sequence runs: `before`, the picture, `references`, `after`.
    """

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
        """Return an Order in which each token has the same position as a key and as a query.

        `places` holds those positions: (batch or 1, tokens).
        """
        return Order(places, places, places.new_zeros(0))

    @staticmethod
    def of_keys(keys: Sequence[int], count: int, asking: range) -> "Order":
        """Return an Order for attention in which only some tokens are queries.

        `keys` gives each token's position among the `count` keys. The tokens whose indices are in
        `asking` are also the queries, in that order.
        """
        queries = torch.full((len(keys),), -1)
        queries[asking.start : asking.stop] = torch.arange(len(asking))
        other_keys = torch.tensor(sorted(set(range(count)).difference(keys)), dtype=torch.long)
        return Order(torch.tensor(keys)[None], queries[None], other_keys)

    def to(self, device: torch.device) -> "Order":
        return Order(*(places.to(device) for places in self))

    @property
    def key_count(self) -> int:
        return self.keys.shape[1] + len(self.other_keys)


class Tokens(NamedTuple):
    """Says how many picture, text and other tokens a forward pass has, and in what order."""

    latent_size: Grid
    extras: Extras
    text_length: int
    order: Order | None = None
    is_tile: bool = False  # whether the latents are only a part of the picture or clip
