"""Merging edits, and running them by the cheapest exact route.

The few keys that are edited are split off and computed explicitly. All others go to a fused or
sparse kernel, and the two parts are merged by their log-sum-exp.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffattn import compat
from diffattn.core.executor.inputs import (
    fused_attention,
    mask_as_channels,
    plain_attention,
    with_channels,
)
from diffattn.core.executor.key_split import KeySplit, runs_on_triton
from diffattn.errors import SettingError
from diffattn.extend import (
    HIDDEN,
    AttentionInputs,
    Bias,
    Channels,
    Correct,
    Edit,
    ExtraKeys,
    Forbid,
    Gain,
    Inputs,
    Kernel,
    Observe,
    Output,
    Probe,
    Scale,
    Weight,
    index_of,
)
from diffattn.extend.edits import Positions, all_of
from diffattn.kernels.dense import (
    FUSED_DEVICES,
    aligned,
    chunk_size,
    merged,
    softmax_with_lse,
    widen,
)

# On a GPU a mask rules out the fastest kernels, so a bias becomes one only where Triton is absent
# and it covers over one key in 100. On a CPU a mask costs next to nothing.
FOLDING_RATIOS = {"cuda": 100}


class Executed(NamedTuple):
    """Holds an attention call's output, the name of the code path used, and any sparse density."""

    out: Tensor
    route: str
    density: float | Tensor | None = None


def execute(attention: AttentionInputs, edits: Sequence[Edit]) -> Executed:
    """Compute one attention call with all its edits, by the cheapest exact route."""
    for inputs in all_of(Inputs, edits):
        q, k, v = inputs.change(attention.q, attention.k, attention.v)
        attention = replace(
            attention, q=q.to(attention.q), k=k.to(attention.k), v=v.to(attention.v)
        )
    if all_of(Kernel, edits) and (term := mask_as_channels(attention)):
        attention, edits = replace(attention, mask=None), [*edits, term]
    inner = [edit for edit in edits if not isinstance(edit, Inputs | Output)]
    answers: list[Gain | Bias | Forbid] = []
    executed = _attend(attention, inner, answers)
    out, again = executed.out, _Recompute(attention, inner, answers)
    for output in all_of(Output, edits):
        if (changed := output.change(out, again)) is not None:
            out = changed.to(attention.v.dtype)
    return executed._replace(out=out)


@dataclass(frozen=True)
class _Recompute:
    """Implements the `Recompute` that an `Output` edit gets, to attend once more."""

    attention: AttentionInputs
    edits: Sequence[Edit]
    answers: Sequence[Gain | Bias | Forbid]  # of the probes

    def __call__(
        self, *, same_text: bool = True, bias: Bias | None = None, **changes: Any
    ) -> Tensor:
        a = replace(self.attention, **changes)
        edits: list[Edit] = [each for each in self.edits if not isinstance(each, Observe | Probe)]
        # The reported error is that of the call itself.
        edits = [replace(each, audit=None) if isinstance(each, Kernel) else each for each in edits]
        if not same_text:
            edits = [edit for edit in edits if not _is_of_words(edit)]
        elif self.answers:
            probed = _union(probe.keys for probe in all_of(Probe, self.edits))
            edits.append(Probe(probed, lambda _: self.answers))
        if "v" in changes and "k" not in changes:
            edits = [_without_values(edit, a.v) for edit in edits]
        _require_general_kernel(edits, "attends twice in one call")
        is_resized = a.k.shape[2] != self.attention.k.shape[2]
        if is_resized and not all(isinstance(edit, Scale | ExtraKeys) for edit in edits):
            raise SettingError(
                "A processor attends again to a text of another length, which the other processors "
                "on this layer cannot follow. Separate them with `layers=` or `during=`."
            )
        return _attend(a, [*edits, bias] if bias else edits, []).out

    def chunks(self) -> Iterator[tuple[slice, Tensor]]:
        a = _with_scaled_inputs(self.attention, all_of(Scale, self.edits))
        return _probability_chunks(a, [*self.edits, *self.answers])

    @property
    def values(self) -> Tensor:
        v = self.attention.v
        extras = [
            each.v.to(v).expand(*v.shape[:2], -1, -1) for each in all_of(ExtraKeys, self.edits)
        ]
        return torch.cat([v, *extras], 2) if extras else v


def _is_of_words(edit: Edit) -> bool:
    if isinstance(edit, Channels | ExtraKeys):
        return edit.of_words
    return isinstance(edit, Gain | Bias | Weight)


