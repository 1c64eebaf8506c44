import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor

from diffattn.core.vocabulary.call import Call
from diffattn.core.vocabulary.edits import Attended, Edit
from diffattn.kernels import piecewise_attention
from diffattn.kernels.planning.selection import Variant, exact_block_count
from diffattn.processors.sparse.base import BlockSize, Blockwise, Density
from diffattn.processors.sparse.sparse_call import block_size_for

LONG = 16_384  # tokens, from which a CPU takes a GPU's blocks


def refined_block_size(tokens: int, device: torch.device) -> int | tuple[int, int]:
    """A GPU is fastest on 128 queries. A CPU gains less from that, so there it waits for LONG."""
    size = block_size_for(tokens)
    return (128, 64) if size == 64 and (device.type == "cuda" or tokens >= LONG) else size


class Piecewise(Blockwise):
    """Faster attention: exact for the most important blocks, approximate for the rest.

    The picture's tokens are grouped into blocks, and each block that is not chosen is replaced by
    its centroid. Text is always exact. It builds on PISA (arXiv 2602.01077), and variant="pisa" is
    that method as published. Spark-Attn (arXiv 2611.24256) published the idea of the default:
    blocks formed by content, with reweighted summaries.
    """

    density: Density = 0.125
    """The share of key blocks that is exact. Lower is faster and less faithful."""
    block_size: BlockSize | tuple[BlockSize, BlockSize] | None = None  # type: ignore[assignment]
    """Tokens per block, or a (query, key) pair. By default 64, or (128, 64) where that pays."""
    variant: Variant = "grouped"
    """grouped forms blocks by content; pisa and pisa-bias are the published ones, in tiles."""
    regroup_every: PositiveInt = 4
    """Steps for which grouped keeps a layer's blocks. They are ranked anew at every step."""
    refine: bool = True
    """For grouped: fit the summaries to the mean query, which leaves room for larger blocks."""

    _added_later: ClassVar[Mapping[str, Any]] = {"precision": "full", "refine": False}

    def __init__(self, density: float = 0.125, **settings: Any) -> None:
        settings["density"] = density
        super().__init__(**settings)

    def required_kernel(self) -> Literal["own"] | None:
        return "own" if self.density < 1 else None

    def edits(self, call: Call) -> Iterator[Edit]:
        if (
            sparse := self.sparse_call(call, "refined" if self._is_refined else self.variant)
        ) is None:
            return
        groups, blocks = self._groups(call), math.ceil(math.prod(sparse.grid) / sparse.block_size)

        def run(q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, scale: float) -> Attended:
            out, lse = piecewise_attention(
                q,
                k,
                v,
                self.density,
                grid=sparse.grid,
                variant=self.variant,
                block_size=sparse.block_sizes,
                exact_keys=sparse.others,
                exact_queries=sparse.others,
                groups=groups,
                key_mask=key_mask,
                scale=scale,
                return_lse=True,
                backend=sparse.backend,
                precision=sparse.precision,
                refine=self._is_refined,
            )
            order = next((queries for queries, _ in groups.values()), None)
            return Attended(out, lse, exact_block_count(self.density, blocks) / blocks, order)

        yield from sparse.kernel(run)

    @property
    def _is_refined(self) -> bool:
        return self.refine and self.variant == "grouped"

    def _usual_block_size(self, tokens: int, device: torch.device) -> int | tuple[int, int]:
        return refined_block_size(tokens, device) if self._is_refined else block_size_for(tokens)

    def _groups(self, call: Call) -> dict[Any, Any]:
        """This layer's and branch's blocks, if they were formed recently enough."""
        if self.regroup_every == 1:
            return {}
        kept, owner = call.state.kept, (call.layer, call.batch)
        if owner not in kept or call.step >= kept[owner][0] + self.regroup_every:
            kept[owner] = (call.step, {})
        return kept[owner][1]
