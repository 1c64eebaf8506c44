"""Finding a prompt among token ids, whatever template it was set in."""

import difflib
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from diffattn.prompts.words import Span

SHORTEST_RUN = 8  # of characters, by which a prompt that was cleaned or cut is recognised
LONGEST_GAP = 8  # that cleaning or an unknown character leaves
LONGEST_CHARACTER = 4  # in tokens of one byte


class Spelling(NamedTuple):
    """What token ids spell, in lower case and without spaces."""

    text: str
    tokens: list[range]  # of each character


class Found(NamedTuple):
    tokens: dict[int, Span]  # by index among the ids: the prompt's characters
    score: tuple[int, int]  # how many characters were found, and how many times
    is_cut: bool


def spelling(ids: Sequence[int], tokenizer: Any) -> Spelling:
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
    return Spelling(text, tokens)


def find(prompt: str, spelt: Spelling) -> Found | None:
    letters = [(n, x) for n, each in enumerate(prompt) for x in each.lower() if not x.isspace()]
    wanted = "".join(x for _, x in letters)
    starts = [m.start() for m in re.finditer(f"(?={re.escape(wanted)})", spelt.text) if wanted]
    if starts:
        # Instructions come before the prompt, and may have the same words.
        start = max(
            starts, key=lambda n: (_is_edge(spelt, n) + _is_edge(spelt, n + len(wanted)), n)
        )
        runs = [difflib.Match(0, start, len(wanted))]
    elif not (runs := _altered(wanted, spelt.text)):
        return None
    tokens: dict[int, Span] = {}
    for run in runs:
        for n in range(run.size):
            place = letters[run.a + n][0]
            for token in spelt.tokens[run.b + n]:
                tokens[token] = Span(tokens[token].start if token in tokens else place, place + 1)
    score = (sum(run.size for run in runs), len(starts))
    return Found(tokens, score, is_cut=runs[-1].a + runs[-1].size < len(wanted))


def _is_edge(spelt: Spelling, n: int) -> bool:
    return n in (0, len(spelt.text)) or spelt.tokens[n - 1] != spelt.tokens[n]


def _altered(wanted: str, text: str) -> list[difflib.Match]:
    """The longest chain of close runs that they share, if it starts where the prompt does."""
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
