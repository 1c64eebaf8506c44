"""The base class of sparse methods, and SparseCall, which describes one attention call to them."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor

from diffattn.extend.attention import AttentionInputs
from diffattn.extend.call import Call
from diffattn.extend.edits import Approximation, Attended, Edit, Kernel, Run, checked_result
from diffattn.extend.processor import Processor
from diffattn.extend.settings import Fraction
from diffattn.families.base import Grid, Kind
from diffattn.kernels import backends, operators
from diffattn.kernels.checks import MAX_BLOCK_SIZE, checked_block_size
from diffattn.kernels.dense import dense_attention, merged, needs_gradient, widen
from diffattn.kernels.planning.blocks import into_blocks
from diffattn.kernels.planning.int8 import Precision
from diffattn.kernels.planning.plan import Filter
from diffattn.kernels.planning.token_grouping import cached_positions
from diffattn.kernels.token_order import block_size_for, cached_tile_order

BlockSize = Annotated[int, Field(ge=1, le=MAX_BLOCK_SIZE)]
Density = Annotated[float, Field(gt=0, le=1)]
CHECKED_ROWS, CHECK_EVERY = 32, 4
NO_KERNEL = "attention stays dense: the Triton kernel cannot run"
OnCheck = Callable[[Tensor], None]  # receives the measured error of each row of the batch
_HIDDEN_PICTURE = (
    "This layer masks some of what diffattn takes for the picture's tokens. Use Piecewise, which "
    "allows that, or keep the layer dense with `layers=`."
)


class State(dict[Any, Any]):
    """Holds whatever a sparse method keeps during one generation."""

    def once(self, key: object, make: Callable[[], Any]) -> Any:
        """Return the value stored under `key`, first storing `make()` there if it is missing."""
        if key not in self:
            self[key] = make()
        return self[key]


class Sparse(Processor):
    """A method that approximates the picture's attention to itself. Text is always exact.

    Override `attend`. To handle the text and its mask too, override `edits` instead, and yield a
    `Kernel` wherever `sparse_call(call)` is not None.
    """

    warmup_steps: Fraction = 0.2
    """The share of the run's first steps that stays dense, rounded down."""
    warmup_layers: Fraction = 0.07
    """The share of the model's first blocks that stays dense, to the nearest block."""
    min_tokens: NonNegativeInt = 3600
    """Layers with fewer picture tokens stay dense, since they would gain little. 0 forces it."""
    block_size: BlockSize | None = None
    """Tokens per block. By default 64, and less on a small grid."""
    backend: Literal["cuda", "cpu", "torch"] | None = None
    """The kernel. By default the fastest that works."""
    check_rows: Annotated[int, Field(ge=0, le=4096)] | None = None
    """Queries computed exactly in each call, to report the error. By default 32, every 4th step."""

    kernel_name: ClassVar[str] = ""  # for the report. Set it if `attend` needs no block kernel
    is_general: ClassVar[bool] = True  # as in Kernel
    feature: ClassVar[str] = ""  # what the Triton backend must check besides block-sparse attention

    def attend(self, sparse: "SparseCall", q: Tensor, k: Tensor, v: Tensor) -> Attended:
        """Return the picture's attention to itself, given its tokens: (batch, heads, n, dim)."""
        raise NotImplementedError(f"{type(self).__name__} must define attend(sparse, q, k, v).")

    def edits(self, call: Call) -> Iterator[Edit]:
        if sparse := self.sparse_call(call):
            run = functools.partial(self._attend_with_exact_text, sparse)
            yield from sparse.kernel(run, self.kernel_name, self.is_general)

    def layer_kinds(self) -> Sequence[Kind]:
        return ("self", "joint")

    def required_kernel(self) -> Literal["own"] | None:
        return "own"

    def needs_steps(self) -> bool:
        return self.warmup_steps > 0 or super().needs_steps()

    def start(self) -> State:
        return State()

    def sparse_call(self, call: Call, feature: str = "") -> "SparseCall | None":
        """Return the SparseCall with which to run `call` sparsely, or None if it must stay dense.

        The Triton kernels are tested before use. `feature` names an optional capability of theirs
        that this test must cover, and defaults to `self.feature`.
        """
        a, (grid, picture) = call.attention, picture_of(call)
        if reason := self._reason_to_stay_dense(call, math.prod(grid)):
            call.log.note(f"dense {reason}")
            return None
        usual = self._usual_block_size(math.prod(grid), a.q.device)
        sizes = checked_block_size(self.block_size or usual)
        feature, precision = feature or self.feature, self._precision()
        backend, failure = backends.choose(self.backend, a.q, a.v, sizes, feature, precision)
        check_rows = self._rows_to_check(call)
        return SparseCall(
            call, grid, picture, sizes, backend, failure, check_rows, precision, feature
        )

    def _attend_with_exact_text(
        self,
        sparse: "SparseCall",
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        scale: float,
    ) -> Attended:
        """Run `attend` on the picture, and merge in exact attention to and from other tokens."""
        own, outside = sparse.picture, sparse.outside
        if mask is not None:
            sparse.call.attention.check_once("picture", lambda: mask[:, own], _HIDDEN_PICTURE)
        result = self.attend(sparse, q[:, :, own], k[:, :, own], v[:, :, own])
        part = checked_result(result, f"{type(self).__name__}.attend", q[:, :, own], v)
        if not sparse.others:
            return part
        bias = None if mask is None else torch.where(mask, 0, -math.inf)[:, None, None]
        text_bias = None if bias is None else outside(bias, 3)
        text = dense_attention(q[:, :, own], outside(k), outside(v), text_bias, scale)
        text_rows = dense_attention(outside(q), k, v, bias, scale)
        out, lse = (
            torch.cat([rows[:, :, : own.start], x.to(rows.dtype), rows[:, :, own.start :]], 2)
            for rows, x in zip(text_rows, merged(part[:2], text), strict=True)
        )
        return part._replace(out=out, lse=lse)

    def _rows_to_check(self, call: Call) -> int:
        if self.check_rows is not None:
            return self.check_rows
        first = call.state.once(("first step", call.layer), lambda: call.step)
        return 0 if (call.step - first) % CHECK_EVERY else CHECKED_ROWS

    def _usual_block_size(self, tokens: int, device: torch.device) -> int | tuple[int, int]:
        return block_size_for(tokens)

    def _precision(self) -> Precision:
        return "full"

    def _reason_to_stay_dense(self, call: Call, tokens: int) -> str | None:
        steps = math.floor(self.warmup_steps * call.steps + 1e-9)
        blocks = round(self.warmup_layers * call.layer.blocks)
        if self.required_kernel() is None:
            return "everywhere, since its settings leave nothing out"
        if tokens < self.min_tokens:
            return f"on layers of {tokens} tokens, too short to gain (min_tokens={self.min_tokens})"
        if call.step < steps:
            return f"for the first {steps} of {call.steps} steps"
        if call.layer.block < blocks:
            return f"in the first {blocks} of {call.layer.blocks} blocks"
        return None


