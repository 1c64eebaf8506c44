"""Following the prompts through the text encoders, into the text that the denoiser is given."""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffattn.families.streams import Branch
from diffattn.hooks import after_forward
from diffattn.prompts import pieces
from diffattn.prompts.tokens import TokenizedPrompt
from diffattn.prompts.words import Marked
from diffattn.protocols import Pipeline

CHANNELS = 8  # by which an embedding is recognised
ROUNDING = 0.01  # relative, and ample for bfloat16

Source = tuple[Branch, int]  # a prompt, by its branch and index


@dataclass(eq=False)
class _Encoded:
    """One row, as an encoder read it."""

    ids: list[int]
    tokenizer: Any
    states: Tensor  # (layers, tokens, CHANNELS)
    window: range | None = None  # its tokens at the places of the denoiser's text, once seen there
    found: dict[str, pieces.Found | None] = field(default_factory=dict)

    @functools.cached_property
    def _spelling(self) -> pieces.Spelling:
        return pieces.spelling(self.ids, self.tokenizer)

    def find(self, prompt: str) -> pieces.Found | None:
        if prompt not in self.found:
            self.found[prompt] = pieces.find(prompt, self._spelling)
        return self.found[prompt]


class _Claim(NamedTuple):
    row: _Encoded
    found: pieces.Found


