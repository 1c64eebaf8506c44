"""Which token of the source prompt each token of the target takes its attention from."""

import difflib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from diffattn.prompts.tokens import TokenizedPrompt


def alignment(
    source: Sequence[TokenizedPrompt],
    target: Sequence[TokenizedPrompt],
    length: int,
    replaces: bool,
) -> Tensor:
    """M (source positions, target positions). A column of zeros is a token that keeps its own."""
    matrix = torch.zeros(length, length)
    for old, new in zip(source, target, strict=True):
        for i, j, share in _links(old, new, replaces):
            if i in old.rows and j in new.rows and max(i, j) < length:
                matrix[i, j] = share
    return matrix


def _links(
    old: TokenizedPrompt, new: TokenizedPrompt, replaces: bool
) -> Iterator[tuple[int, int, float]]:
    a, b = sorted(old.tokens), sorted(new.tokens)
    if not (a and b):
        return
    for n in range(1, old.limit):  # start, end, template and padding move with the words
        yield a[0] - n, b[0] - n, 1.0
        yield a[-1] + n, b[-1] + n, 1.0
    matcher = difflib.SequenceMatcher(None, _pieces(old), _pieces(new), autojunk=False)
    for action, i, i_stop, j, j_stop in matcher.get_opcodes():
        gone, come = a[i:i_stop], b[j:j_stop]
        if action != "equal" and not replaces:
            continue
        if len(gone) == len(come):
            yield from ((x, y, 1.0) for x, y in zip(gone, come, strict=True))
        else:
            yield from ((x, y, 1 / len(come)) for x in gone for y in come)


def _pieces(encoding: TokenizedPrompt) -> list[str]:
    text = encoding.prompt.text
    return [text[span.start : span.stop].lower() for _, span in sorted(encoding.tokens.items())]
