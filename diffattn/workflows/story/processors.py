"""The processors that a story attaches: one for the subject's portrait, and one for each scene."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Annotated

import torch
from pydantic import Field, InstanceOf
from torch import Tensor

from diffattn.extend import (
    Call,
    Edit,
    Evaluation,
    ExtraKeys,
    Fraction,
    Pass,
    SelectiveProcessor,
    Settings,
)
from diffattn.families.base import Kind
from diffattn.prompts.tokens import TokenizedPrompt
from diffattn.workflows.story.embeddings import decorrelated, reweighted
from diffattn.workflows.story.story_prompt import StoryPrompt, positive_tokenized

Reweighting = tuple[Fraction, Annotated[float, Field(ge=0, le=10)]]


class StorySettings(Settings):
    express: Reweighting = (0.01, 1.0)
    """a and b, which make each singular value σ of the scene's embeddings b·σ·exp(a·σ)."""
    suppress: Reweighting = (0.01, 0.05)
    """a and b, which make each singular value σ of another scene's embeddings b·σ·exp(−a·σ)."""
    strength: Annotated[float, Field(ge=0, le=100)] = 1.0
    """The weight in attention of the subject's keys from a picture of it alone. 0 is off."""
    decorrelate: Fraction = 0.0
    """How far the scenes' mean embeddings are first made orthogonal. 1 is DeCorStory."""


class SubjectKeys:
    """The keys and values of the subject's words, by layer, rows and step."""

    def __init__(self) -> None:
        self._kept: dict[object, dict[int, tuple[Tensor, Tensor]]] = defaultdict(dict)

    def keep(self, call: Call, positions: list[int]) -> None:
        step = call.step if call.layer.kind == "joint" else 0  # only there do they see the picture
        k, v = (x[:, :, call.text][:, :, positions] for x in (call.attention.k, call.attention.v))
        self._kept[call.layer.name, *call.batch.rows][step] = k, v

    def get(self, call: Call) -> tuple[Tensor, Tensor]:
        steps = self._kept[call.layer.name, *call.batch.rows]
        return steps[min(steps, key=lambda step: abs(step - call.step))]  # a cache may skip some


class _OnText(SelectiveProcessor):
    keys: InstanceOf[SubjectKeys]

    on_prompts_of = "Story"

    def layer_kinds(self) -> Sequence[Kind]:
        return ("cross", "joint")


class _Portrait(_OnText):
    """Keeps the keys of the subject's words and of a start token, in a generation of it alone."""

    def edits(self, call: Call) -> Sequence[Edit]:
        if any(row.branch == "positive" for row in call.batch.rows):
            positions = set()
            for encoding in positive_tokenized(call.batch.prompts):
                has_start_token = min(encoding.tokens, default=0) == encoding.start + 1
                positions |= {*encoding.tokens, *[encoding.start] * has_start_token}
            self.keys.keep(call, sorted(positions))
        return ()


class _Scene(_OnText):
    """Singular-value reweighting, and identity-preserving cross-attention."""

    story: InstanceOf[StorySettings]
    story_prompt: InstanceOf[StoryPrompt]

    def start(self) -> dict[str, Tensor]:
        return {}

    def change_inputs(self, now: Evaluation) -> Pass:
        rows = [n for n, row in enumerate(now.inputs.rows) if row.branch == "positive"]
        if not rows:
            return now.inputs
        embeddings = now.inputs.embeddings.clone()
        if not now.state:  # it is the same in every step, and for every output
            now.state["text"] = self._text(
                embeddings[rows[0]], positive_tokenized(now.batch.prompts)
            )
        embeddings[rows] = now.state["text"]
        return now.inputs.with_embeddings(embeddings)

    def _text(self, given: Tensor, tokenized: Sequence[TokenizedPrompt]) -> Tensor:
        story, whole = self.story, given.to("cpu", torch.float64, copy=True)
        for encoding in tokenized:
            scenes = self.story_prompt.tokens(encoding)
            end = list(range(max(encoding.tokens) + 1, min(encoding.rows.stop, len(whole))))
            text = decorrelated(whole[:, encoding.channels], scenes, story.decorrelate)
            own = scenes.pop(self.story_prompt.own)
            for other in scenes:
                text = reweighted(text, other + end, -story.suppress[0], story.suppress[1])
            whole[:, encoding.channels] = reweighted(text, own + end, *story.express)
        return whole.to(given)

    def edits(self, call: Call) -> Iterator[Edit]:
        if self.story.strength and any(row.branch == "positive" for row in call.batch.rows):
            q = call.attention.q
            bias = torch.full((1, 1, q.shape[2], 1), -math.inf, device=q.device)
            bias[:, :, call.picture] = math.log(self.story.strength)
            yield ExtraKeys(*self.keys.get(call), query_bias=bias, of_words=True)