class Blockwise(Sparse):
    """A sparse method that computes whole blocks exactly, and so can multiply them in 8 bits."""

    precision: Precision = "full"
    """int8 multiplies queries and keys in 8 bits. It is meant for speed on a GPU."""

    def _precision(self) -> Precision:
        return self.precision


def picture_of(call: Call) -> tuple[Grid, slice]:
    """Return the grid and slice of the tokens to approximate. Reference images add grid rows."""
    frames, height, width = call.geometry.grid
    references = call.references.stop - call.references.start
    grid = (frames, height + (references // width if frames == 1 else 0), width)
    return grid, slice(call.picture.start, call.picture.start + math.prod(grid))


def exact_attention(a: AttentionInputs, q: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output and log-sum-exp of dense attention from `q` to all keys in `a`."""
    bias = None if a.bias is None else a.bias[:, :, :1]  # it only marks padding
    return dense_attention(q, a.k, a.v, bias, a.scale)


@dataclass(frozen=True)
class SparseCall:
    """Describes one attention call that runs sparsely, and offers the block kernels for it."""

    call: Call
    grid: Grid
    picture: slice
    block_sizes: tuple[int, int]  # of queries, and of keys
    backend: str
    failure: str | None  # why a GPU is left with the slow torch backend
    check_rows: int
    precision: Precision
    feature: str

    @property
    def scale(self) -> float:
        return self.call.attention.scale

    @property
    def block_size(self) -> int:
        return self.block_sizes[1]

    @functools.cached_property
    def others(self) -> list[int]:
        """List the indices of the tokens outside the picture, which are never approximated."""
        tokens = self.call.attention.q.shape[2]
        return [*range(self.picture.start), *range(self.picture.stop, tokens)]

    def outside(self, x: Tensor, dim: int = 2) -> Tensor:
        """Return the part of x along `dim` that belongs to tokens outside the picture."""
        before, _, after = x.tensor_split([self.picture.start, self.picture.stop], dim)
        return torch.cat([before, after], dim)

    def blocks(self, order: Tensor | None = None) -> Tensor:
        """Return the picture's token indices in blocks: (batch, heads, blocks, size).

        `order` is a permutation of the tokens. By default each block is a tile of the grid.
        """
        q = self.call.attention.q
        order = cached_tile_order(self.grid, self.block_size, q.device) if order is None else order
        return into_blocks(order.to(q.device), self.block_size).expand(*q.shape[:2], -1, -1)

    def means(self, x: Tensor, blocks: Tensor) -> Tensor:
        """Return the mean of x in each block: (batch, heads, blocks, dim)."""
        return backends.get("torch" if needs_gradient(x) else self.backend).moments(x, blocks)[0]

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        blocks: Tensor,
        exact: Tensor,
        filter: Filter | None = None,
    ) -> Attended:
        """Return attention over only the block pairs where the boolean table `exact` is True.

        `filter` can leave out single query-key pairs inside those blocks.
        """
        pairs = (blocks, blocks, exact.expand(*blocks.shape[:3], -1), *(filter or Filter()))
        backend = self.backend
        if q.shape[3] != self.call.attention.q.shape[3]:  # added channels need other programs
            problem = (q, v, self.block_sizes, self.feature, self.precision)
            backend = backends.choose_or_warn(backend, *problem)
        out, lse = operators.masked_attention(q, k, v, *pairs, self.scale, backend, self.precision)
        order = self.picture.start + blocks[:1, :1].flatten(2)[..., : q.shape[2]]
        return Attended(out, lse, exact.float().mean(), order)

    def kernel(
        self, run: Run, name: str = "", is_general: bool = True, on_check: OnCheck | None = None
    ) -> Iterator[Kernel]:
        """Yield a Kernel edit that replaces the model's attention with the function `run`.

        `name` labels a kernel of your own in the report. Without one, `run` is taken to use our
        block kernels, and nothing is yielded on a GPU that lacks them. `is_general` is as in
        Kernel. Whenever the output is checked, `on_check` gets the error of each batch row.
        """
        if self.failure and not name:
            self.call.log.warn(
                f"{NO_KERNEL}, since {self.failure}. backend='torch' would run it sparsely, but "
                "slower than dense"
            )
            return
        audit = functools.partial(self._audit, on_check) if self.check_rows else None
        yield Kernel(run, name or self.backend, audit=audit, is_general=is_general)

    @torch.no_grad()
    def _audit(self, on_check: OnCheck | None, found: Approximation) -> None:
        """Compare a few queries' output with exact attention, and log the relative error."""
        a, tokens = found.attention, math.prod(self.grid)
        rows = cached_positions(min(self.check_rows, tokens), tokens, a.q.device, fine=True)
        rows = self.picture.start + (rows + self.call.step) % tokens
        exact = widen(exact_attention(a, a.q[:, :, rows])[0])
        squares = torch.stack([found.out[:, :, rows] - exact, exact]).square().nansum((2, 3, 4))
        error, norm = a.across_devices(squares)
        errors = (error / norm.clamp(min=1e-30)).sqrt()
        self.call.log.errors.append(errors)
        if on_check:
            on_check(errors)
