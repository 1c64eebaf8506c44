import torch
from torch import Tensor

from diffattn.extend import (
    Approximation,
    Attended,
    Blockwise,
    Correction,
    Density,
    SparseCall,
)
from diffattn.processors.sparse.block_sparse import top_k
from diffattn.processors.sparse.learned import Learned


class SLA(Learned, Blockwise):
    """Block-sparse attention plus a learned projection of linear attention. It needs training.

    o = α o_sparse + o_linear Wᵀ + b, where o_linear = φ(q) Σ φ(k)ᵀv / (φ(q)·Σ φ(k)) and φ is a
    softmax over channels. After SLA (arXiv 2509.24006), which has no α and trains the whole model.
    """

    density: Density = 0.1
    """The share of key blocks that is exact."""

    def shapes(self, heads: int, dim: int) -> dict[str, tuple[int, ...]]:
        return {"weight": (dim, dim), "bias": (dim,), "damping": (heads, 1, 1)}

    def initial(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return torch.full(shape, 0.01 * (name == "damping"))  # starts out near BlockSparse

    def attend(self, sparse: SparseCall, q: Tensor, k: Tensor, v: Tensor) -> Attended:
        blocks, learned = sparse.blocks(), self._learned(sparse.call)

        def correct(_: Approximation) -> Correction:
            phi_q, phi_k = (x.softmax(-1, dtype=torch.float32) for x in (q, k))
            linear = phi_q @ (phi_k.mT @ v.float()) / (phi_q @ phi_k.sum(2)[..., None] + 1e-5)
            keep = 1 - learned["damping"][sparse.call.attention.heads].abs()
            return Correction(sparse.picture, keep, linear @ learned["weight"].T + learned["bias"])

        exact = top_k(sparse, q, k, blocks, self.density)
        return sparse.attend(q, k, v, blocks, exact)._replace(correct=correct)
