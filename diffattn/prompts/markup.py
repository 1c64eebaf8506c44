"""The grammars of prompt weights. Each is read in one pass."""

import itertools
import re

from diffattn.errors import PromptError
from diffattn.prompts import schedules
from diffattn.prompts.screening import USE_A1111, Grammar, screened, unsupported
from diffattn.prompts.words import LETTER, MAX_WEIGHT, Marked, Span

_ESCAPED, _OTHER = r"\\(?P<escaped>[()])", r"(?P<text>.)"
_RATIO = r"(?<![\w.])\d++:\d++(?=\s*+\))"  # or a time of day, as in (16:9)
_PLAIN = r"[^\\()\[\]:\d]++"  # a run of text in which no markup can start
_ENDS_WORD = r"(?![\w+-])"
_EXPLICIT = re.compile(
    rf"{_ESCAPED}|(?P<open>\()|(?P<close>\))"
    rf"|{_RATIO}|:\s*(?P<weight>[+-]?(?:[\d.]+|nan|inf))\s*\)|{_PLAIN}|{_OTHER}",
    re.DOTALL,
)
_A1111 = re.compile(
    r"\\(?P<escaped>[()\[\]\\]?)|(?P<open>[(\[])|(?P<close>[)\]])"
    rf"|{_RATIO}|:\s*(?P<weight>[+-]?[\d.]+)\s*\)|{_PLAIN}|{_OTHER}",
    re.DOTALL,
)
_SIGNS = rf"(?:\++|-+){_ENDS_WORD}"
_COMPEL = re.compile(
    rf"{_ESCAPED}|(?P<open>\()|(?P<close>\))(?P<weight>{_SIGNS}|-?(?:\d*+\.)?\d++(?!\w))?"
    # One letter and its signs are a name, as in C++ and A-.
    rf"|(?P<word>\w++(?:['-]\w++)*+)(?:(?<=\w\w)(?P<signs>{_SIGNS}))?|{_OTHER}",
    re.DOTALL,
)
_A1111_FACTORS = {"(": 1.1, "[": 1 / 1.1}
_COMPEL_FACTORS = {"+": 1.1, "-": 0.9}


class _Brackets:
    """Nested brackets of one kind. What each multiplies by is known only when it closes."""

    def __init__(self) -> None:
        self._factors, self._parents, self.now = [1.0], [0], 0

    def open(self, factor: float = 1.0) -> None:
        self._factors.append(factor)
        self._parents.append(self.now)
        self.now = len(self._factors) - 1

    def close(self, factor: float | None = None) -> None:
        if factor is not None:
            self._factors[self.now] = factor
        self.now = self._parents[self.now]

    def weights(self) -> list[float]:
        """Inside each bracket, in the order in which they opened."""
        weights: list[float] = []
        for factor, parent in zip(self._factors, self._parents, strict=True):
            weights.append(factor * (weights[parent] if weights else 1))
        return weights


