"""Attention as two softmaxes, over a few edited keys and over the rest, merged by log-sum-exp."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from diffattn.core.executor.inputs import fused_attention
from diffattn.errors import SettingError
from diffattn.extend import (
    SMALLEST_KEEP,
    Approximation,
    Attended,
    AttentionInputs,
    Bias,
    Correction,
    Forbid,
    Gain,
    Kernel,
    index_of,
)
from diffattn.extend.edits import Positions, all_of
from diffattn.kernels import backends, checks, explicit_keys
from diffattn.kernels.backends import comparing
from diffattn.kernels.dense import chunk_size, merged, needs_gradient, widen
from diffattn.kernels.explicit_keys import ExplicitKeys

FEW_KEYS = 128  # which the Triton program takes whole, in place of the stock kernel
FEW_UNEDITED = 16  # the most that torch computes explicitly, to leave the rest in one piece


def runs_on_triton(a: AttentionInputs) -> bool:
    """Return whether Triton kernels can compute this call's attention to its edited keys."""
    fits = a.q.dtype == a.k.dtype == a.v.dtype and a.q.dtype in checks.DTYPES
    fits &= max(a.q.shape[3], a.v.shape[3]) <= checks.MAX_HEAD_SIZE
    if not fits or needs_gradient(a.q, a.k, a.v):
        return False
    return backends.for_device(None, a.q.device) == "cuda" and a.q.device not in comparing.failures


