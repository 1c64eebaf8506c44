"""Which tokens a denoiser attends to in one evaluation, and in which order."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Grid = tuple[int, int, int]  # frames, height, width


class Extras(NamedTuple):
    """Tokens that travel with the picture's, in the order: before, picture, references, after."""

    before: int = 0
    references: int = 0  # of other pictures, so that they may be approximated like the picture
    after: int = 0


class Order(NamedTuple):
    """Where joint attention has the tokens, if not in the order that the family's extras give."""

    keys: Tensor  # (rows or 1, tokens): each token's place among the keys
    queries: Tensor  # likewise among the queries; -1 for a token that is only a key
    other_keys: (
        Tensor  # the places of keys that are none of these tokens, such as cached references
    )

    @staticmethod
    def of_rows(places: Tensor) -> "Order":
        """The same tokens as keys and queries, at places that may differ by row."""
        return Order(places, places, places.new_zeros(0))

    @staticmethod
    def of_keys(keys: Sequence[int], count: int, asking: range) -> "Order":
        """Some of `count` keys. The queries are the tokens in `asking`."""
        queries = torch.full((len(keys),), -1)
        queries[asking.start : asking.stop] = torch.arange(len(asking))
        other_keys = torch.tensor(sorted(set(range(count)).difference(keys)), dtype=torch.long)
        return Order(torch.tensor(keys)[None], queries[None], other_keys)

    @property
    def key_count(self) -> int:
        return self.keys.shape[1] + len(self.other_keys)


class Tokens(NamedTuple):
    latent_size: Grid
    extras: Extras
    text_length: int
    order: Order | None = None
    is_tile: bool = False  # whether the latents are only a part of the picture or clip
