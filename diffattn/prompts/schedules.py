"""AUTOMATIC1111's prompts that change with the step: [from:to:when], [to:when] and [a|b]."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

MANY_STEPS = 10**6  # stands for a number that is not yet known

_SIGN = re.compile(r"\\.|[\[\]():|]", re.DOTALL)
_WHEN = re.compile(r"\s*+(\d{1,9}\.?\d{0,20}|\.\d{1,20})\s*+")


class Change(NamedTuple):
    marks: list[int]  # the places of its brackets, and of the colons or bars between them
    when: str | None  # as written; None for alternation

    def part_at(self, step: int, steps: int) -> int | None:
        """Which of the texts between its marks stands in a step, which counts from 0."""
        if self.when is None:
            return step % (len(self.marks) - 1)
        switch = int(float(self.when) * steps) if "." in self.when else int(self.when)
        after = len(self.marks) - 3
        return after if step >= switch else 0 if after else None


def changes_in(prompt: str) -> list[Change]:
    changes, opened = [], list[list[int]]()
    for sign in _SIGN.finditer(prompt):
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
                changes.append(Change(marks, None))
            elif between == {":"} and len(marks) < 5:
                when = _WHEN.fullmatch(prompt, marks[-2] + 1, marks[-1])
                changes += [Change(marks, when[1])] if when else []
    return changes


def text_at(prompt: str, changes: Sequence[Change], step: int, steps: int) -> str:
    cuts = [0] * (len(prompt) + 1)  # how many more begin at each place than end there
    for change in changes:
        marks, part = change.marks, change.part_at(step, steps)
        kept = (marks[-1],) * 2 if part is None else (marks[part] + 1, marks[part + 1])
        for start, stop in ((marks[0], kept[0]), (kept[1], marks[-1] + 1)):
            cuts[start] += 1
            cuts[stop] -= 1
    return "".join(x for x, cut in zip(prompt, itertools.accumulate(cuts), strict=False) if not cut)
