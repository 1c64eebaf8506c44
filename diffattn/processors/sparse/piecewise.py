import functools
import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor

from diffattn.errors import SettingError
from diffattn.extend import Attended, BlockSize, Blockwise, Call, Density, Edit, Layer
from diffattn.kernels import piecewise_attention
from diffattn.kernels.checks import NEEDS_ADAPTIVE
from diffattn.kernels.planning.selection import Variant, resolve_variant
from diffattn.kernels.token_order import piecewise_block_size

LARGEST_RATIO = 4  # between a layer's need and the mean need, either way; see LayerBudget


class Piecewise(Blockwise):
    """Faster attention: exact for the most important blocks, approximate for the rest.

    The picture's tokens are grouped into blocks, and each block that is not chosen is replaced by
    its centroid. Text is always exact. It builds on PISA (arXiv 2602.01077), and variant="pisa" is
    that method as published. The default forms blocks by content, as Spark-Attn (arXiv 2611.24256)
    does, and computes exactly where it expects the most error, as SVG-EAR (arXiv 2603.08982) does.
    """

    density: Density = 0.125
    """The share of block pairs that is exact, as a mean over heads and layers. Lower is faster."""
    tolerance: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The relative error to hold in each call, such as 0.05. It replaces density."""
    block_size: BlockSize | tuple[BlockSize, BlockSize] | None = None  # type: ignore[assignment]
    """Tokens per block, or a (query, key) pair. By default 64, or (128, 64) where that pays."""
    variant: Variant = "grouped"
    """grouped forms blocks by content; pisa and pisa-bias are the published ones, in tiles."""
    regroup_every: PositiveInt | None = None
    """Steps for which grouped keeps a layer's blocks. By default 4, and fewer in a short run."""
    refine: bool = True
    """For grouped: fit the summaries to the mean query, which leaves room for larger blocks."""
    adaptive: bool = True
    """With refine: give more exact pairs to the heads and layers that need them."""

    positional_settings = ("density",)

    @model_validator(mode="after")
    def _can_hold_its_tolerance(self) -> Self:
        if self.tolerance is not None and self._full_variant != "adaptive":
            raise SettingError(NEEDS_ADAPTIVE)
        return self

    def required_kernel(self) -> Literal["own"] | None:
        return "own" if self.tolerance or self.density < 1 else None

    def edits(self, call: Call) -> Iterator[Edit]:
        sparse = self.sparse_call(call, "tolerance" if self.tolerance else self._full_variant)
        if sparse is None:
            return
        groups, budget = self._groups(call), self._budget(call)
        density = budget.density(call.layer, call.step) if budget else self.density

        def run(q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, scale: float) -> Attended:
            out, lse, densities = piecewise_attention(
                q,
                k,
                v,
                density,
                tolerance=self.tolerance,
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
                refine=self.refine,
                adaptive=self.adaptive,
                return_density=True,
            )
            order = next((queries for queries, _ in groups.values()), None)
            return Attended(out, lse, densities, order)

        record = functools.partial(budget.record, call.layer, call.step) if budget else None
        yield from sparse.kernel(run, on_check=record)

    @property
    def _full_variant(self) -> str:
        return resolve_variant(self.variant, self.refine, self.adaptive)

    def _usual_block_size(self, tokens: int, device: torch.device) -> tuple[int, int]:
        return piecewise_block_size(tokens, device, self._full_variant)

    def _budget(self, call: Call) -> "LayerBudget | None":
        if self.tolerance or self._full_variant != "adaptive":
            return None
        owner = ("budget", call.batch, call.attention.q.shape)
        return call.state.once(owner, lambda: LayerBudget(self.density))

    def _groups(self, call: Call) -> dict[Any, Any]:
        """Return the dict that caches this layer's grouping of tokens into blocks.

        Every few steps it is a new, empty one, so that the tokens are grouped again.
        """
        # Blocks of the first step are formed on pure noise, and in a short run each step is large.
        steps = self.regroup_every or (min(4, math.ceil(call.steps / 4)) if call.step else 1)
        kept, owner = call.state, (call.layer, call.batch)
        if owner in kept and call.step < kept[owner][0]:
            return kept[owner][1]
        groups: dict[Any, Any] = {}
        if steps > 1:
            kept[owner] = (call.step + steps, groups)
        return groups


class LayerBudget:
    """Shares a mean density among layers of one shape, by their errors at an earlier step.

    A layer's error is roughly c / density. The sum of errors is then least when densities are in
    proportion to √c, which is called the layer's need here. Nothing is read back from the device.
    """

    def __init__(self, density: float) -> None:
        self._mean = density
        self._densities: dict[Layer, Tensor] = {}
        self._step, self._needs = 0, dict[Layer, Tensor]()

    def density(self, layer: Layer, step: int) -> float | Tensor:
        """Return the fraction of attention that this layer may compute exactly at this step.

        It is the mean density until errors have been recorded, and then one value per sample.
        """
        if self._needs and step != self._step:
            needs = torch.stack([*self._needs.values()])
            needs = (needs / needs.mean(0)).nan_to_num(1.0).clamp(1 / LARGEST_RATIO, LARGEST_RATIO)
            densities = (self._mean * needs / needs.mean(0)).clamp(max=1)
            self._densities |= zip(self._needs, densities, strict=True)
            self._needs = {}
        return self._densities.get(layer, self._mean)

    def record(self, layer: Layer, step: int, errors: Tensor) -> None:
        """Store the layer's relative `errors` at this step, to set the densities of later steps."""
        self._needs[layer] = (self.density(layer, step) * errors).sqrt()
        self._step = step