def _without_values(edit: Edit, like: Tensor) -> Edit:
    if not isinstance(edit, ExtraKeys):
        return edit
    return replace(edit, v=like.new_zeros(edit.k.shape[-2], like.shape[3]))


def _require_general_kernel(edits: Sequence[Edit], what: str) -> None:
    if not all(kernel.is_general for kernel in all_of(Kernel, edits)):
        raise SettingError(
            f"A processor {what}, which this sparse method cannot follow. Use one that neither "
            "caches, learns nor prunes, or separate the two with `layers=` or `during=`."
        )


def _attend(
    attention: AttentionInputs, edits: Sequence[Edit], answers: list[Gain | Bias | Forbid]
) -> Executed:
    """Attend with all edits but Inputs and Output. Edits that Probes return go into `answers`."""
    a = _with_scaled_inputs(attention, edits)
    if a.v.shape[3] == a.q.shape[3] and all(_runs_on_stock(edit, a.backend) for edit in edits):
        if all_of(Observe, edits):  # only SDPA gives the log-sum-exp that probabilities need
            _attend(replace(attention, backend=None), edits, [])
        if biases := all_of(Bias, edits):
            a = replace(a, mask=aligned(_as_mask(a, biases), a.q))
        return Executed(a.stock(), "stock")

    kernel = next(iter(all_of(Kernel, edits)), None)
    extras = [_attend_to_extra(a, extra) for extra in all_of(ExtraKeys, edits)]
    if channels := all_of(Channels, edits):
        _require_general_kernel(edits, "adds channels to the queries and keys")
        a = with_channels(a, channels)
    probes = all_of(Probe, edits)
    logit_edits: list[Gain | Bias | Forbid] = [*all_of(Gain, edits), *all_of(Bias, edits)]
    if not (kernel or probes) and _is_worth_folding(a, logit_edits):
        a, logit_edits = replace(a, mask=_as_mask(a, all_of(Bias, edits))), []

    edited = _union(edit.keys for edit in [*probes, *logit_edits] if not isinstance(edit, Forbid))
    parts = {"channels": channels, "extra keys": extras, "key split": edited}
    route = " + ".join([kernel.backend if kernel else "sdpa", *filter(parts.get, parts)])
    needs_lse = kernel or extras or probes or logit_edits or all_of(Observe, edits)
    if not needs_lse and a.q.device.type not in FUSED_DEVICES:
        return Executed(plain_attention(a), route)

    split = KeySplit(a, kernel, edited)
    if kernel:
        split.correct([edit.respond for edit in all_of(Correct, edits)], kernel.audit)
    if extras:
        split.include(*merged(*extras))
    answers += [edit for probe in probes for edit in probe.respond(split)]
    out = split.finish([*logit_edits, *answers])
    for observer in all_of(Observe, edits):
        probabilities = split.final(observer.keys)
        for weight in all_of(Weight, edits):
            factors = _spread(weight.factor, weight.keys, a, fill=1.0)
            probabilities = probabilities * factors[..., index_of(observer.keys, a.k.device)]
        observer.record(probabilities.detach())
    density = split.attended.density if split.attended else None
    return Executed(out, route, kernel.density if kernel and density is None else density)


def _attend_to_extra(a: AttentionInputs, extra: ExtraKeys) -> tuple[Tensor, Tensor]:
    k, v = (x.to(a.q).expand(*a.q.shape[:2], -1, -1) for x in (extra.k, extra.v))
    a = replace(a, k=k, v=v, mask=extra.key_bias)
    a = with_channels(a, [extra.channels]) if extra.channels else a
    out, lse = fused_attention(a.q, a.k, a.v, a.bias, a.scale)
    return out, lse if extra.query_bias is None else lse + extra.query_bias[..., 0]


def _with_scaled_inputs(a: AttentionInputs, edits: Sequence[Edit]) -> AttentionInputs:
    """Return the inputs with each Scale folded into q and each Weight into v."""
    q, v = a.q, a.v
    for scale in all_of(Scale, edits):
        if isinstance(scale.factor, Tensor) or scale.factor != 1:
            q = (q * scale.factor).to(q.dtype)
    for weight in all_of(Weight, edits):
        v = (v * _spread(weight.factor, weight.keys, a, fill=1.0).mT).to(v.dtype)
    return replace(a, q=q, v=v)


def _runs_on_stock(edit: Edit, backend: str | None) -> bool:
    """Return whether the model's own call, on the user's backend, can carry out the edit."""
    if isinstance(edit, Bias):
        return backend in compat.MASKABLE_BACKENDS and _is_per_key(edit)
    return isinstance(edit, Scale | Weight) or (isinstance(edit, Observe) and backend is not None)


