"""What all sparse methods share: when to stay dense, which backend, and exact text."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeInt

from diffattn.extend.call import Call
from diffattn.extend.processor import Processor
from diffattn.extend.settings import Fraction
from diffattn.extend.sparse_call import SparseCall, picture_of
from diffattn.families.base import Kind
from diffattn.kernels import backends
from diffattn.kernels.backends import selfcheck
from diffattn.kernels.checks import MAX_BLOCK_SIZE, checked_block_size
from diffattn.kernels.ordering import block_size_for
from diffattn.kernels.planning.int8 import Precision

BlockSize = Annotated[int, Field(ge=1, le=MAX_BLOCK_SIZE)]
Density = Annotated[float, Field(gt=0, le=1)]
CHECKED_ROWS, CHECK_EVERY = 32, 4


@dataclass
class State:
    kept: dict[Any, Any] = field(default_factory=dict)  # the method's own
    races: dict[torch.Size, bool] = field(default_factory=dict)  # see SparseCall.kernel

    def once(self, key: object, make: Callable[[], Any]) -> Any:
        if key not in self.kept:
            self.kept[key] = make()
        return self.kept[key]


class Sparse(Processor):
    """A method that approximates the picture's attention to itself. Text is always exact."""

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

    def layer_kinds(self) -> Sequence[Kind]:
        return ("self", "joint")

    def required_kernel(self) -> Literal["own"] | None:
        return "own"

    def start(self) -> State:
        return State()

    def sparse_call(self, call: Call, feature: str = "") -> SparseCall | None:
        """The call's grid, blocks and backend, or None to stay dense. `feature` is self-checked."""
        a, (grid, picture) = call.attention, picture_of(call)
        if reason := self._reason_to_stay_dense(call, math.prod(grid)):
            call.log.note(f"dense {reason}")
            return None
        usual = self._usual_block_size(math.prod(grid), a.q.device)
        sizes = checked_block_size(self.block_size or usual)
        backend = backends.choose(self.backend, a.q.device)
        failure = selfcheck.failure(backend, a.q, a.v, sizes, feature, self._precision())
        backend = "torch" if failure else backend
        return SparseCall(
            call,
            grid,
            picture,
            sizes,
            backend,
            failure,
            self._rows_to_check(call),
            self._precision(),
        )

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
    """A sparse method whose exact pairs are whole blocks, which the kernels can take in 8 bits."""

    precision: Precision = "full"
    """int8 multiplies queries and keys in 8 bits. It is meant for speed on a GPU."""

    def _precision(self) -> Precision:
        return self.precision
