from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

import torch
from torch import Tensor

from diffattn.extend import Call, Edit, Layer, OneOrMore, Output, Recompute, index_of
from diffattn.families.base import Family, Kind
from diffattn.kernels.dense import widen
from diffattn.processors.analysis.observer import WordObserver
from diffattn.processors.analysis.recording import Recording, mean_of_heads


@dataclass
class _Flow:
    """Tracks how much of each token stems from each word, during one forward pass."""

    step: int
    layers: set[Layer] = field(default_factory=set)
    # Each (batch, tokens, words), from the first layer that reads the text.
    shares: tuple[Tensor, Tensor] | None = None  # of the text's tokens, and of all others


class _State(NamedTuple):
    recording: Recording
    flows: dict[object, _Flow]


class Rollout(WordObserver):
    """Record how much of each word reaches each token, by any path. The output does not change.

    The words' columns of Π (I + A_l) / 2, where A_l is layer l's attention averaged over heads,
    and then the mean over steps (Abnar and Zuidema, 2020, arXiv 2005.00928).
    """

    per: Annotated[tuple[Literal["step"], ...], OneOrMore] = ()
    """With step, also keep a map for each step."""

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(f"rollout {word}" for word in self.words)

    def layer_kinds(self) -> Sequence[Kind]:
        return ("self", "cross", "joint")

    def unmet_requirement(self, family: Family) -> str | None:
        if not family.text:
            return "needs words, and this model reads no text"
        if family.halves_grid:
            return "needs the same tokens in every layer, which a UNet does not have. Use Maps"
        return None

    def start(self) -> _State:
        return _State(super().start(), {})

    def edits(self, call: Call) -> Iterator[Edit]:
        flow = _flow_of(call)
        if call.geometry.family.limits:
            call.log.note(f"some paths are left out. {call.geometry.family.limits}")
        is_first = flow.shares is None
        if is_first and call.layer.kind == "self":  # no word has arrived yet
            return
        text, others = flow.shares or self._words_alone(call)
        start, length = call.text.start, text.shape[1]
        is_joint = call.layer.kind == "joint"
        joined = torch.cat([others[:, :start], text, others[:, start:]], 1) if is_joint else others
        values = text if call.layer.kind == "cross" else joined

        @torch.no_grad()
        def advance(_: Tensor, again: Recompute) -> None:
            v = again.attention.v
            attended = again(v=values[:, None].to(v).expand(*v.shape[:3], -1))
            after = (joined + mean_of_heads(call, widen(attended))) / 2
            # The changes add up to the last layer's map, whichever layer that turns out to be.
            call.state.recording.add(call, (after - joined)[:, call.picture], is_new=is_first)
            if is_joint:
                before, words, behind = after.tensor_split([start, start + length], 1)
                flow.shares = words, torch.cat([before, behind], 1)
            else:
                flow.shares = text, after

        yield Output(advance)

    def _words_alone(self, call: Call) -> tuple[Tensor, Tensor]:
        keys, a = call.find(self.words), call.attention
        marked = keys.members.new_zeros(len(a.q), a.k.shape[2], len(self.words))
        marked[:, index_of(keys.positions, a.q.device)] = keys.members
        text = marked[:, call.text]
        others = a.q.shape[2] - (text.shape[1] if call.layer.kind == "joint" else 0)
        return text, marked.new_zeros(len(a.q), others, len(self.words))


def _flow_of(call: Call) -> _Flow:
    """Return the running rollout of this call's samples, and note that it has reached this layer.

    A new step or a repeated layer means a new forward pass, which starts an empty rollout.
    """
    flows: dict[object, _Flow] = call.state.flows
    flow = flows.get(rows := tuple(call.batch.rows))
    if flow is None or flow.step != call.step or call.layer in flow.layers:
        flow = flows[rows] = _Flow(call.step)
    flow.layers.add(call.layer)
    return flow
