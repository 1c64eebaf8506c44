"""Following the prompts through the text encoders, into the text that the denoiser is given."""

import contextlib
import difflib
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffattn.families.streams import Branch
from diffattn.hooks import after_forward
from diffattn.prompts.tokens import TokenizedPrompt
from diffattn.prompts.words import Marked, Span
from diffattn.protocols import Pipeline

CHANNELS = 8  # by which an embedding is recognised
ROUNDING = 0.01  # relative, and ample for bfloat16
SHORTEST_RUN = 8  # of characters, by which a prompt that was cleaned or cut is recognised
LONGEST_GAP = 8  # that cleaning or an unknown character leaves
LONGEST_CHARACTER = 4  # in tokens of one byte

Source = tuple[Branch, int]  # a prompt, by its branch and index


class DecodedText(NamedTuple):
    """Holds the text of some token ids, in lower case and without spaces."""

    text: str
    tokens: list[range]  # of each character


class Found(NamedTuple):
    """Says which tokens hold a prompt, and how well they match it."""

    tokens: dict[int, Span]  # by index among the ids: the prompt's characters
    score: tuple[int, int]  # how many characters were found, and how many times
    is_cut: bool


@dataclass(eq=False)
class _EncodedRow:
    """Holds one row of token ids that a text encoder read, and part of its hidden states."""

    ids: list[int]
    tokenizer: Any
    states: Tensor  # (layers, tokens, CHANNELS)
    window: range | None = None  # its tokens at the places of the denoiser's text, once seen there
    found: dict[str, Found | None] = field(default_factory=dict)

    @functools.cached_property
    def _decoded(self) -> DecodedText:
        return decode(self.ids, self.tokenizer)

    def find(self, prompt: str) -> Found | None:
        if prompt not in self.found:
            self.found[prompt] = find_prompt(prompt, self._decoded)
        return self.found[prompt]


class _Candidate(NamedTuple):
    row: _EncodedRow
    found: Found


class Tracer:
    """Finds which prompt each row of the denoiser's text came from, by comparing embeddings."""

    def __init__(self, pipe: Pipeline, prompts: Mapping[Source, Marked]) -> None:
        self._pipe, self._prompts = pipe, prompts
        self._rows: list[_EncodedRow] = []
        self._matches: dict[bytes, _EncodedRow | None] = {}
        self._latest: list[_EncodedRow | None] = []
        self._has_unknown_text = False  # whether one of the latest is neither zeros nor a copy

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
                self._rows.append(_EncodedRow(row, tokenizer, states))

    def follow(self, text: Sequence[Tensor] | Tensor) -> None:
        """Match each row of the denoiser's text, (tokens, channels), to an encoder's output."""
        self._latest, self._has_unknown_text = [], False
        for row in text:
            seen = as_tokens(row)[:, :CHANNELS].detach().float().cpu()
            if (key := seen.numpy().tobytes()) not in self._matches:
                places = seen.any(1).nonzero()[:, 0]
                # Some pipelines keep the start token when they crop an instruction.
                self._matches[key] = self._match(seen, places) or self._match(seen, places[1:])
            self._latest.append(self._matches[key])
            self._has_unknown_text |= self._matches[key] is None and bool(seen.any())

    def _match(self, seen: Tensor, places: Tensor) -> _EncodedRow | None:
        """Return the recorded text encoder output that equals `seen` at the tokens `places`.

        The two may be offset, which is stored in the result's `window`. Returns None if none
        matches.
        """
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

    def _candidates(self, source: Source) -> list[_Candidate]:
        """Return the encoder inputs that hold this prompt, and not a longer one containing it."""
        text = self._prompts[source].text
        candidates = [_Candidate(row, found) for row in self._rows if (found := row.find(text))]
        other_texts = {each.text for each in self._prompts.values()} - {text}

        def has_better_match(candidate: _Candidate) -> bool:
            own = (candidate.found.score[0], -len(text))
            others = ((candidate.row.find(other), other) for other in other_texts)
            return any(found and (found.score[0], -len(x)) > own for found, x in others)

        # Of rows with one tokenizer, the others have it only by chance, in their template.
        candidates = [candidate for candidate in candidates if not has_better_match(candidate)]
        return [
            candidate
            for candidate in candidates
            if all(
                candidate.found.score >= other.found.score
                for other in candidates
                if other.row.tokenizer is candidate.row.tokenizer
            )
        ]

    def may_have_negative(self) -> bool:
        """Return False if a negative prompt was given but never encoded, so guidance is off."""
        given = [
            x for x, prompt in self._prompts.items() if x[0] == "negative" and prompt.text.strip()
        ]
        return not given or any(map(self._candidates, given))

    def tokenized(self, source: Source, is_seen: bool) -> TokenizedPrompt | None:
        """Return where a prompt's tokens lie in the denoiser's text, or None if that is unknown.

        With `is_seen=False`, a prompt that the denoiser has not yet had gets its encoder's
        positions.
        """
        candidates = sorted(
            self._candidates(source), key=lambda candidate: candidate.row.window is None
        )
        if not candidates or (is_seen and candidates[0].row.window is None):
            return None
        row, found = candidates[0]
        window = row.window or range(len(row.ids))
        tokens = {n - window.start: span for n, span in found.tokens.items() if n in window}
        is_cut = found.is_cut or len(tokens) < len(found.tokens)
        prompt = self._prompts[source]
        return TokenizedPrompt(prompt, tokens, 0, len(window), slice(None), is_cut, frozenset())

    def sources(self) -> list[Source] | None:
        """Return (branch, prompt index) for each row last given to `follow`, or None if unclear."""
        owned = {source: [x.row for x in self._candidates(source)] for source in self._prompts}
        by_branch: dict[Branch, set[_EncodedRow]] = {"positive": set(), "negative": set()}
        for (branch, _), rows in owned.items():
            by_branch[branch].update(rows)
        positive = by_branch["positive"]
        is_lost = self._has_unknown_text and not any(row.window for row in positive)
        if not positive or positive & by_branch["negative"] or is_lost:
            return None
        # Any other text is negative: none at all, or a pipeline's own.
        return [
            next((source for source, rows in owned.items() if row in rows), ("negative", 0))
            for row in self._latest
        ]


