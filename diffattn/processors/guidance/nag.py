import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, NamedTuple

import torch
from pydantic import Field, StringConstraints
from torch import Tensor

from diffattn.extend import (
    HIDDEN,
    AttentionInputs,
    Bias,
    Call,
    Edit,
    EncodedText,
    Evaluation,
    Fraction,
    Layer,
    Output,
    Processor,
    Recompute,
    constant,
    index_of,
)
from diffattn.families.base import Kind
from diffattn.kernels.dense import aligned, widen
from diffattn.processors.words.emphasis import Emphasis
from diffattn.protocols import Denoiser


class _Words(NamedTuple):
    """Holds the negative prompt's keys and values in one layer."""

    k: Tensor
    v: Tensor
    visible: Tensor | None  # bool (rows, 1, 1, tokens)
    bias: Bias | None  # of its markup and of a soft mask, by position in the text


@dataclass
class _State:
    text: EncodedText | None = None
    seen: dict[tuple[Layer, int | None], _Words] = field(default_factory=dict)
    denoiser: Denoiser | None = None  # the latest to read the text


class NAG(Processor):
    """Apply a negative prompt without classifier-free guidance.

    The picture's attention output is extrapolated away from the one that the negative prompt
    gives, its L1 norm is capped, and it is blended back. Normalized Attention Guidance (Chen et
    al., 2025, arXiv 2505.21179), with its authors' constants for FLUX.
    """

    negative: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
    """What the picture should not show."""
    strength: Annotated[float, Field(ge=1, le=100)] = 5.0
    """How far to extrapolate, like a guidance scale. 1 switches it off."""
    limit: Annotated[float, Field(ge=1, le=100)] = 2.5
    """How many times a token's L1 norm may grow."""
    blend: Fraction = 0.25
    """The share of the extrapolated output in the result. Its authors use 0.5 on SDXL."""

    prompt_settings: ClassVar[tuple[str, ...]] = ("negative",)
    is_positive_only: ClassVar[bool] = True
    runs_side_passes: ClassVar[bool] = True

    def layer_kinds(self) -> Sequence[Kind]:
        return ("cross", "joint")

    def start(self) -> _State:
        return _State()

    def before_evaluation(self, now: Evaluation) -> None:
        state: _State = now.state
        rows = [n for n, row in enumerate(now.batch.rows) if row.branch == "positive"]
        # Where keys depend on the text alone, as in most cross-attention, one row, once, is enough.
        is_joint = any(layer.kind == "joint" for layer in now.layers)
        is_stale = now.denoiser is not state.denoiser or now.family.has_timed_text(now.denoiser)
        if self.strength == 1 or self.blend == 0:
            now.log.note("its settings change nothing")
        elif rows and (is_joint or is_stale):
            state.text, state.denoiser = state.text or self._encoded(now), now.denoiser
            inputs = now.inputs.take(rows if is_joint else rows[:1])
            now.watch(inputs.with_text(state.text), self._remember, joined_by=Emphasis)

    def _encoded(self, now: Evaluation) -> EncodedText:
        text = now.encode(self.negative)
        for mark in text.prompts.marks(["positive"]):
            text.prompts.require(mark, ["positive"])
        return text

    def _remember(self, call: Call) -> None:
        a, text = call.attention, call.text
        visible = None if a.mask is None else _visible(a)[..., text]
        # Copies, since slices would keep the picture's keys alive.
        words = _Words(a.k[:, :, text].clone(), a.v[:, :, text].clone(), visible, _bias(call))
        call.state.seen[call.layer, a.row] = words

    def edits(self, call: Call) -> Iterator[Edit]:
        row = call.attention.row
        if call.state.seen and any(each.branch == "positive" for each in call.batch.rows):
            words = call.state.seen[call.layer, row if row is None else call.batch.rows[0].output]
            yield Output(functools.partial(self._guide, call, words))

    def _guide(self, call: Call, words: _Words, out: Tensor, again: Recompute) -> Tensor:
        queries = slice(call.picture.start, call.references.stop)
        bias = None
        if words.bias:
            keys, added = words.bias.keys, words.bias.amount
            rows = added.repeat(len(out) // len(added), 1, 1, 1)
            bias = Bias(tuple(call.text.start + key for key in keys), rows)
        other = again(same_text=False, bias=bias, **_with_words(call, again.attention, words))
        positive, negative = widen(out[:, :, queries]), widen(other[:, :, queries])

        def norm(z: Tensor) -> Tensor:
            return call.attention.across_devices(z.abs().sum((1, 3), keepdim=True))

        extrapolated = positive + (self.strength - 1) * (positive - negative)
        cap = (self.limit * norm(positive) / norm(extrapolated).clamp(min=1e-30)).clamp(max=1)
        guided = positive + self.blend * (cap * extrapolated - positive)
        return out.slice_scatter(guided.to(out.dtype), 2, queries.start, queries.stop)


def _bias(call: Call) -> Bias | None:
    """Return the logit bias from the negative prompt's weights and padding mask, or None."""
    a, weights = call.attention, _weights(call)
    if a.bias is None or a.bias.shape[2] == 1 or a.mask is None or not a.mask.is_floating_point():
        return weights
    # Such a mask lowers the padding without hiding it, and the picture's own keys are the level.
    row = a.bias[:, :1, call.picture.start, None]
    added = row[..., call.text] - row[..., call.picture.start, None]
    if weights:
        added = added.index_add(3, index_of(weights.keys, added.device), weights.amount.to(added))
    return Bias(tuple(range(added.shape[3])), added)


def _weights(call: Call) -> Bias | None:
    """Return the logit bias from the negative prompt's (word:1.5) weights, or None."""
    if not call.marks or call.state.text.prompts.prompt("positive", 0).weights_embeddings:
        return None
    keys = call.find(call.marks)
    weights = constant(tuple(mark.weight for mark in call.marks), keys.members.device)
    added = (weights**keys.members).prod(-1).log()[:, None, None]
    return Bias(tuple(key - call.text.start for key in keys.positions), added)


def _with_words(call: Call, a: AttentionInputs, words: _Words) -> dict[str, Tensor | None]:
    """Return the call's keys, values and mask, with the negative prompt in place of its text."""

    def swapped(own: Tensor, other: Tensor, axis: int) -> Tensor:
        before, _, after = own.tensor_split([call.text.start, call.text.stop], axis)
        return torch.cat([before, other.repeat(len(own) // len(other), 1, 1, 1), after], axis)

    mask = None
    if a.mask is not None or words.visible is not None:
        every = a.k.new_ones(1, 1, 1, words.k.shape[2], dtype=torch.bool)
        mask = swapped(_visible(a), every if words.visible is None else words.visible, 3)
        if a.mask is not None and a.mask.is_floating_point():  # the form that its backend takes
            mask = aligned(torch.where(mask, 0.0, 10.0 * HIDDEN), a.q)
    return {"k": swapped(a.k, words.k, 2), "v": swapped(a.v, words.v, 2), "mask": mask}


def _visible(a: AttentionInputs) -> Tensor:
    shape = (len(a.k), 1, 1, a.k.shape[2])
    if a.bias is None:
        return a.k.new_ones(shape, dtype=torch.bool)
    return (a.bias[:, :1, :1] > HIDDEN).expand(shape)
