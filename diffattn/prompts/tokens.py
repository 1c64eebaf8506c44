"""Which characters of a prompt each token stands for."""

import difflib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from diffattn.errors import ModelError
from diffattn.families.streams import Branch, Request, Stream
from diffattn.prompts.chunking import ChunkingTokenizer
from diffattn.prompts.words import EveryWord, Mark, Marked, Span, occurrences

Phrase = str | Mark | EveryWord
PLACEHOLDER = "zqxjk"  # survives every cleaning, and is in no template


class TokenIds(NamedTuple):
    """Holds one row of token ids, as a text encoder received it."""

    ids: list[int]
    padding: int  # on the left


@dataclass(frozen=True)
class TokenizedPrompt:
    """Says which characters of the prompt each token stands for, in one text encoder."""

    prompt: Marked
    tokens: dict[int, Span]  # by position in the model's text: the characters that it stands for
    start: int  # the position of the encoder's first token
    limit: int  # how many tokens it has
    channels: slice  # of the embeddings, where two encoders share their positions
    is_cut: bool
    unknown: frozenset[int]  # the positions of characters that its vocabulary lacks
    window: int | None = None  # the tokens of each chunk, where it is read in chunks

    @property
    def rows(self) -> range:
        """Return the positions of all the encoder's tokens, padding included."""
        return range(self.start, self.start + self.limit)

    def positions(self, target: Phrase) -> set[int]:
        return {
            position
            for place in occurrences(target, self.prompt)
            for position, token in self.tokens.items()
            if token.start < place.stop and place.start < token.stop
        }


class EncoderPlacement(NamedTuple):
    """Says where one text encoder's output lies in the denoiser's text."""

    stream: Stream
    start: int
    channels: slice


def tokenize(
    prompt: Marked,
    encoder: EncoderPlacement,
    request: Request,
    branch: Branch,
    received: Sequence[TokenIds],
) -> TokenizedPrompt:
    """Return which characters each token covers. Raise if no `received` ids match the prompt."""
    stream, start, channels = encoder
    text = prepared(prompt.text, stream, request, branch)
    before, _, after = stream.prepare(PLACEHOLDER, request, branch).partition(PLACEHOLDER)
    own = range(len(before), len(text) - len(after))
    origins = _origins(prompt.text, text[own.start : own.stop])

    row, offsets = _row_of(text, stream, request, received)
    window = stream.window(len(row.ids), request)
    tokens, unknown, reached = {}, set(), 0
    tokenizer = getattr(request.pipe, stream.tokenizer)
    unknown_id = getattr(tokenizer, "unk_token_id", None)
    is_chunked = isinstance(tokenizer, ChunkingTokenizer)
    for index, (first, stop) in enumerate(offsets, 0 if stream.drops_padding else row.padding):
        first, stop = max(first, own.start), min(stop, own.stop)
        if stop > first and index in window:
            # A token's leading space belongs to the word that follows.
            first = min(len(text) - len(text[first:].lstrip()), own.stop - 1)
            covered = origins[first - own.start : max(first + 1, stop) - own.start]
            tokens[start + index - window.start] = Span(covered[0].start, covered[-1].stop)
            if row.ids[index + row.padding * stream.drops_padding] == unknown_id:
                unknown.add(start + index - window.start)
            reached = stop
    is_cut = bool(text[reached : own.stop].strip())
    found = (prompt, tokens, start, len(window), channels, is_cut, frozenset(unknown))
    return TokenizedPrompt(*found, tokenizer.model_max_length if is_chunked else None)


def prepared(text: str, stream: Stream, request: Request, branch: Branch) -> str:
    """Return the text as the pipeline hands it to this stream's tokenizer."""
    text = stream.prepare(text, request, branch)
    if hasattr(request.pipe, "maybe_convert_prompt"):  # textual inversion adds tokens
        text = request.pipe.maybe_convert_prompt(text, getattr(request.pipe, stream.tokenizer))
    return text


def _row_of(
    text: str, stream: Stream, request: Request, received: Sequence[TokenIds]
) -> tuple[TokenIds, list[tuple[int, int]]]:
    """Return the `received` token ids that encode this text, and each token's character span."""
    tokenizer = getattr(request.pipe, stream.tokenizer)
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a multimodal processor holds one

    def encodings(length: int) -> Iterator[dict[str, list]]:
        for specials in (True, False):  # a chat template may bring its own
            options = {"add_special_tokens": specials, "return_offsets_mapping": True}
            yield tokenizer(text, truncation=True, max_length=length, **options)

    # Only fast tokenizers give offsets. Longest first, since another, shorter prompt may look
    # like this one cut off.
    lengths = {len(row.ids) for row in received if getattr(tokenizer, "is_fast", False)}
    for length in sorted(lengths, reverse=True):
        for encoded in encodings(length):
            ids = encoded["input_ids"]
            for row in received:
                if len(row.ids) == length and row.ids[row.padding :][: len(ids)] == ids:
                    return row, encoded["offset_mapping"]
    raise ModelError(
        f"Cannot tell where words lie: {type(request.pipe).__name__} does not encode its prompt "
        "as the stock pipeline of its family does. Name words by their token positions."
    )


def _origins(original: str, changed: str) -> list[Span]:
    """Return, for each character of `changed`, the characters of `original` that it came from."""
    a, b = ([character.lower() for character in text] for text in (original, changed))
    if a == b:
        return [Span(i, i + 1) for i in range(len(changed))]
    origins = []
    for action, i, i_stop, j, j_stop in difflib.SequenceMatcher(None, a, b, False).get_opcodes():
        if action == "equal":
            origins += [Span(n, n + 1) for n in range(i, i_stop)]
        elif action == "insert":  # it continues the word before it
            end = len(original[:i].rstrip())
            origins += [Span(end - 1, end)] * (j_stop - j)
        else:
            origins += [Span(i, i_stop)] * (j_stop - j)
    return origins
