"""Prompts that are longer than CLIP's window, cut into chunks as AUTOMATIC1111 cuts them."""

import re
from typing import Any, NamedTuple

from diffattn.errors import PromptError
from diffattn.prompts.words import Marked

BREAK = re.compile(r"\bBREAK\b")
# White space to every tokenizer, and as long as the word, so that the weights keep their places.
PARTING = "  \u2029  "
BACKTRACK = 20  # tokens, within which a full chunk rather ends at a comma
MOST_CHUNKS = 64
MOST_CHARACTERS = 100_000


class Token(NamedTuple):
    id: int
    start: int  # in the text
    stop: int


def with_breaks(prompt: Marked) -> Marked:
    """With each BREAK turned into white space at which `chunked` starts a new chunk."""
    return prompt.changed(text=BREAK.sub(PARTING, prompt.text))


def chunked(tokenizer: Any, text: str) -> list[list[Token]]:
    """One or more chunks, each with room left for a start and an end token."""
    if len(text) > MOST_CHARACTERS:
        raise _too_long(f"{len(text):,} characters", f"{MOST_CHARACTERS:,}")
    room, chunks, start = tokenizer.model_max_length - 2, list[list[Token]](), 0
    for part in text.split(PARTING):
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
        start += len(part) + len(PARTING)
        if len(chunks) > MOST_CHUNKS:
            raise _too_long(f"over {MOST_CHUNKS} chunks of {room} tokens", str(MOST_CHUNKS))
    return chunks if chunks[-1] or len(chunks) == 1 else chunks[:-1]


def _is_comma(token: Token, text: str) -> bool:
    return text[token.start : token.stop].strip() == ","


def _too_long(size: str, limit: str) -> PromptError:
    return PromptError(f"The prompt has {size}, and the limit is {limit}. Shorten it.")
