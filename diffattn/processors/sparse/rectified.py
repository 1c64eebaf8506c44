import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from diffattn.extend import (
    Approximation,
    Attended,
    Blockwise,
    Correction,
    Density,
    Fraction,
    SparseCall,
)
from diffattn.kernels.dense import softmax_with_lse, widen
from diffattn.kernels.planning.blocks import gather, hilbert_order, in_chunks
from diffattn.kernels.planning.plan import EMPTY
from diffattn.kernels.planning.selection import exact_block_count
from diffattn.processors.sparse.block_sparse import top_p


class Rectified(Blockwise):
    """Block-sparse attention along a curve, with pooled attention standing in for what is dropped.

    o = (1 − Σ p_j) o_sparse + Σ p_j v̄_j, over the dropped blocks whose pooled share p_j can be
    trusted. After Rectified SpaAttn (arXiv 2511.19835), with its constants.
    """

    density: Density = 0.2
    """The least share of key blocks that is exact. Each block's neighbours come on top."""
    mass: Fraction = 0.3
    """More blocks are exact until they hold this share of the pooled attention."""
    gain_test: bool = True
    """Stand in only for blocks whose pooled logit exceeds its likely error."""

    def attend(self, sparse: SparseCall, q: Tensor, k: Tensor, v: Tensor) -> Attended:
        order, block_of, touching = sparse.call.state.once(sparse.grid, lambda: _curve(sparse))
        blocks = sparse.blocks(order)
        q_mean, k_mean, v_mean = (sparse.means(x, blocks) for x in (q, k, v))
        products = q_mean @ k_mean.mT
        pooled = sparse.scale * products + (blocks != EMPTY).sum(-1).log()[:, :, None]
        shares = torch.cat([pooled, _text_mass(sparse, q_mean)], dim=-1).softmax(-1)
        at_least = exact_block_count(self.density, blocks.shape[2])
        exact = top_p(shares.detach(), self.mass, at_least)[..., :-1] | touching

        stands_in = ~exact
        if self.gain_test:
            q_spread, k_spread = _deviation(q, q_mean, blocks), _deviation(k, k_mean, blocks)
            stands_in &= (
                products.abs() > (q_spread @ k_mean.mT).abs() + (q_mean @ k_spread.mT).abs()
            )
        shares = shares[..., :-1] * stands_in

        def correct(_: Approximation) -> Correction:
            keep, residual = 1 - shares.sum(-1, keepdim=True), shares @ v_mean
            return Correction(sparse.picture, keep[:, :, block_of], residual[:, :, block_of])

        return sparse.attend(q, k, v, blocks, exact)._replace(correct=correct)


def _text_mass(sparse: SparseCall, q_mean: Tensor) -> Tensor:
    """Return the log-sum-exp of each block's mean query, `q_mean`, against all text keys.

    Text keys differ too much from each other to be pooled as the picture's are.
    """
    a = sparse.call.attention
    logits = sparse.scale * q_mean @ widen(sparse.outside(a.k)).mT
    logits = logits if a.bias is None else logits + sparse.outside(a.bias, 3)
    return softmax_with_lse(F.pad(logits, (0, 1), value=-math.inf))[1][..., None]


@torch.no_grad()
def _deviation(x: Tensor, means: Tensor, blocks: Tensor) -> Tensor:
    """Return each block's mean absolute deviation, by channel."""
    parts = []
    for chunk in in_chunks(blocks, x.shape[3]):
        filled = blocks[:, :, chunk, :, None] != EMPTY
        distances = (gather(x, blocks[:, :, chunk]) - means[:, :, chunk, None]).abs_()
        parts.append(distances.mul_(filled).sum(3) / filled.sum(3))
    return torch.cat(parts, dim=2)


def _curve(sparse: SparseCall) -> tuple[Tensor, ...]:
    """Return the Hilbert order of the tokens, each token's block, and which blocks touch."""
    order = hilbert_order(sparse.grid)
    block_of = order.argsort() // sparse.block_size
    count, own = int(block_of.max()) + 1, block_of.view(sparse.grid)
    around = F.pad(own[None].float(), (1,) * 6, mode="replicate")[0].long()
    touching = torch.zeros(count, count, dtype=torch.bool)
    for t, y, x in itertools.product(range(3), repeat=3):
        touching[own, around[t:, y:, x:][tuple(map(slice, sparse.grid))]] = True
    return tuple(each.to(sparse.call.attention.q.device) for each in (order, block_of, touching))
