"""A batch's jobs, and the names by which a later run recognises their outputs."""

import functools
import hashlib
import json
from collections import defaultdict
from typing import Any, NamedTuple

from diffattn.jobs.outputs import naming
from diffattn.recipe.model import Recipe

_NOT_PRINTED = {"prompt", "negative", "seed", "version", "tuned"}
_NOT_CHOSEN = {*_NOT_PRINTED, "processors", "workflow", "strict"}
_json = json.JSONEncoder(default=str, separators=(",", ":")).encode


class Setup:
    """A recipe without its prompts and seed, which is validated once and shared by many rows."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        # Without defaults, so that a setting added by a later version renames no output.
        stack = ",".join(
            type(each).__name__ + each.model_dump_json(exclude_defaults=True)
            for each in filter(None, (*recipe.processors, recipe.workflow))
        )
        chosen = recipe.model_dump_json(exclude=_NOT_CHOSEN, exclude_defaults=True)
        # A hash to go on from, since a recipe with pictures in it is too long to keep as text.
        self.identity = hashlib.sha256(f"{chosen}[{stack}]".encode())
        self.words = [
            (index, word, getattr(processor, "branch", "positive"))
            for index, processor in enumerate(recipe.processors)
            for word in processor.required_words()
            # A workflow may add text of its own to the prompt.
            if isinstance(word, str) and not recipe.workflow
        ]

    @property
    def json(self) -> str:
        return _as_json(self)


@functools.lru_cache(maxsize=64)
def _as_json(setup: Setup) -> str:
    text = setup.recipe.model_dump_json(exclude=_NOT_PRINTED, exclude_none=True)
    return text if text.isascii() else _json(json.loads(text))  # which any console can show


class Job(NamedTuple):
    """One output that a batch is to make."""

    name: str  # the same wherever its row stands; usually its output's, without the suffix
    prompt: str
    negative: str | None
    seed: int
    setup: Setup
    metadata: dict[str, Any]
    place: str
    filename: str | None = None  # that the row asks for

    @property
    def recipe(self) -> Recipe:
        return self.setup.recipe.changed(prompt=self.prompt, negative=self.negative, seed=self.seed)

    def as_json(self) -> str:
        """Return the job as a line of JSON, reusing the text of its setup for speed."""
        negative = "" if self.negative is None else f'"negative":{_json(self.negative)},'
        filename = f'"filename":{_json(self.filename)},' if self.filename else ""
        metadata = _json(self.metadata) if self.metadata else "{}"
        return (
            f'{{"prompt":{_json(self.prompt)},{negative}"seed":{self.seed},'
            f'{self.setup.json[1:-1]},{filename}"name":{_json(self.name)},"metadata":{metadata}}}'
        )


class Names:
    """Gives each job a name and a seed. A repeated row gets a new seed, unless it states one."""

    def __init__(self) -> None:
        self._repeats: defaultdict[object, int] = defaultdict(int)

    def take(
        self,
        setup: Setup,
        prompt: str,
        negative: str | None,
        seed: int | None,
        filename: str | None,
    ) -> tuple[str, int]:
        """Return the name and the seed of the next job with these settings."""
        same = setup.identity.copy()
        same.update(f"{negative!a}{prompt!a}".encode())
        key = same.digest()
        if seed is None:
            number = self._count((key, None))
            seed = int(hashlib.sha256(f"{prompt}\n{number}".encode()).hexdigest()[:8], 16)
        repeat = self._count((key, seed, filename))
        same.update(f"{seed} {repeat}{f' {filename!a}' if filename else ''}".encode())
        return f"{naming.slug(prompt)}-{seed}-{same.hexdigest()[:12]}", seed

    def _count(self, key: object) -> int:
        self._repeats[key] += 1
        return self._repeats[key]