class _Weighted:
    """Pieces of text, each within some round and some square brackets."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self.brackets = {"(": _Brackets(), "[": _Brackets()}
        self._within: list[tuple[int, int]] = []

    def add(self, text: str) -> None:
        self.pieces.append(text)
        self._within.append((self.brackets["("].now, self.brackets["["].now))

    def marked(self) -> Marked:
        of_round, of_square = (each.weights() for each in self.brackets.values())
        weights = (of_round[a] * of_square[b] for a, b in self._within)
        pairs = (pair for pair in zip(self.pieces, weights, strict=True) if pair[0])
        runs: list[str] = []
        spans, length = [], 0
        for weight, group in itertools.groupby(pairs, key=lambda pair: pair[1]):
            run = "".join(piece for piece, _ in group)
            if not weight <= MAX_WEIGHT:
                raise PromptError(
                    f"The weight of {run!r} comes to {weight:g}. The most is {MAX_WEIGHT:g}."
                )
            # Text of two weights is tokenised apart in the tools that people come from.
            gap = " " * bool(runs and re.fullmatch(LETTER * 2, runs[-1][-1] + run[0]))
            length += len(gap) + len(run)
            runs.append(gap + run)
            if weight != 1 and run.strip():
                spans.append(Span(length - len(run), length, weight))
        return Marked("".join(runs), tuple(spans))


def parse(prompt: str, grammar: Grammar = "explicit") -> Marked:
    """The text without its markup, and its weights. With a schedule, those of the first step."""
    if grammar == "explicit" and "[" in prompt:
        _refuse_schedules(prompt)
    prompt = screened(prompt, grammar)
    weigh = {"explicit": _explicit, "a1111": _a1111, "compel": _compel}[grammar]
    if grammar != "a1111" or not (changes := schedules.changes_in(prompt)):
        return weigh(prompt)

    def at(step: int, steps: int) -> Marked:
        return weigh(schedules.text_at(prompt, changes, step, steps))

    return at(0, schedules.MANY_STEPS).changed(at=at)


def _refuse_schedules(prompt: str) -> None:
    if not (changes := schedules.changes_in(prompt)):
        return
    letters = [0, *itertools.accumulate(map(str.isalpha, prompt))]
    for (start, *_, end), when in changes:
        is_ratio = when is not None and letters[end] == letters[start]  # as in [4:3]
        if not is_ratio and prompt[start - 1 : start] != "\\":
            what = f"prompt {'alternation' if when is None else 'scheduling'}"
            raise unsupported(prompt, start, what, USE_A1111)


def _explicit(prompt: str) -> Marked:
    """(text:weight). Nested weights multiply, and every other bracket is ordinary text."""
    result, opened = _Weighted(), list[int]()
    brackets = result.brackets["("]
    for token in _EXPLICIT.finditer(prompt):
        if token["weight"] and opened:
            result.pieces[opened.pop()] = ""  # its bracket was markup after all
            brackets.close(_weight(token["weight"]))
            continue
        if token["open"]:
            opened.append(len(result.pieces))
            brackets.open()
        result.add(token["escaped"] or token[0])
        if token["close"] and opened:
            opened.pop()
            brackets.close()
    return result.marked()


def _a1111(prompt: str) -> Marked:
    """AUTOMATIC1111's brackets. One that is never closed reaches to the end."""
    result = _Weighted()
    for token in _A1111.finditer(prompt):
        brackets = result.brackets["[" if token[0] in "[]" else "("]
        if token["open"]:
            brackets.open(_A1111_FACTORS[token[0]])
        elif (token["close"] or token["weight"]) and brackets.now:
            brackets.close(_weight(token["weight"]) if token["weight"] else None)
        else:
            result.add(token[0] if token["escaped"] is None else token["escaped"])
    return result.marked()


def _compel(prompt: str) -> Marked:
    """word++ and (some words)1.3. Brackets only group, and one without its partner is text."""
    result, opened = _Weighted(), list[int]()
    brackets = result.brackets["("]
    for token in _COMPEL.finditer(prompt):
        if token["open"]:
            opened.append(len(result.pieces))
            brackets.open()
            result.add("(")
        elif token["close"] and opened:
            result.pieces[opened.pop()] = ""
            brackets.close(_suffix(token["weight"] or "1"))
        elif token["signs"]:
            brackets.open(_suffix(token["signs"]))
            result.add(token["word"])
            brackets.close()
        else:
            result.add(token["escaped"] or token[0])
    return result.marked()


def _suffix(text: str) -> float:
    if text.strip("+-"):
        return _weight(text)
    return _COMPEL_FACTORS[text[0]] ** min(len(text), 1000)  # far past MAX_WEIGHT, and finite


def _weight(text: str) -> float:
    try:
        if 0 <= float(text) <= MAX_WEIGHT:
            return float(text)
    except ValueError:
        pass
    raise PromptError(
        f"{text!r} in the prompt is no usable weight. Give a number of 0 or more, as in (cat:1.4)."
    )
