from typing import Literal, NamedTuple

import torch
from pydantic import NonNegativeInt
from torch import Tensor

from diffattn.extend import Attended, Blockwise, Density, SparseCall
from diffattn.kernels import backends
from diffattn.kernels.dense import chunk_size
from diffattn.kernels.planning.plan import EMPTY
from diffattn.kernels.planning.selection import exact_block_count


class Position(NamedTuple):
    """Holds the frame, row and column of some tokens on the picture's grid."""

    frame: Tensor
    row: Tensor
    column: Tensor


class BlockSparse(Blockwise):
    """The baseline: attend to some tiles of the picture, and drop the others.

    For a pattern of your own, subclass it and override `allows`.
    """

    select: Literal["top-k", "top-p", "pattern"] = "top-k"
    """top-k and top-p rank the tiles by their means; pattern is a fixed 3-D window."""
    density: Density = 0.125
    """For top-k: the share of key blocks that is kept."""
    mass: Density = 0.9
    """For top-p: the share of the estimated attention that is kept."""
    window: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] = (2, 4, 4)
    """For pattern: how far a token sees, in frames, rows and columns."""

    def allows(self, query: Position, key: Position) -> Tensor:
        """Return whether each query should see each key. The two broadcast against each other."""
        near = [(a - b).abs() <= reach for a, b, reach in zip(query, key, self.window, strict=True)]
        return near[0] & near[1] & near[2]

    def attend(self, sparse: SparseCall, q: Tensor, k: Tensor, v: Tensor) -> Attended:
        blocks = sparse.blocks()
        if self.select == "pattern":
            exact = sparse.call.state.once(
                sparse.grid, lambda: self._allowed_blocks(sparse, blocks[0, 0])
            )
        elif self.select == "top-k":
            exact = top_k(sparse, q, k, blocks, self.density)
        else:
            sizes = (blocks != EMPTY).sum(-1)[:, :, None]
            shares = (pooled_logits(sparse, q, k, blocks) + sizes.log()).softmax(-1)
            exact = top_p(shares, self.mass)
        return sparse.attend(q, k, v, blocks, exact)

    def _allowed_blocks(self, sparse: SparseCall, blocks: Tensor) -> Tensor:
        """Return a mask of the block pairs where `allows` admits any tokens, plus the diagonal."""
        tokens = blocks.where(blocks != EMPTY, blocks[:, :1]).long()  # a repeat changes nothing
        keys = Position(*torch.unravel_index(tokens.flatten(), sparse.grid))
        rows = []
        for part in tokens.split(chunk_size(tokens.numel() * tokens.shape[1], tokens.device)):
            queries = Position(*torch.unravel_index(part.reshape(-1, 1), sparse.grid))
            allowed = self.allows(queries, keys).expand(part.numel(), tokens.numel())
            rows.append(allowed.reshape(*part.shape, *tokens.shape).any(3).any(1))
        return torch.cat(rows).fill_diagonal_(True)


def pooled_logits(sparse: SparseCall, q: Tensor, k: Tensor, blocks: Tensor) -> Tensor:
    """Return the logits between the blocks' mean queries and mean keys."""
    return sparse.scale * sparse.means(q.detach(), blocks) @ sparse.means(k.detach(), blocks).mT


def top_k(sparse: SparseCall, q: Tensor, k: Tensor, blocks: Tensor, density: float) -> Tensor:
    """Return a mask of each query block's top `density` of key blocks, ranked by mean logit."""
    count = exact_block_count(density, blocks.shape[2])
    return backends.get(sparse.backend).best(pooled_logits(sparse, q, k, blocks), count)


def top_p(shares: Tensor, mass: float, at_least: int = 1) -> Tensor:
    """Return a mask of the fewest largest `shares`, along the last axis, that sum to over `mass`.

    It always keeps `at_least` of them.
    """
    ranked, order = shares.sort(dim=-1, descending=True, stable=True)
    is_kept = ranked.cumsum(-1) - ranked <= mass
    is_kept[..., :at_least] = True
    return torch.zeros_like(is_kept).scatter_(-1, order, is_kept)
