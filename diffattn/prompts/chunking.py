"""Long prompts for CLIP, cut into chunks as AUTOMATIC1111 cuts them.

The pipeline's tokenizers give all chunks as one long row, and its CLIP encoders read that a chunk
at a time. Everything else stays the pipeline's own, such as `clip_skip`, LoRAs and embeddings.
"""

import contextlib
import contextvars
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from diffattn.compat import uncompiled
from diffattn.errors import PromptError
from diffattn.families.base import Family
from diffattn.families.streams import Stream
from diffattn.hooks import after_forward, before_forward
from diffattn.prompts.words import Marked
from diffattn.protocols import Pipeline

BREAK = re.compile(r"\bBREAK\b")
# White space to every tokenizer, and as long as the word, so that the weights keep their places.
SEPARATOR = "  \u2029  "
BACKTRACK = 20  # tokens, within which a full chunk rather ends at a comma
MOST_CHUNKS = 64
MOST_CHARACTERS = 100_000
_IS_CUTTING = contextvars.ContextVar("is_cutting", default=False)


class Token(NamedTuple):
    id: int
    start: int  # in the text
    stop: int


@contextlib.contextmanager
def cutting(is_on: bool = True) -> Iterator[None]:
    """Turn off the chunking of long prompts within this context, unless `is_on` is False.

    CLIP then truncates them as usual, and reads BREAK as an ordinary word.
    """
    token = _IS_CUTTING.set(is_on or _IS_CUTTING.get())
    try:
        yield
    finally:
        _IS_CUTTING.reset(token)


def clip_streams(pipe: Pipeline, family: Family) -> list[Stream]:
    """Return a Stream for each CLIP encoder whose token embeddings reach attention."""
    streams = (each for segment in family.text for each in segment if not family.is_guess)
    return list(dict.fromkeys(x for x in streams if _is_clip(getattr(pipe, x.encoder, None))))


def has_clip(pipe: Pipeline) -> bool:
    """Return whether one of the pipeline's text encoders is CLIP."""
    return any(map(_is_clip, vars(pipe).values()))


def _is_clip(component: Any) -> bool:
    return any(
        cls.__name__.startswith("CLIPTextModel") for cls in type(uncompiled(component)).__mro__
    )


class Chunking:
    """Makes a pipeline's CLIP encoders read long prompts in chunks, for one call."""

    def __init__(self, pipe: Pipeline, family: Family, is_on: bool) -> None:
        self._pipe, self._is_on = pipe, is_on and not _IS_CUTTING.get()
        self.streams = clip_streams(pipe, family) if self._is_on else []

    def read(self, prompt: Marked) -> Marked:
        """Return the prompt with BREAK as a chunk boundary or spaces, if the model has CLIP."""
        if not (self._is_on and BREAK.search(prompt.text)):
            return prompt
        if self.streams:
            return with_breaks(prompt)
        if not has_clip(self._pipe):
            raise PromptError(
                "BREAK starts a new chunk for CLIP, and this model has none. Remove it. If it is a "
                "word of the prompt, turn `chunks` off."
            )
        return prompt.changed(text=BREAK.sub(" " * len("BREAK"), prompt.text))  # CLIP only pools

    def install(self, undo: contextlib.ExitStack, least: Callable[[], int]) -> None:
        """Patch the CLIP tokenizers and encoders to read prompts in chunks, until `undo` closes.

        Every prompt is padded to at least `least()` chunks.
        """
        components, least = vars(self._pipe), functools.cache(least)
        folded = set()
        for stream in self.streams:
            tokenizer, encoder = components[stream.tokenizer], components[stream.encoder]
            undo.callback(components.update, {stream.tokenizer: tokenizer})
            components[stream.tokenizer] = ChunkingTokenizer(tokenizer, least)
            if encoder not in folded:
                folded.add(encoder)
                batcher = _ChunkBatcher(tokenizer.model_max_length)
                undo.enter_context(before_forward(encoder, batcher.fold))
                undo.enter_context(after_forward(encoder, batcher.unfold))


