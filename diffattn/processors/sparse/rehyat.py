import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from diffattn.extend import Attended, SparseCall
from diffattn.families.base import Family
from diffattn.kernels import block_sparse_attention
from diffattn.kernels.planning.blocks import empty_results
from diffattn.processors.sparse.learned import Learned

DEGREES = 3


class ReHyAt(Learned):
    """Exact attention within chunks of frames, and a learned linear memory of earlier ones.

    o = (o_window + φ_q M) / (1 + φ_q·z), where M = Σ φ_kᵀv and z = Σ φ_k over the tokens that have
    left the window. Later chunks are not seen, and memory does not grow with frames. It needs
    training. After ReHyAt (arXiv 2601.04342).
    """

    chunk: PositiveInt = 4
    """Latent frames per chunk."""
    overlap: NonNegativeInt = 2
    """Earlier frames that a chunk also sees exactly."""

    def unmet_requirement(self, family: Family) -> str | None:
        return None if family.is_video else "needs the frames of a video model"

    def shapes(self, heads: int, dim: int) -> dict[str, tuple[int, ...]]:
        wide = DEGREES * dim
        layers = {
            "in": (dim, wide),
            "in_bias": (1, wide),
            "out": (wide, wide),
            "out_bias": (1, wide),
        }
        return {
            f"{side}_{name}": (heads, *shape) for side in "qk" for name, shape in layers.items()
        }

    def initial(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name.endswith("bias"):
            return torch.zeros(shape)
        # The memory starts out faint, so that training starts from plain window attention.
        return torch.randn(shape) * shape[1] ** (-1.0 if name.endswith("out") else -0.5)

    def attend(self, sparse: SparseCall, q: Tensor, k: Tensor, v: Tensor) -> Attended:
        heads, tokens = sparse.call.attention.heads, q.shape[2]
        learned = {name: each[heads] for name, each in self._learned(sparse.call).items()}
        chunk, overlap = (n * tokens // sparse.grid[0] for n in (self.chunk, self.overlap))
        out, lse = empty_results(q, v)
        # M with z as its last column.
        memory = lse.new_zeros(*q.shape[:2], DEGREES * q.shape[3], v.shape[3] + 1)
        remembered = pairs = 0
        for start in range(0, tokens, chunk):
            own, window = slice(start, start + chunk), slice(max(0, start - overlap), start + chunk)
            leaving, remembered = slice(remembered, window.start), window.start
            values = F.pad(v[:, :, leaving].float(), (0, 1), value=1)
            leaving_features = _features(k[:, :, leaving], "k", learned)
            memory = memory + leaving_features.mT @ values / (chunk + overlap)
            near, near_lse = _exact(sparse, q[:, :, own], k[:, :, window], v[:, :, window])
            far = _features(q[:, :, own], "q", learned) @ memory
            out[:, :, own] = (near + far[..., :-1]) / (1 + far[..., -1:])
            lse[:, :, own] = near_lse + far[..., -1].log1p()
            pairs += near.shape[2] * (min(tokens, window.stop) - window.start)
        return Attended(out, lse, pairs / tokens**2)


def _features(x: Tensor, side: str, learned: dict[str, Tensor]) -> Tensor:
    hidden = F.gelu(x.float() @ learned[f"{side}_in"] + learned[f"{side}_in_bias"])
    out = F.relu(hidden @ learned[f"{side}_out"] + learned[f"{side}_out_bias"])
    return torch.cat([x**degree for degree, x in enumerate(out.tensor_split(DEGREES, -1), 1)], -1)


def _exact(sparse: SparseCall, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    every = q.new_ones(1, 1, -(-q.shape[2] // 64), -(-k.shape[2] // 64), dtype=torch.bool)
    return block_sparse_attention(
        q, k, v, every, 64, scale=sparse.scale, return_lse=True, backend=sparse.backend
    )
