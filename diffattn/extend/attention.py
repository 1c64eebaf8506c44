"""The tensors of one attention call, in one layout whatever the model's own."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from diffattn.errors import ModelError
from diffattn.kernels.dense import widen

HIDDEN = -1000  # models write padding as -10000 or below


@dataclass(frozen=True)
class AttentionInputs:
    """Holds q, k, v, mask and scale of one attention call, and the model's function for it."""

    q: Tensor  # (batch, heads, tokens, dim), like k and v
    k: Tensor
    v: Tensor
    mask: Tensor | None  # boolean or additive; broadcasts to (batch, heads, queries, keys)
    scale: float
    run: Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]  # the model's own function
    backend: str | None = None  # the one that the user chose for it, if any
    row: int | None = None  # of the denoiser's batch, where the model attends one row at a time
    # Under context parallelism:
    keys_are_sharded: bool = False
    group: Any = None  # the devices that share the heads
    first_head: int = 0
    # What was checked in this layer's earlier calls, since reading a tensor stalls a GPU.
    checked: set[object] = field(default_factory=set)

    @property
    def heads(self) -> slice:
        """Return the slice of the layer's heads that this device computes."""
        return slice(self.first_head, self.first_head + self.q.shape[1])

    def stock(self) -> Tensor:
        """Return the result of the model's own attention function on these inputs."""
        return self.run(self.q, self.k, self.v, self.mask)

    def across_devices(self, total: Tensor) -> Tensor:
        """Return the sum of `total` over the devices that share the heads, in the same shape."""
        if self.group is not None:
            torch.distributed.all_reduce(total := total.contiguous(), group=self.group)
        return total

    @functools.cached_property
    def bias(self) -> Tensor | None:
        """Return the mask as an additive bias for (batch, heads, queries, keys), or None."""
        if self.mask is None:
            return None
        mask = self.mask[(None,) * (4 - self.mask.ndim)]
        bias = torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else widen(mask)
        return bias.expand(-1, -1, -1, self.k.shape[2])

    def visible_keys(self) -> Tensor:
        """Return the number of unmasked keys in each row of the batch: (batch or 1, 1, 1, 1)."""
        assert self.bias is not None
        return (self.bias[:, :1, :1] > HIDDEN).sum(-1, keepdim=True)

    def check_once(self, name: str, holds: Callable[[], Tensor], otherwise: str) -> None:
        """Check the mask: raise ModelError(`otherwise`) unless `holds()` is true everywhere.

        A passed check is remembered by `name`, per layer and mask shape. Without a mask it is
        skipped.
        """
        if self.mask is not None and (name, self.mask.shape) not in self.checked:
            if not holds().all():
                raise ModelError(otherwise)
            self.checked.add((name, self.mask.shape))

    def padding_mask(self) -> Tensor:
        """Return the unmasked keys as bool (batch, keys). Raise unless the mask is of padding."""
        if (bias := self.bias) is None:
            return self.k.new_ones(self.k.shape[0], self.k.shape[2], dtype=torch.bool)
        kept = bias[:, :1, :1] == 0
        self.check_once(
            "padding",
            lambda: torch.where(kept, bias == 0, bias < HIDDEN),
            "Sparse attention honours padding masks only, and this layer has another kind of "
            "mask. Keep the layer dense with `layers=`.",
        )
        return kept[:, 0, 0].expand(self.k.shape[0], -1).clone()
