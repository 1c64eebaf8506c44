import functools
import math
from dataclasses import dataclass, field
from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from diffattn.extend import (
    SMALLEST_KEEP,
    Approximation,
    Attended,
    Call,
    Correction,
    Density,
    Fraction,
    Sparse,
    SparseCall,
    exact_attention,
)
from diffattn.kernels.planning.plan import Filter


@dataclass
class _Cache:
    size: int  # in bytes
    step: int | None = None
    ratio: Tensor = field(init=False)
    residual: Tensor = field(init=False)


class Rettention(Sparse):
    """Window attention, corrected by what the window missed at a recent dense step.

    A dense step caches ρ = Z_window / Z and R = o − ρ o_window, and the steps after it give
    ρ o_window + R. After Re-ttention (arXiv 2505.22918), with its constants.
    """

    density: Density = 1 / 32
    """The width of the window, as a share of a frame's tokens. It spans every frame."""
    refresh_every: PositiveInt = 5
    """Steps from one dense step to the next."""
    ramp: Fraction = 0.04
    """How much ρ grows with each reuse."""
    cache_gib: Annotated[float, Field(gt=0)] = 8.0
    """The most memory for the cache. Layers that it has no room for stay dense."""
    cache_on: Literal["device", "host"] = "device"
    """Where the cache lives. The host costs a copy in every call."""
    warmup_steps: Fraction = 0.3
    """The share of the run's first steps that stays dense, rounded down."""
    warmup_layers: Fraction = 0.0
    """The share of the model's first blocks that stays dense, to the nearest block."""

    feature = "band"
    is_general = False
    reads_step = True

    def kept_bytes(self, keys: float) -> float:
        return min(2 * keys, self.cache_gib * 2**30)  # an output for each guidance branch

    def sparse_call(self, call: Call, feature: str = "") -> SparseCall | None:
        sparse = super().sparse_call(call, feature)
        return sparse if sparse and self._cache(sparse) else None

    def _cache(self, sparse: SparseCall) -> _Cache | None:
        """Return this layer's and guidance branch's cache, or None if over `self.cache_gib`."""
        call, v = sparse.call, sparse.call.attention.v
        caches, owner = call.state.once("caches", dict), (call.layer, call.batch)
        if owner not in caches:
            size = v.shape[:2].numel() * math.prod(sparse.grid) * (v.shape[3] * v.itemsize + 4)
            if size + sum(each.size for each in caches.values()) > self.cache_gib * 2**30:
                call.log.warn(
                    f"dense on the layers that cache_gib={self.cache_gib:g} has no room for"
                )
                return None
            caches[owner] = _Cache(size)
        return caches[owner]

    def attend(self, sparse: SparseCall, q: Tensor, k: Tensor, v: Tensor) -> Attended:
        cache = self._cache(sparse)
        assert cache is not None
        order, positions, exact = sparse.call.state.once(sparse.grid, lambda: self._band(sparse))
        window = sparse.attend(q, k, v, sparse.blocks(order), exact, Filter(positions))
        age = 0 if cache.step is None else sparse.call.step - cache.step
        if not 0 < age < self.refresh_every:
            correct = functools.partial(self._refresh, sparse, cache)
            return window._replace(density=1 + exact.float().mean(), correct=correct)
        ratio = (cache.ratio.to(q.device) + self.ramp * (age - 1)).clamp(max=1)
        correction = Correction(sparse.picture, ratio, cache.residual.to(q.device))
        return window._replace(correct=lambda _: correction)

    def _refresh(self, sparse: SparseCall, cache: _Cache, window: Approximation) -> Correction:
        """Compute full attention, and return the correction that turns the `window` result into it.

        The correction is also stored in `cache`, for the following steps.
        """
        a, own = window.attention, sparse.picture
        out, lse = exact_attention(a, a.q[:, :, own])
        ratio = (window.lse[:, :, own] - lse).exp().clamp(SMALLEST_KEEP, 1)[..., None]
        residual = out - ratio * window.out[:, :, own]
        device = "cpu" if self.cache_on == "host" else out.device
        cache.step, cache.ratio = sparse.call.step, ratio.detach().to(device)
        cache.residual = residual.detach().to(device, out.dtype)
        return Correction(own, ratio, residual)

    def _band(self, sparse: SparseCall) -> tuple[Tensor, Tensor, Tensor]:
        """Return three tensors that limit attention to nearby places, in all frames.

        The first orders the tokens by place, then by frame. The second is each token's place, in
        units of the window's reach. The third marks the pairs of blocks that are within reach.
        """
        frames, places = sparse.grid[0], sparse.grid[1] * sparse.grid[2]
        reach = math.floor(self.density * places) // 2
        tokens = torch.arange(frames * places, device=sparse.call.attention.q.device)
        order = tokens.view(frames, places).T.flatten()
        blocks = sparse.blocks(order)[0, 0]
        first, last = blocks[:, 0] % places, (blocks.clamp(min=0) % places).amax(1)
        exact = (first <= last[:, None] + reach) & (first[:, None] <= last + reach)
        return order, tokens % places / (reach + 0.5), exact
