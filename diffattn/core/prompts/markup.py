"""The two grammars of prompt weights."""

import itertools
import re

from diffattn.core.prompts.words import MAX_WEIGHT, Marked, Span
from diffattn.errors import PromptError

# Each pattern, what it is, and what to do instead.
_UNSUPPORTED = [
    (r"<(?:lora|lyco|hypernet):[^<>]*>", "a LoRA tag", "Use --lora or load_lora_weights"),
    (r"\bBREAK\b", "a chunk break", "Remove it or write it in lower case"),
    (
        r"(?<!\\)\[(?=[^\[\]]*[^\W\d])[^\[\]]*:\s*[\d.]+\s*\]",
        "prompt scheduling",
        "Schedule a weight with `during=`",
    ),
    (r"(?<!\\)\[[^\[\]|]*\|[^\[\]]*\]", "prompt alternation", "Choose one of its words"),
]
_UNSUPPORTED_IN_A1111 = [(r"\bAND\b", "prompt composition", "Write it in lower case")]

# A colon between two whole numbers is a ratio or a time of day, as in (16:9).
_EXPLICIT = re.compile(
    r"\\(?P<escaped>[()])|(?P<open>\()|(?P<close>\))"
    r"|(?!(?<=\d):\d+\)):\s*(?P<weight>[+-]?(?:[\d.]+|nan|inf))\s*\)|(?P<text>.)",
    re.DOTALL,
)
_A1111 = re.compile(
    r"\\(?P<escaped>[()\[\]\\]?)|(?P<open>[(\[])|(?P<close>[)\]])"
    r"|:\s*(?P<weight>[+-]?[\d.]+)\s*\)|(?P<text>.)",
    re.DOTALL,
)
_A1111_FACTORS = {"(": 1.1, "[": 1 / 1.1}


class _Weighted:
    """Characters with a weight each."""

    def __init__(self) -> None:
        self.characters: list[str] = []
        self.weights: list[float] = []

    def add(self, text: str) -> None:
        self.characters += text
        self.weights += [1.0] * len(text)

    def multiply(self, start: int, factor: float) -> None:
        self.weights[start:] = [weight * factor for weight in self.weights[start:]]

    def marked(self) -> Marked:
        text, spans = "", []
        pairs = (pair for pair in zip(self.characters, self.weights, strict=True) if pair[0])
        for weight, group in itertools.groupby(pairs, key=lambda pair: pair[1]):
            run = "".join(character for character, _ in group)
            if not weight <= MAX_WEIGHT:
                raise PromptError(
                    f"The weight of {run!r} comes to {weight:g}. The most is {MAX_WEIGHT:g}."
                )
            if weight != 1 and run.strip():
                spans.append(Span(len(text), len(text) + len(run), weight))
            text += run
        return Marked(text, tuple(spans))


def parse_explicit(prompt: str) -> Marked:
    """Read (text:weight). Nested weights multiply, and every other bracket is ordinary text."""
    _refuse(prompt, _UNSUPPORTED)
    result = _Weighted()
    opened: list[int] = []
    for token in _EXPLICIT.finditer(prompt):
        if token["weight"] and opened:
            start = opened.pop()
            result.characters[start] = ""  # its bracket was markup after all
            result.multiply(start, _weight(token["weight"]))
            continue
        if token["open"]:
            opened.append(len(result.characters))
        elif token["close"] and opened:
            opened.pop()
        result.add(token["escaped"] or token[0])
    return result.marked()


def parse_a1111(prompt: str) -> Marked:
    """Read AUTOMATIC1111's brackets. One that is never closed reaches to the end."""
    _refuse(prompt, _UNSUPPORTED + _UNSUPPORTED_IN_A1111)
    result = _Weighted()
    opened: dict[str, list[int]] = {"(": [], "[": []}
    for token in _A1111.finditer(prompt):
        opener = "[" if token["close"] == "]" else "("
        if token["open"]:
            opened[token[0]].append(len(result.characters))
        elif (token["close"] or token["weight"]) and opened[opener]:
            factor = _weight(token["weight"]) if token["weight"] else _A1111_FACTORS[opener]
            result.multiply(opened[opener].pop(), factor)
        else:
            result.add(token[0] if token["escaped"] is None else token["escaped"])
    for opener, starts in opened.items():
        for start in starts:
            result.multiply(start, _A1111_FACTORS[opener])
    return result.marked()


def _weight(text: str) -> float:
    try:
        if 0 <= float(text) <= MAX_WEIGHT:
            return float(text)
    except ValueError:
        pass
    raise PromptError(
        f"{text!r} in the prompt is no usable weight. Give a number of 0 or more, as in (cat:1.4)."
    )


def _refuse(prompt: str, unsupported: list[tuple[str, str, str]]) -> None:
    for pattern, what, remedy in unsupported:
        if found := re.search(pattern, prompt):
            raise PromptError(
                f"{found[0]!r} is {what}, which is not supported. {remedy}, or turn emphasis off "
                "to keep it as text."
            )
