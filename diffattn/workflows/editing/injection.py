"""Giving the edited prompt's image the original's attention, without forming the probabilities."""

import difflib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from diffattn.extend import (
    HIDDEN,
    Call,
    Edit,
    Output,
    Processor,
    Recompute,
    Word,
    constant,
    index_of,
)
from diffattn.families.base import Kind
from diffattn.prompts.tokens import TokenizedPrompt

LAYOUT_LEVEL = 2  # 16 × 16 tokens in Stable Diffusion


class _Source(NamedTuple):
    call: Call
    again: Recompute
    rows: Tensor


@dataclass
class _State:
    matrix: Tensor | None = None
    # By first output, for models that attend one row at a time.
    waiting: dict[int, _Source] = field(default_factory=dict)


class Injection(Processor):
    """Gives the target prompt's rows the attention probabilities of the source prompt's.

    P = (P_source · M + P_target · own) · w on the text's keys, and P_source on the picture's.

    PV is linear in each row's probabilities, so it is the sum of both rows' own attention with
    other values: M w V for the source, and (own · w − 1) V on top of the target's result.
    """

    replaces: bool
    weights: dict[Word, float]
    cross_attention: float
    self_attention: float

    on_prompts_of = "PromptToPrompt"

    def layer_kinds(self) -> Sequence[Kind]:
        shares: dict[Kind, float] = {"cross": self.cross_attention, "self": self.self_attention}
        return [*filter(shares.get, shares), "joint"]

    def required_words(self) -> Sequence[Word]:
        return list(self.weights)

    def start(self) -> _State:
        return _State()

    def edits(self, call: Call) -> Iterator[Edit]:
        kind, progress = call.layer.kind, call.step / call.steps
        text = kind != "self" and progress < self.cross_attention
        picture = kind != "cross" and progress < self.self_attention
        picture = picture and (self.layers is not None or is_coarse(call))
        if (text or picture) and _rows(call, 0) + _rows(call, 1):
            yield Output(functools.partial(self._inject, call, text, picture))

    def _inject(
        self, call: Call, text: bool, picture: bool, out: Tensor, again: Recompute
    ) -> Tensor | None:
        if sources := _rows(call, 0):
            source = _Source(call, again, index_of(sources, out.device))
            call.state.waiting[call.batch.rows[sources[0]].output] = source
        if not (rows := _rows(call, 1)):
            return None
        source = call.state.waiting.pop(call.batch.rows[rows[0]].output - _pairs(call))
        targets = index_of(rows, out.device)
        v, is_together = again.attention.v[targets], source.again is again
        source_v = torch.zeros_like(source.again.attention.v)
        change = source_v if is_together else torch.zeros_like(again.attention.v)
        if picture:
            source_v[source.rows, :, _not_text(source.call)] = v[:, :, _not_text(call)]
            change[targets, :, _not_text(call)] = -v[:, :, _not_text(call)]
        if text:
            words = v[:, :, call.text]
            matrix = self._matrix(call)[: _length(source.call.text), : _length(call.text)].to(v)
            weighted = words * self._factors(call)[targets].to(v)[:, None, call.text, None]
            own = (matrix.sum(0) == 0)[:, None]
            source_v[source.rows, :, source.call.text] = matrix @ weighted
            change[targets, :, call.text] = own * weighted - words
        from_source = source.again(v=source_v)
        changed = from_source if is_together else again(v=change)
        out = out.clone()
        out[targets, :, call.picture] += (
            from_source[source.rows, :, source.call.picture] + changed[targets, :, call.picture]
        )
        return out

    def _matrix(self, call: Call) -> Tensor:
        if call.state.matrix is None:
            prompts = call.batch.prompts
            assert prompts is not None
            source, target = (prompts.tokenized("positive", n) for n in (0, prompts.count - 1))
            matrix = alignment(source, target, call.batch.text_length, self.replaces)
            call.state.matrix = matrix.to(call.attention.q.device)
        return call.state.matrix

    def _factors(self, call: Call) -> Tensor:
        """Return the weight of each key, (batch, keys), with 0 on padding."""
        a, keys = call.attention, call.find(self.weights)
        factors = keys.members.new_ones(len(a.k), a.k.shape[2])
        weights = constant(tuple(self.weights.values()), factors.device)
        factors[:, index_of(keys.positions, factors.device)] = (weights**keys.members).prod(-1)
        return factors if a.bias is None else factors * (a.bias[:, 0, 0] > HIDDEN)


def _pairs(call: Call) -> int:
    return call.batch.outputs // 2


def _rows(call: Call, half: int) -> list[int]:
    rows = enumerate(call.batch.rows)
    return [n for n, row in rows if row.part == "positive" and row.output // _pairs(call) == half]


def _length(part: slice) -> int:
    return part.stop - part.start


def _not_text(call: Call) -> slice:
    return slice(call.text.start) if call.text.start else slice(call.text.stop, None)


def alignment(
    source: Sequence[TokenizedPrompt],
    target: Sequence[TokenizedPrompt],
    length: int,
    replaces: bool,
) -> Tensor:
    """Return M (source tokens, target tokens): the share of token i's attention that j takes.

    A column of zeros is a target token that keeps its own attention.
    """
    matrix = torch.zeros(length, length)
    for old, new in zip(source, target, strict=True):
        for i, j, share in _links(old, new, replaces):
            if i in old.rows and j in new.rows and max(i, j) < length:
                matrix[i, j] = share
    return matrix


def _links(
    old: TokenizedPrompt, new: TokenizedPrompt, replaces: bool
) -> Iterator[tuple[int, int, float]]:
    a, b = sorted(old.tokens), sorted(new.tokens)
    if not (a and b):
        return
    for n in range(1, old.limit):  # start, end, template and padding move with the words
        yield a[0] - n, b[0] - n, 1.0
        yield a[-1] + n, b[-1] + n, 1.0
    matcher = difflib.SequenceMatcher(None, _pieces(old), _pieces(new), autojunk=False)
    for action, i, i_stop, j, j_stop in matcher.get_opcodes():
        gone, come = a[i:i_stop], b[j:j_stop]
        if action != "equal" and not replaces:
            continue
        if len(gone) == len(come):
            yield from ((x, y, 1.0) for x, y in zip(gone, come, strict=True))
        else:
            yield from ((x, y, 1 / len(come)) for x in gone for y in come)


def _pieces(encoding: TokenizedPrompt) -> list[str]:
    text = encoding.prompt.text
    return [text[span.start : span.stop].lower() for _, span in sorted(encoding.tokens.items())]


def is_coarse(call: Call) -> bool:
    """Return False for a UNet's high-resolution layers, which draw texture, and else True."""
    geometry = call.geometry
    if not geometry.family.halves_grid:
        return True
    return geometry.level >= min(LAYOUT_LEVEL, len(geometry.config.block_out_channels) - 1)
