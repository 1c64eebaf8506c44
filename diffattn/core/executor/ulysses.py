"""Context parallelism: from some tokens of every head to every token of some heads, and back."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from diffattn import compat
from diffattn.errors import ModelError
from diffattn.extend import AttentionInputs
from diffattn.kernels.dense import needs_gradient


class Ulysses:
    """Gathers and scatters one attention call under diffusers' Ulysses context parallelism.

    Diffusers leaves the gathered tokens in the order of the devices. Here they get back the order
    that they have on one device, so that the same edits apply.
    """

    def __init__(
        self,
        config: Any,
        shard: AttentionInputs,
        query_runs: Sequence[int],
        key_runs: Sequence[int],
    ) -> None:
        context = config.context_parallel_config
        if context is None or context.ring_degree > 1 or config.tensor_parallel_config:
            raise ModelError(
                "diffattn supports Ulysses context parallelism only, and neither ring attention "
                "nor tensor parallelism. Use ContextParallelConfig(ulysses_degree=...)."
            )
        if needs_gradient(shard.q, shard.k, shard.v):
            raise ModelError(
                "Edited attention has no gradients under context parallelism. Use one device, or "
                "torch.no_grad()."
            )
        self.group = compat.ulysses_group(context)
        self.rank, self.devices = self.group.rank(), self.group.size()
        self.shard, self.query_runs, self.key_runs = shard, query_runs, key_runs
        self.heads = self._shares(shard.q.shape[1])

    def whole(self) -> AttentionInputs:
        """Return the inputs with all tokens, for the heads that this device computes."""
        a, first = self.shard, sum(self.heads[: self.rank])
        own = slice(first, first + self.heads[self.rank])
        k, v = (
            self._gather(x, self.key_runs) if a.keys_are_sharded else x[:, own] for x in (a.k, a.v)
        )
        mask = a.mask
        if mask is not None:  # of padding; some models split it with the keys
            mask = mask.expand(*a.q.shape[:2], 1, -1)
            is_whole = mask.shape[3] == k.shape[2]
            mask = mask[:, own] if is_whole else self._gather(mask.mT, self.key_runs).mT
        q = self._gather(a.q, self.query_runs)
        return replace(a, q=q, k=k, v=v, mask=mask, first_head=first, group=self.group)

    def scatter(self, out: Tensor) -> Tensor:
        """Turn (batch, own heads, tokens, dim) into (batch, heads, own tokens, dim)."""
        runs = [run.tensor_split(self.devices, 2) for run in out.split([*self.query_runs], 2)]
        parts = [torch.cat(pieces, 2) for pieces in zip(*runs, strict=True)]
        shapes = [(len(out), heads, *parts[self.rank].shape[2:]) for heads in self.heads]
        return torch.cat(self._exchange(parts, shapes), 1)

    def _gather(self, x: Tensor, runs: Sequence[int]) -> Tensor:
        """Turn (batch, heads, own tokens, dim) into (batch, own heads, tokens, dim)."""
        lengths = list(zip(*map(self._shares, runs), strict=True))  # by device, then by run
        if x.shape[2] != sum(lengths[self.rank]):
            raise ModelError(
                "This model's tokens are not split over the devices as its stock plan splits "
                "them. Enable parallelism without a `cp_plan` of your own."
            )
        shapes = [(len(x), self.heads[self.rank], sum(each), x.shape[3]) for each in lengths]
        received = self._exchange(x.split(self.heads, 1), shapes)
        pieces = [part.split(each, 2) for part, each in zip(received, lengths, strict=True)]
        return torch.cat([*itertools.chain(*zip(*pieces, strict=True))], 2)

    def _exchange(self, parts: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        """Send one tensor to each device, and return those received, which have these `shapes`."""
        sent = torch.cat([part.flatten() for part in parts])
        sizes = [torch.Size(shape).numel() for shape in shapes]
        received = sent.new_empty(sum(sizes))
        dist.all_to_all_single(received, sent, sizes, [part.numel() for part in parts], self.group)
        return [part.view(shape) for part, shape in zip(received.split(sizes), shapes, strict=True)]

    def _shares(self, total: int) -> list[int]:
        return [total // self.devices + (n < total % self.devices) for n in range(self.devices)]