def as_tokens(text: Tensor) -> Tensor:
    """Return one prompt's embeddings as (tokens, channels), folding any batch or layer axis."""
    return text[0] if text.ndim == 3 and len(text) == 1 else text.flatten(1)


def _equal(a: Tensor, b: Tensor) -> Tensor:
    return (a - b).norm(dim=-1) <= ROUNDING * b.norm(dim=-1)


def _encoders(pipe: Pipeline) -> Iterator[tuple[Any, Any]]:
    """Yield each of the pipeline's text encoders with its tokenizer."""
    for name, encoder in vars(pipe).items():
        if match := re.fullmatch(r"(?:text_encoder|mllm)(_\d)?", name):
            names = (f"tokenizer{match[1] or ''}", "processor", "text_processor")
            found = (x for each in names if (x := getattr(pipe, each, None)) is not None)
            if (tokenizer := next(found, None)) is not None:
                yield encoder, getattr(tokenizer, "tokenizer", tokenizer)


def decode(ids: Sequence[int], tokenizer: Any) -> DecodedText:
    """Return the text of these token ids, with the tokens that each character came from."""
    text, tokens, start = "", [], 0
    for stop in range(1, len(ids) + 1):
        piece = tokenizer.decode(ids[start:stop])
        is_partial = piece[-1:] in ("", "\ufffd")
        if is_partial and stop - start < LONGEST_CHARACTER:
            continue
        letters = "".join(piece.lower().split())
        text += letters
        tokens += [range(start, stop)] * len(letters)
        start = stop
    return DecodedText(text, tokens)


def find_prompt(prompt: str, decoded: DecodedText) -> Found | None:
    """Return the tokens that hold the prompt, even if it was cleaned or cut, or None."""
    letters = [(n, x) for n, each in enumerate(prompt) for x in each.lower() if not x.isspace()]
    wanted = "".join(x for _, x in letters)
    starts = [m.start() for m in re.finditer(f"(?={re.escape(wanted)})", decoded.text) if wanted]
    if starts:
        # Instructions come before the prompt, and may have the same words.
        start = max(
            starts, key=lambda n: (_is_edge(decoded, n) + _is_edge(decoded, n + len(wanted)), n)
        )
        runs = [difflib.Match(0, start, len(wanted))]
    elif not (runs := _fuzzy_matches(wanted, decoded.text)):
        return None
    tokens: dict[int, Span] = {}
    for run in runs:
        for n in range(run.size):
            place = letters[run.a + n][0]
            for token in decoded.tokens[run.b + n]:
                tokens[token] = Span(tokens[token].start if token in tokens else place, place + 1)
    score = (sum(run.size for run in runs), len(starts))
    return Found(tokens, score, is_cut=runs[-1].a + runs[-1].size < len(wanted))


def _is_edge(decoded: DecodedText, n: int) -> bool:
    return n in (0, len(decoded.text)) or decoded.tokens[n - 1] != decoded.tokens[n]


def _fuzzy_matches(wanted: str, text: str) -> list[difflib.Match]:
    """Return the longest chain of nearby matches of `wanted` in `text`, or [] if it is weak.

    The chain must start near the beginning of `wanted`.
    """
    wanted = wanted[: len(text)]
    chains: list[list[difflib.Match]] = []
    for run in difflib.SequenceMatcher(None, wanted, text, False).get_matching_blocks()[:-1]:
        last = chains[-1][-1] if chains else None
        if last and max(run.a - last.a, run.b - last.b) - last.size <= LONGEST_GAP:
            chains[-1].append(run)
        else:
            chains.append([run])
    chain = max(chains, key=lambda runs: sum(run.size for run in runs), default=[])
    while chain and chain[-1].size < 3:  # by chance, in what follows a prompt that was cut
        chain.pop()
    is_sound = any(run.size >= SHORTEST_RUN for run in chain) and chain[0].a <= LONGEST_GAP
    return chain if is_sound else []
