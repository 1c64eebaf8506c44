"""Parsing a prompt's weights in three grammars, and AUTOMATIC1111's schedules, as [a:b:0.5]."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from diffattn.errors import PromptError
from diffattn.prompts.markup_checks import USE_A1111, Grammar, screened, unsupported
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
MANY_STEPS = 10**6  # stands for a number that is not yet known
_SCHEDULE_SIGN = re.compile(r"\\.|[\[\]():|]", re.DOTALL)
_WHEN = re.compile(r"\s*+(\d{1,9}\.?\d{0,20}|\.\d{1,20})\s*+")


class _Brackets:
    """Tracks nested brackets of one kind, whose factors are known only when they close."""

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
        """Return the weight inside each bracket, in the order in which they opened."""
        weights: list[float] = []
        for factor, parent in zip(self._factors, self._parents, strict=True):
            weights.append(factor * (weights[parent] if weights else 1))
        return weights


class _Weighted:
    """Collects pieces of text with the brackets around each, and computes their weights."""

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
    """Return the prompt's plain text and weighted spans; with a schedule, those of step 0."""
    if grammar == "explicit" and "[" in prompt:
        _refuse_schedules(prompt)
    prompt = screened(prompt, grammar)
    weigh = {"explicit": _explicit, "a1111": _a1111, "compel": _compel}[grammar]
    if grammar != "a1111" or not (changes := _changes_in(prompt)):
        return weigh(prompt)

    def at(step: int, steps: int) -> Marked:
        return weigh(_text_at(prompt, changes, step, steps))

    return at(0, MANY_STEPS).changed(at=at)


def _refuse_schedules(prompt: str) -> None:
    if not (changes := _changes_in(prompt)):
        return
    letters = [0, *itertools.accumulate(map(str.isalpha, prompt))]
    for (start, *_, end), when in changes:
        is_ratio = when is not None and letters[end] == letters[start]  # as in [4:3]
        if not is_ratio and prompt[start - 1 : start] != "\\":
            what = f"prompt {'alternation' if when is None else 'scheduling'}"
            raise unsupported(prompt, start, what, USE_A1111)


def _explicit(prompt: str) -> Marked:
    """Parse (text:weight). Nested weights multiply, and every other bracket is ordinary text."""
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
    """Parse AUTOMATIC1111's brackets. One that is never closed reaches to the end."""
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
    """Parse word++ and (some words)1.3. Brackets only group, and an unmatched one is text."""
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


class _Change(NamedTuple):
    """Describes one [from:to:when] or [a|b] in a prompt."""

    marks: list[int]  # the places of its brackets, and of the colons or bars between them
    when: str | None  # as written; None for alternation

    def part_at(self, step: int, steps: int) -> int | None:
        """Return which of the alternatives applies in a step, counted from 0, or None if none."""
        if self.when is None:
            return step % (len(self.marks) - 1)
        switch = int(float(self.when) * steps) if "." in self.when else int(self.when)
        after = len(self.marks) - 3
        return after if step >= switch else 0 if after else None


def _changes_in(prompt: str) -> list[_Change]:
    """Return every [from:to:when], [to:when] and [a|b] in the prompt."""
    changes, opened = [], list[list[int]]()
    for sign in _SCHEDULE_SIGN.finditer(prompt):
        inner = prompt[opened[-1][0]] if opened else None
        if sign[0] in ("[", "("):
            opened.append([sign.start()])
        elif sign[0] in (":", "|") and inner == "[":
            opened[-1].append(sign.start())
        elif (inner, sign[0]) == ("(", ")"):
            opened.pop()
        elif (inner, sign[0]) == ("[", "]"):
            marks = [*opened.pop(), sign.start()]
            between = {prompt[n] for n in marks[1:-1]}
            if between == {"|"}:
                changes.append(_Change(marks, None))
            elif between == {":"} and len(marks) < 5:
                when = _WHEN.fullmatch(prompt, marks[-2] + 1, marks[-1])
                changes += [_Change(marks, when[1])] if when else []
    return changes


def _text_at(prompt: str, changes: Sequence[_Change], step: int, steps: int) -> str:
    """Return the prompt's text in one step, with each [from:to:when] and [a|b] resolved."""
    cuts = [0] * (len(prompt) + 1)  # how many more begin at each place than end there
    for change in changes:
        marks, part = change.marks, change.part_at(step, steps)
        kept = (marks[-1],) * 2 if part is None else (marks[part] + 1, marks[part + 1])
        for start, stop in ((marks[0], kept[0]), (kept[1], marks[-1] + 1)):
            cuts[start] += 1
            cuts[stop] -= 1
    return "".join(x for x, cut in zip(prompt, itertools.accumulate(cuts), strict=False) if not cut)