class Tracer:
    def __init__(self, pipe: Pipeline, prompts: Mapping[Source, Marked]) -> None:
        self._pipe, self._prompts = pipe, prompts
        self._rows: list[_Encoded] = []
        self._matches: dict[bytes, _Encoded | None] = {}
        self._latest: list[_Encoded | None] = []
        self._has_stranger = False  # whether one of the latest is neither zeros nor a copy

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for encoder, tokenizer in _encoders(self._pipe):
                # Some pipelines call the language model inside, to go round its head.
                for module in (encoder, getattr(encoder, "model", None)):
                    if isinstance(module, torch.nn.Module):
                        record = functools.partial(self._record, tokenizer)
                        hooks.enter_context(after_forward(module, record))
            yield

    def _record(self, tokenizer: Any, args: Any, kwargs: Any, output: Any) -> None:
        ids = args[0] if args else kwargs.get("input_ids")
        if ids is None or kwargs.get("past_key_values") is not None:  # it is writing a prompt
            return
        layers = [*(getattr(output, "hidden_states", None) or ()), output[0]]
        kept = [
            x[..., :CHANNELS].detach().float().cpu() for x in layers if x.shape[:-1] == ids.shape
        ]
        for row, states in zip(ids.tolist(), torch.stack(kept, 1) if kept else (), strict=False):
            if not any(each.ids == row and each.tokenizer is tokenizer for each in self._rows):
                self._rows.append(_Encoded(row, tokenizer, states))

    def follow(self, text: Sequence[Tensor] | Tensor) -> None:
        """Take note of the denoiser's text: for each row, (tokens, channels)."""
        self._latest, self._has_stranger = [], False
        for row in text:
            seen = as_tokens(row)[:, :CHANNELS].detach().float().cpu()
            if (key := seen.numpy().tobytes()) not in self._matches:
                places = seen.any(1).nonzero()[:, 0]
                # Some pipelines keep the start token when they crop an instruction.
                self._matches[key] = self._match(seen, places) or self._match(seen, places[1:])
            self._latest.append(self._matches[key])
            self._has_stranger |= self._matches[key] is None and bool(seen.any())

    def _match(self, seen: Tensor, places: Tensor) -> _Encoded | None:
        """The row of whose output the tokens at these places are a copy."""
        if not len(places):
            return None
        first, span = int(places[0]), int(places[-1] - places[0]) + 1
        matches = []
        for row in (each for each in self._rows if each.states.shape[2] == seen.shape[1]):
            starts = row.states[:, : max(0, len(row.ids) - span + 1)]
            for layer, start in _equal(starts, seen[first]).nonzero().tolist():
                own = row.states[layer, places + start - first]
                if _equal(own, seen[places]).all():
                    matches.append(((own - seen[places]).abs().sum(), row, start - first))
        if not matches:
            return None
        _, row, shift = min(matches, key=lambda match: match[0])
        row.window = range(shift, shift + len(seen))
        return row

    def _claims(self, source: Source) -> list[_Claim]:
        """The rows that hold this prompt, and not a longer one that has it inside."""
        text = self._prompts[source].text
        claims = [_Claim(row, found) for row in self._rows if (found := row.find(text))]
        rivals = {each.text for each in self._prompts.values()} - {text}

        def is_outdone(claim: _Claim) -> bool:
            own = (claim.found.score[0], -len(text))
            others = ((claim.row.find(rival), rival) for rival in rivals)
            return any(found and (found.score[0], -len(x)) > own for found, x in others)

        # Of rows with one tokenizer, the others have it only by chance, in their template.
        claims = [claim for claim in claims if not is_outdone(claim)]
        return [
            claim
            for claim in claims
            if all(
                claim.found.score >= other.found.score
                for other in claims
                if other.row.tokenizer is claim.row.tokenizer
            )
        ]

    def may_have_negative(self) -> bool:
        """False if there is a negative prompt, and no encoder read it."""
        given = [
            x for x, prompt in self._prompts.items() if x[0] == "negative" and prompt.text.strip()
        ]
        return not given or any(map(self._claims, given))

    def tokenized(self, source: Source, is_seen: bool) -> TokenizedPrompt | None:
        """Unless it `is_seen` by the denoiser already, the places may be the encoder's own."""
        claims = sorted(self._claims(source), key=lambda claim: claim.row.window is None)
        if not claims or (is_seen and claims[0].row.window is None):
            return None
        row, found = claims[0]
        window = row.window or range(len(row.ids))
        tokens = {n - window.start: span for n, span in found.tokens.items() if n in window}
        is_cut = found.is_cut or len(tokens) < len(found.tokens)
        prompt = self._prompts[source]
        return TokenizedPrompt(prompt, tokens, 0, len(window), slice(None), is_cut, frozenset())

    def sources(self) -> list[Source] | None:
        """Each latest row's prompt. None if the positive ones cannot be told from the others."""
        owned = {source: [x.row for x in self._claims(source)] for source in self._prompts}
        by_branch: dict[Branch, set[_Encoded]] = {"positive": set(), "negative": set()}
        for (branch, _), rows in owned.items():
            by_branch[branch].update(rows)
        positive = by_branch["positive"]
        is_lost = self._has_stranger and not any(row.window for row in positive)
        if not positive or positive & by_branch["negative"] or is_lost:
            return None
        # Any other text is negative: none at all, or a pipeline's own.
        return [
            next((source for source, rows in owned.items() if row in rows), ("negative", 0))
            for row in self._latest
        ]


def as_tokens(text: Tensor) -> Tensor:
    """One row's text as (tokens, channels), from (1, tokens, ·) or (tokens, layers, ·) too."""
    return text[0] if text.ndim == 3 and len(text) == 1 else text.flatten(1)


def _equal(a: Tensor, b: Tensor) -> Tensor:
    return (a - b).norm(dim=-1) <= ROUNDING * b.norm(dim=-1)


def _encoders(pipe: Pipeline) -> Iterator[tuple[Any, Any]]:
    """Each text encoder with its tokenizer, which have the same ending to their names."""
    for name, part in vars(pipe).items():
        if match := re.fullmatch(r"(?:text_encoder|mllm)(_\d)?", name):
            names = (f"tokenizer{match[1] or ''}", "processor", "text_processor")
            found = (x for each in names if (x := getattr(pipe, each, None)) is not None)
            if (tokenizer := next(found, None)) is not None:
                yield part, getattr(tokenizer, "tokenizer", tokenizer)