class KeySplit:
    """Computes attention in two parts, so that only a few keys' logits need to be materialised.

    The edited keys get such explicit logits, and a fused or sparse kernel handles the rest. Keys
    between the edited ones and the nearer end of the sequence may be explicit too, which makes the
    rest a slice that needs no copy. Merely observing a key does not make it explicit.
    """

    def __init__(self, a: AttentionInputs, kernel: Kernel | None, edited: Positions) -> None:
        self.a, self.kernel, self.edited = a, kernel, edited
        self.explicit = edited
        self.attended = Attended(*part) if (part := self._attend_to_rest()) else None
        # Output and log-sum-exp. None if every key is explicit.
        self.rest = self.attended and self.attended[:2]
        self.extra: tuple[Tensor, Tensor] | None = None

    @functools.cached_property
    def _on_triton(self) -> bool:
        return runs_on_triton(self.a)

    def _attend_to_rest(self) -> Attended | tuple[Tensor, Tensor] | None:
        """Return output and log-sum-exp over the keys left to the kernel, or None if none are."""
        a, keys = self.a, self.a.k.shape[2]
        if self.kernel:
            key_mask = None
            if self.edited or a.mask is not None:
                key_mask = a.padding_mask().index_fill_(1, index_of(self.edited, a.k.device), False)
            return self.kernel.run(a.q, a.k, a.v, key_mask, a.scale)
        if not self.edited:
            return fused_attention(a.q, a.k, a.v, a.bias, a.scale)

        rest, unedited = _split_keys(self.edited, keys, whole=self._on_triton and keys <= FEW_KEYS)
        if not self._on_triton and len(unedited) > FEW_UNEDITED:
            hidden = _hiding_bias(self.edited, keys, a.k.device)
            mask = hidden if a.bias is None else a.bias + hidden
            return fused_attention(a.q, a.k, a.v, mask, a.scale)
        self.explicit = self.edited + unedited
        if rest.start == rest.stop:
            return None
        bias = None if a.bias is None else a.bias[..., rest]
        return fused_attention(a.q, a.k[:, :, rest], a.v[:, :, rest], bias, a.scale)

    def _rest_or_empty(self) -> tuple[Tensor, Tensor]:
        a = self.a
        return self.rest or fused_attention(a.q, a.k[:, :, :0], a.v[:, :, :0], None, a.scale)

    def _keys(
        self, keys: Positions, edited: Positions = (), edits: Sequence[object] = ()
    ) -> ExplicitKeys:
        """Return `keys` as ExplicitKeys, with the Gain and Bias values that `edits` give them.

        Only the keys in `edited` get such values, and `keys` must begin with those.
        """
        device = self.a.k.device
        gains = [(each.keys, each.factor) for each in all_of(Gain, edits)]
        biases = [(each.keys, each.amount) for each in all_of(Bias, edits)]
        gain = _table(gains, edited, torch.mul, 1.0, device)
        bias = _table(biases, edited, torch.add, 0.0, device)
        return ExplicitKeys(index_of(keys, device), len(edited), gain, bias, self.a.bias)

    def _backend(self, keys: ExplicitKeys) -> Any:
        """Return the Triton backend if it can run and no gradient is needed, else the torch one."""
        given = [x for x in (*keys[2:], *(self.rest or ())) if x is not None]
        is_on_triton = self._on_triton and not needs_gradient(*given)
        return backends.get("cuda") if is_on_triton else explicit_keys

    def correct(
        self,
        others: Sequence[Callable[[Approximation], Correction]],
        audit: Callable[[Approximation], None] | None,
    ) -> None:
        """Update `self.rest` with the sparse kernel's own correction, then with each of `others`.

        `audit`, if given, is then called with the corrected result, to measure its error.
        """
        assert self.attended is not None
        for respond in filter(None, [self.attended.correct, *others]):
            (out, lse), found = self._rest_or_empty(), self._approximation()
            share = explicit_keys.share(lse[..., None], found.lse)
            queries, keep, residual = respond(found)
            padding = (0, 0, queries.start, found.out.shape[2] - queries.stop)
            keep = keep if isinstance(keep, Tensor) else share.new_full((), keep)
            keep = keep.clamp(min=SMALLEST_KEEP).expand(*residual.shape[:3], 1)
            keep = F.pad(keep.to(share), padding, value=1.0)
            new_share = (keep * share + (1 - keep)).clamp(min=1e-20)
            out = (keep * share * out + F.pad(residual, padding)) / new_share
            self.rest = out, found.lse + (new_share / keep).log()[..., 0]
        if audit:
            audit(self._approximation())

    def include(self, out: Tensor, lse: Tensor) -> None:
        """Merge the output and log-sum-exp of attention to extra keys into the kernel's result."""
        self.extra = (out, lse)
        self.rest = merged(self.rest, self.extra) if self.rest else self.extra

    def _approximation(self) -> Approximation:
        """Return the sparse result merged with unedited attention to the keys that it left out."""
        assert self.attended is not None
        a, (out, lse) = self.a, self._rest_or_empty()
        whole = (widen(out), lse)
        if self.explicit:
            whole = explicit_keys.merge(a.q, a.k, a.v, self._keys(self.explicit), whole, a.scale)
        return Approximation(a, *whole, self.attended.query_order)

    @functools.cached_property
    def _unedited_lse(self) -> Tensor:
        if not self.explicit:
            return self._rest_or_empty()[1]
        a, keys = self.a, self._keys(self.explicit)
        return self._backend(keys).merged_lse(a.q, a.k, keys, self.rest and self.rest[1], a.scale)

    @torch.no_grad()
    def _probabilities(self, keys: ExplicitKeys, lse: Tensor) -> Tensor:
        return self._backend(keys).probabilities(self.a.q, self.a.k, keys, lse, self.a.scale)

    def of(self, keys: Positions) -> Tensor:
        """Return these keys' unedited probabilities: (batch, heads, queries, len(keys))."""
        return self._probabilities(self._keys(keys), self._unedited_lse)

    @torch.no_grad()
    def between(self, row: int, queries: Tensor, keys: Tensor, heads: Iterable[int]) -> Tensor:
        """Return one batch row's unedited probabilities, summed over heads: (queries, keys)."""
        if self.kernel:
            raise SettingError(
                "A processor needs picture-to-picture probabilities on a sparse layer, which does "
                "not compute them. Separate the two with `layers=` or `during=`."
            )
        a = self.a
        total = self._unedited_lse.new_zeros(len(queries), len(keys))
        for head in heads:
            logits = a.scale * widen(a.q[row, head, queries]) @ widen(a.k[row, head, keys]).T
            if a.bias is not None:
                logits += a.bias.expand(*a.q.shape[:3], -1)[row, head][queries[:, None], keys]
            total += explicit_keys.share(logits, self._unedited_lse[row, head, queries])
        return a.across_devices(total)

    def finish(self, edits: Sequence[Gain | Bias | Forbid]) -> Tensor:
        """Edit the explicit logits, merge them with the kernel's result, and return the output."""
        a, self.edits = self.a, edits
        for row in {edit.row for edit in all_of(Forbid, edits)}:
            self._forbid(row, [edit for edit in all_of(Forbid, edits) if edit.row == row])
        if self.explicit:
            keys = self._keys(self.explicit, self.edited, edits)
            out, self.lse = self._backend(keys).merge(a.q, a.k, a.v, keys, self.rest, a.scale)
        else:
            out, self.lse = self._rest_or_empty()
        return out.to(a.v.dtype)

    def final(self, keys: Positions) -> Tensor:
        """Return these keys' probabilities after `finish`: (batch, heads, queries, len(keys))."""
        return self._probabilities(self._keys(keys, keys, self.edits), self.lse)

    def _forbid(self, row: int, edits: list[Forbid]) -> None:
        """Recompute `self.rest` in one batch row, without the query-key pairs in `edits`."""
        a, batch = self.a, slice(row, row + 1)
        heads, keys = max(len(edit.pairs) for edit in edits), a.k.shape[2]
        affected = torch.cat([edit.queries for edit in edits]).unique()
        rest_out, rest_lse = (x.clone() for x in self._rest_or_empty())
        for queries in affected.split(chunk_size(heads * keys, a.k.device)):
            bias = rest_lse.new_zeros(heads, len(queries), keys)
            bias[..., index_of(self.explicit, a.k.device)] = -math.inf
            for edit in edits:
                inside = torch.isin(edit.queries, queries)
                local = torch.searchsorted(queries, edit.queries[inside])
                bias[:, local[:, None], edit.keys] += torch.where(
                    edit.pairs[:, inside], -math.inf, 0
                )
            if a.bias is not None:
                bias = bias + a.bias.expand(len(a.q), -1, a.q.shape[2], -1)[row][:, queries]
            out, lse = fused_attention(
                a.q[batch, :, queries], a.k[batch], a.v[batch], bias[None], a.scale
            )
            if self.extra:
                out, lse = merged((out, lse), [x[batch, :, queries] for x in self.extra])
            rest_out[batch, :, queries], rest_lse[batch, :, queries] = out, lse
        self.rest = rest_out, rest_lse


