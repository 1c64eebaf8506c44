"""Naming words, and finding them in text."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

# Text ("cat", "green apples", "cat#2" for the second one), or token positions.
Word = str | int | tuple[int, ...]
MAX_WEIGHT = 1e6
# What weights act on: attention, or the embeddings, in the way of that tool.
Weighting = Literal["attention", "a1111", "comfyui", "compel"]


@dataclass(frozen=True)
class Mark:
    """Holds a piece of text and the weight that the prompt's markup gave it."""

    text: str
    weight: float


class Span(NamedTuple):
    start: int
    stop: int
    weight: float = 1.0


class _Pair(NamedTuple):
    text: str
    spans: tuple[Span, ...] = ()


class Marked(_Pair):
    """Holds a prompt without its markup, and the spans that the markup gave a weight."""

    # These are no items, so that it unpacks as a pair.
    weighting: Weighting = "attention"
    is_for_clip: bool = False  # whether a model without CLIP's tokens weights attention instead
    at: Callable[[int, int], "Marked"] | None = None  # by step and steps, where it changes

    @property
    def weights_embeddings(self) -> bool:
        return bool(self.spans) and self.weighting != "attention"

    def changed(self, **changes: Any) -> "Marked":
        new = Marked(changes.pop("text", self.text), changes.pop("spans", self.spans))
        vars(new).update(vars(self) | changes)
        return new

    def mapped(self, change: Callable[["Marked"], "Marked"]) -> "Marked":
        """Return the result of `change` on this prompt, and on the prompt of each of its steps."""
        at = self.at
        return change(self).changed(at=at and (lambda step, steps: at(step, steps).mapped(change)))

    def marks(self) -> list[Mark]:
        return [Mark(self.text[span.start : span.stop].strip(), span.weight) for span in self.spans]


class EveryWord:
    """Stands for all tokens of the prompt's text, without start, end and padding tokens."""


EVERY_WORD = EveryWord()
Target = Word | Mark | EveryWord

# Chinese and Japanese have no spaces, so their characters do not prolong a word.
LETTER = r"[^\W\u3040-\u30ff\u3400-\u9fff]"


def occurrences(target: str | Mark | EveryWord, prompt: Marked) -> list[Span]:
    """Return where the target occurs in the prompt. Text matches whole words, in any case."""
    if isinstance(target, EveryWord):
        return [Span(0, len(prompt.text))]
    if isinstance(target, Mark):
        return [
            span for span, mark in zip(prompt.spans, prompt.marks(), strict=True) if mark == target
        ]
    found = _whole_words(target, prompt.text)
    if not found and (numbered := re.fullmatch(r"(.*\S)#([1-9]\d{0,5})", target)):
        return _whole_words(numbered[1], prompt.text)[int(numbered[2]) - 1 :][:1]
    return found


def _whole_words(phrase: str, text: str) -> list[Span]:
    phrase = phrase.strip()
    before = f"(?<!{LETTER})" if re.match(LETTER, phrase[0]) else ""
    after = f"(?!{LETTER})" if re.match(LETTER, phrase[-1]) else ""
    pattern = before + r"\s+".join(map(re.escape, phrase.split())) + after
    return [Span(*match.span()) for match in re.finditer(pattern, text, re.IGNORECASE)]