def _is_per_key(bias: Bias) -> bool:
    return bias.amount.shape[-2:-1] in ((), (1,))


def _is_worth_folding(a: AttentionInputs, edits: Sequence[Gain | Bias | Forbid]) -> bool:
    """Return whether adding the edits to the mask is faster. They must all be per-key biases."""
    per_key = [edit for edit in all_of(Bias, edits) if _is_per_key(edit)]
    covered = len(_union(edit.keys for edit in per_key))
    ratio = FOLDING_RATIOS.get(a.q.device.type, math.inf)
    return (
        0 < len(per_key) == len(edits) and covered * ratio > a.k.shape[2] and not runs_on_triton(a)
    )


def _as_mask(a: AttentionInputs, biases: Sequence[Bias]) -> Tensor:
    terms = [_spread(bias.amount, bias.keys, a, fill=0.0) for bias in biases]
    return functools.reduce(torch.add, terms if a.bias is None else [*terms, a.bias])


def _spread(numbers: Tensor, keys: Positions, a: AttentionInputs, fill: float) -> Tensor:
    spread = numbers.new_full((*a.k.shape[:2], 1, a.k.shape[2]), fill)
    spread[..., index_of(keys, a.k.device)] = numbers
    return spread


def _union(groups: Iterable[Positions]) -> Positions:
    return tuple(sorted(set().union(*groups)))


def _probability_chunks(
    a: AttentionInputs, edits: Sequence[Edit | Forbid]
) -> Iterator[tuple[slice, Tensor]]:
    """Yield slices of the queries with their edited probabilities: (batch, heads, few, keys)."""
    if all_of(Kernel, edits):
        raise SettingError(
            "A processor needs every probability of a sparse layer, which does not compute them. "
            "Separate the two with `layers=` or `during=`."
        )
    queries, extras = a.q.shape[2], all_of(ExtraKeys, edits)
    keys = a.k.shape[2] + sum(extra.k.shape[-2] for extra in extras)
    size = chunk_size(math.prod(a.q.shape[:2]) * keys, a.q.device)
    for start in range(0, queries, size):
        rows = slice(start, min(start + size, queries))
        parts = [_own_logits(a, edits, rows), *(_extra_logits(a, each, rows) for each in extras)]
        p, lse = softmax_with_lse(logits := torch.cat(parts, -1))
        # Only a hidden key gets 0, and none by underflow, so that the two can be told apart.
        p = p.clamp(min=torch.finfo(p.dtype).tiny) * (logits > lse[..., None] + HIDDEN)
        for weight in all_of(Weight, edits):
            p[..., index_of(weight.keys, p.device)] *= weight.factor
        yield rows, p


def _own_logits(a: AttentionInputs, edits: Sequence[Edit | Forbid], rows: slice) -> Tensor:
    logits = _products(a, a.k, all_of(Channels, edits), rows)
    for gain in all_of(Gain, edits):
        logits[..., index_of(gain.keys, a.k.device)] *= _query_rows(gain.factor, rows)
    for bias in all_of(Bias, edits):
        logits[..., index_of(bias.keys, a.k.device)] += _query_rows(bias.amount, rows)
    for cut in all_of(Forbid, edits):
        inside = (rows.start <= cut.queries) & (cut.queries < rows.stop)
        penalty = torch.where(cut.pairs[:, inside], -math.inf, 0)
        logits[cut.row][:, cut.queries[inside, None] - rows.start, cut.keys] += penalty
    return logits if a.bias is None else logits + _query_rows(a.bias, rows)


def _extra_logits(a: AttentionInputs, extra: ExtraKeys, rows: slice) -> Tensor:
    logits = _products(a, extra.k.to(a.k), [extra.channels] if extra.channels else [], rows)
    biases = [
        _query_rows(bias, rows) for bias in (extra.query_bias, extra.key_bias) if bias is not None
    ]
    return sum(biases, logits)


def _products(a: AttentionInputs, k: Tensor, terms: Sequence[Channels], rows: slice) -> Tensor:
    products = (widen(_query_rows(term.queries, rows)) @ widen(term.keys).mT for term in terms)
    return sum(products, a.scale * widen(a.q[:, :, rows]) @ widen(k).mT)


def _query_rows(x: Tensor, rows: slice) -> Tensor:
    """Return these query rows of x, or x itself if it is the same for all queries."""
    return x if x.shape[-2:-1] in ((), (1,)) else x[..., rows, :]
