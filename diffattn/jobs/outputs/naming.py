"""Making safe, unique file names from prompts and words."""

import itertools
import re
from collections.abc import Iterator

from diffattn.recipe.model import Recipe

_WORDS = re.compile(r"\w+")


def slug(text: str) -> str:
    """Turn a prompt or a word into a short, safe part of a file name."""
    # File systems limit a name's bytes, not its characters.
    start = "-".join(_WORDS.findall(text[:200].lower())).encode()[:48]
    return start.decode(errors="ignore").strip("-") or "untitled"


def stem_of(recipe: Recipe) -> str:
    """Return the stem of an output for which its user names no file."""
    return f"{slug(recipe.prompt or '')}-{recipe.seed}"


def numbered(name: str) -> Iterator[str]:
    """Yield NAME, NAME-2, NAME-3 and so on."""
    return itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))


def take(text: str, taken: set[str]) -> str:
    """Return a file-safe name for `text` that is not in `taken`, and add it to `taken`.

    A name that is taken gets -2, -3 and so on.
    """
    taken.add(name := next(each for each in numbered(slug(text)) if each not in taken))
    return name