@functools.lru_cache(maxsize=64)
def _split_keys(edited: Positions, keys: int, whole: bool) -> tuple[slice, Positions]:
    """Return a slice of unedited keys for the fused kernel, and the other unedited keys' indices.

    The slice is all keys before the first `edited` one or all after the last, whichever are more.
    With `whole`, it is empty. `keys` is the total number of keys.
    """
    before, after = range(min(edited)), range(max(edited) + 1, keys)
    rest = range(0) if whole else max(before, after, key=len)
    outside = {*range(rest.start), *range(rest.stop, keys)}
    return slice(rest.start, rest.stop), tuple(sorted(outside.difference(edited)))


@functools.lru_cache(maxsize=16)
@torch.inference_mode(False)
def _hiding_bias(hidden: Positions, keys: int, device: torch.device) -> Tensor:
    bias = torch.zeros(1, 1, 1, keys, device=device)
    return bias.index_fill_(3, index_of(hidden, device), -math.inf)


def _table(
    terms: Sequence[tuple[Positions, Tensor]],
    keys: Positions,
    join: Callable[[Tensor, Tensor], Tensor],
    neutral: float,
    device: torch.device,
) -> Tensor | None:
    """Combine (positions, values) `terms` into a tensor with a column for each of `keys`.

    `join` merges values, and `neutral` fills gaps. Returns None if no term has any of the keys.
    """
    tables = []
    for own, numbers in terms:
        if set(own).isdisjoint(keys):
            continue
        table = torch.as_tensor(numbers, device=device)
        if own != keys:
            columns = {key: column for column, key in enumerate(own)}
            table = F.pad(table.expand(*table.shape[:-1], len(own)), (0, 1), value=neutral)
            table = table[..., index_of((columns.get(key, -1) for key in keys), device)]
        tables.append(table[(None,) * (4 - table.ndim)])
    return functools.reduce(join, tables) if tables else None