class ChunkingTokenizer:
    """Wraps a CLIP tokenizer to split a long text into several chunks, not cut it off."""

    def __init__(self, stock: Any, least: Callable[[], int]) -> None:
        self.stock, self._least = stock, least

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("stock"), name)

    def tokenize(self, text: str, **options: Any) -> list[str]:
        """Return the text's tokens, without the stock warning that a long text will fail."""
        return self.stock.tokenize(text, **{"verbose": False} | options)

    def __len__(self) -> int:
        return len(self.stock)

    def __call__(self, text: Any, **options: Any) -> Any:
        from transformers import BatchEncoding

        window, length = self.stock.model_max_length, options.get("max_length")
        if not (options.get("truncation") and length) or length % window:
            return self.stock(text, **{"verbose": False} | options)
        texts = [text] if isinstance(text, str) else text
        least = self._least()  # first, since its errors say which prompt is too long
        cut = [chunked(self.stock, each) for each in texts]
        count = max(least, length // window, *map(len, cut))
        if count == 1:
            return self.stock(text, **options)
        rows = [self._row(each + [[]] * (count - len(each))) for each in cut]
        names = ["input_ids", "attention_mask"]
        names += ["offset_mapping"] if options.get("return_offsets_mapping") else []
        data: dict[str, Any] = {
            name: [[token[n] for token in row] for row in rows] for n, name in enumerate(names)
        }
        if isinstance(text, str) and not options.get("return_tensors"):
            data = {name: column[0] for name, column in data.items()}
        return BatchEncoding(data, tensor_type=options.get("return_tensors"))

    def _row(self, cut: list[list[Token]]) -> list[tuple[int, int, tuple[int, int]]]:
        """Return the id, the attention mask and the character offsets of each token, padded."""
        stock, row = self.stock, []
        for chunk in cut:
            row += [(stock.bos_token_id, 1, (0, 0))]
            row += [(token.id, 1, (token.start, token.stop)) for token in chunk]
            row += [(stock.eos_token_id, 1, (0, 0))]
            row += [(stock.pad_token_id, 0, (0, 0))] * (stock.model_max_length - 2 - len(chunk))
        return row


class _ChunkBatcher:
    """Turns chunks into rows of the encoder's batch, and joins their outputs again."""

    def __init__(self, window: int) -> None:
        self._window, self._count = window, 1

    def fold(self, encoder: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        ids = args[0] if args else kwargs.get("input_ids")
        count, rest = (1, 0) if ids is None else divmod(ids.shape[-1], self._window)
        self._count = 1 if rest else count
        if self._count == 1:
            return None

        def folded(x: Any) -> Any:
            is_tokens = isinstance(x, Tensor) and x.shape == ids.shape
            return x.reshape(-1, self._window) if is_tokens else x

        return tuple(map(folded, args)), {name: folded(x) for name, x in kwargs.items()}

    def unfold(self, args: Any, kwargs: Any, output: Any) -> Any:
        if self._count == 1:
            return None
        if isinstance(output, tuple):
            return self._joined(output)
        return type(output)(**{name: self._joined(x) for name, x in output.items()})

    def _joined(self, x: Any) -> Any:
        if isinstance(x, tuple):
            return tuple(map(self._joined, x))
        if x.ndim == 2:  # the pooled vector is the first chunk's
            return x[:: self._count]
        return x.unflatten(0, (-1, self._count)).flatten(1, 2) if x.ndim == 3 else x


def with_breaks(prompt: Marked) -> Marked:
    """Return the prompt with each BREAK as white space at which `chunked` starts a new chunk."""
    return prompt.changed(text=BREAK.sub(SEPARATOR, prompt.text))


def chunked(tokenizer: Any, text: str) -> list[list[Token]]:
    """Return the text's tokens in chunks, each with room left for a start and an end token."""
    if len(text) > MOST_CHARACTERS:
        raise _too_long(f"{len(text):,} characters", f"{MOST_CHARACTERS:,}")
    room, chunks, start = tokenizer.model_max_length - 2, list[list[Token]](), 0
    for part in text.split(SEPARATOR):
        read = tokenizer(part, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        pairs = zip(read["input_ids"], read["offset_mapping"], strict=True)
        chunks.append([])
        for token in (Token(n, start + first, start + stop) for n, (first, stop) in pairs):
            if len(last := chunks[-1]) == room:
                recent = range(max(0, room - BACKTRACK), room)
                commas = [n + 1 for n in recent if _is_comma(last[n], text)]
                end = room if _is_comma(token, text) else max(commas, default=room)
                chunks[-1:] = last[:end], last[end:]
            chunks[-1].append(token)
        start += len(part) + len(SEPARATOR)
        if len(chunks) > MOST_CHUNKS:
            raise _too_long(f"over {MOST_CHUNKS} chunks of {room} tokens", str(MOST_CHUNKS))
    return chunks if chunks[-1] or len(chunks) == 1 else chunks[:-1]


def _is_comma(token: Token, text: str) -> bool:
    return text[token.start : token.stop].strip() == ","


def _too_long(size: str, limit: str) -> PromptError:
    return PromptError(f"The prompt has {size}, and the limit is {limit}. Shorten it.")
