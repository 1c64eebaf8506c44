"""One attention call as a sparse method sees it."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from diffattn.extend.call import Call
from diffattn.extend.edits import Approximation, Attended, Kernel, Run
from diffattn.families.base import Grid
from diffattn.kernels import backends, masked, operators
from diffattn.kernels.backends import torch_backend
from diffattn.kernels.dense import dense_attention, merged, needs_gradient, widen
from diffattn.kernels.planning.blocks import into_blocks
from diffattn.kernels.planning.grouping import scattered_places
from diffattn.kernels.planning.int8 import Precision
from diffattn.kernels.planning.plan import Filter, Plan
from diffattn.timing import Stopwatch

# The picture's attention to itself, from its own q, k and v.
Method = Callable[[Tensor, Tensor, Tensor], Attended]
OnCheck = Callable[[Tensor], None]  # receives the measured error of each row of the batch
_HIDDEN_PICTURE = (
    "This layer masks some of what diffattn takes for the picture's tokens. Use Piecewise, which "
    "allows that, or keep the layer dense with `layers=`."
)


def picture_of(call: Call) -> tuple[Grid, slice]:
    """The tokens to approximate: the picture's, and those of references as further whole rows."""
    frames, height, width = call.geometry.grid
    references = call.references.stop - call.references.start
    grid = (frames, height + (references // width if frames == 1 else 0), width)
    return grid, slice(call.picture.start, call.picture.start + math.prod(grid))


def tile_order(grid: Grid, size: int, device: torch.device) -> Tensor:
    return operators.shared_token_order(math.prod(grid), (), (), grid, size, device)


@dataclass(frozen=True)
class SparseCall:
    call: Call
    grid: Grid
    picture: slice
    block_sizes: tuple[int, int]  # of queries, and of keys
    backend: str
    failure: str | None  # of the Triton kernel's self-check
    check_rows: int
    precision: Precision

    @property
    def scale(self) -> float:
        return self.call.attention.scale

    @property
    def block_size(self) -> int:
        return self.block_sizes[1]

    @functools.cached_property
    def others(self) -> list[int]:
        """The tokens that stay exact."""
        tokens = self.call.attention.q.shape[2]
        return [*range(self.picture.start), *range(self.picture.stop, tokens)]

    def outside(self, x: Tensor, dim: int = 2) -> Tensor:
        """The part of x that belongs to the exact tokens."""
        before, _, after = x.tensor_split([self.picture.start, self.picture.stop], dim)
        return torch.cat([before, after], dim)

    def blocks(self, order: Tensor | None = None) -> Tensor:
        """The picture's tokens in this order, or in tiles: (batch, heads, blocks, size)."""
        q = self.call.attention.q
        order = tile_order(self.grid, self.block_size, q.device) if order is None else order
        return into_blocks(order.to(q.device), self.block_size).expand(*q.shape[:2], -1, -1)

    def means(self, x: Tensor, blocks: Tensor) -> Tensor:
        backend = torch_backend if needs_gradient(x) else backends.named(self.backend)
        return backend.moments(x, blocks)[0]

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        blocks: Tensor,
        exact: Tensor,
        filter: Filter | None = None,
    ) -> Attended:
        """Attention within the exact pairs of these blocks."""
        plan = Plan(blocks, blocks, exact.expand(*blocks.shape[:3], -1), filter=filter)
        out, lse = masked.attend(q, k, v, plan, self.scale, self.backend, self.precision)
        order = self.picture.start + blocks[:1, :1].flatten(2)[..., : q.shape[2]]
        return Attended(out, lse, exact.float().mean(), order)

    def with_exact_text(self, method: Method) -> Run:
        def run(q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, scale: float) -> Attended:
            own = self.picture
            if key_mask is not None:
                self.call.attention.check_once("picture", lambda: key_mask[:, own], _HIDDEN_PICTURE)
            part = method(q[:, :, own], k[:, :, own], v[:, :, own])
            if not self.others:
                return part
            bias = None if key_mask is None else torch.where(key_mask, 0, -math.inf)[:, None, None]
            text_bias = None if bias is None else self.outside(bias, 3)
            text = dense_attention(q[:, :, own], self.outside(k), self.outside(v), text_bias, scale)
            text_rows = dense_attention(self.outside(q), k, v, bias, scale)
            out, lse = (
                torch.cat([rows[:, :, : own.start], x.to(rows.dtype), rows[:, :, own.start :]], 2)
                for rows, x in zip(text_rows, merged(part[:2], text), strict=True)
            )
            return part._replace(out=out, lse=lse)

        return run

    def kernel(
        self,
        run: Run,
        backend: str | None = None,
        is_general: bool = True,
        on_check: OnCheck | None = None,
    ) -> Iterator[Kernel]:
        """The edit; or none, if the Triton kernel failed and dense attention beats the fallback."""
        if self.failure and not self._beats_dense(run):
            return
        audit = functools.partial(self._audit, on_check) if self.check_rows else None
        yield Kernel(run, backend or self.backend, audit=audit, is_general=is_general)

    def _beats_dense(self, run: Run) -> bool:
        a, races = self.call.attention, self.call.state.races
        if a.q.shape not in races:
            sparse = functools.partial(run, a.q, a.k, a.v, None, a.scale)
            races[a.q.shape] = _seconds(sparse, a.q.device) < _seconds(a.stock, a.q.device)
        instead = "the torch backend" if races[a.q.shape] else "dense attention, which beat that"
        self.call.log.warn(
            f"the Triton kernel cannot be used, since {self.failure}; using {instead}"
        )
        return races[a.q.shape]

    @torch.no_grad()
    def _audit(self, on_check: OnCheck | None, found: Approximation) -> None:
        a, tokens = found.attention, math.prod(self.grid)
        rows = scattered_places(min(self.check_rows, tokens), tokens, a.q.device)
        rows = self.picture.start + (rows + self.call.step) % tokens
        bias = None if a.bias is None else a.bias[:, :, :1]  # it only marks padding
        exact = widen(dense_attention(a.q[:, :, rows], a.k, a.v, bias, a.scale)[0])
        squares = torch.stack([found.out[:, :, rows] - exact, exact]).square().nansum((2, 3, 4))
        error, norm = a.across_devices(squares)
        errors = (error / norm.clamp(min=1e-30)).sqrt()
        self.call.log.errors.append(errors)
        if on_check:
            on_check(errors)


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    work()  # the first call sets things up
    stopwatch = Stopwatch(device)
    work()
    stopwatch.stop()
    return stopwatch.seconds()
