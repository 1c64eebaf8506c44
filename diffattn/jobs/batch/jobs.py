"""A batch's jobs and their names, by which any later version finds what was made."""

import functools
import hashlib
import json
from collections import defaultdict
from typing import Any, NamedTuple

from diffattn.core.vocabulary.settings import Settings, as_given
from diffattn.jobs.outputs import saving
from diffattn.jobs.recipe import Recipe

_NOT_PRINTED = {"prompt", "negative", "seed", "version", "tuned"}
# On for new recipes and off for stored ones. A name must not tell those apart; `inputs` do.
SWITCHES = [name for name, before in Recipe._added_later.items() if before is False]
_CHOSEN = Recipe.model_fields.keys() - {*_NOT_PRINTED, *SWITCHES, "processors", "workflow"}
# A column for any other setting was only metadata in the first release.
FIRST_SETTINGS = {
    *_NOT_PRINTED,
    *("model", "dtype", "loras", "embeddings", "image", "mask", "steps", "size", "width", "height"),
    *("frames", "fps", "guidance", "true_cfg", "emphasis", "processors", "workflow"),
}
_json = json.JSONEncoder(default=str, separators=(",", ":")).encode


class Setup:
    """All that a job's recipe holds but its prompts and seed. Validated once, for many rows."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.switches = {name: False for name in SWITCHES if not getattr(recipe, name)}
        self.identity = self._hashed(_CHOSEN)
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

    @functools.cached_property
    def first_identity(self) -> Any:
        return self._hashed(_CHOSEN & FIRST_SETTINGS)

    def _hashed(self, settings: set[str]) -> Any:
        """A hash to go on from, since a recipe with pictures in it is too long to keep as text."""
        # Without defaults, so that a setting added by a later version renames no output.
        stack = ",".join(
            type(each).__name__
            + each.model_dump_json(include=_named_settings(each), exclude_defaults=True)
            for each in filter(None, (*self.recipe.processors, self.recipe.workflow))
        )
        chosen = self.recipe.model_dump_json(include=settings, exclude_defaults=True)
        return hashlib.sha256(f"{chosen}[{stack}]".encode())


def _named_settings(method: Settings) -> set[str]:
    earlier = method._earlier_defaults
    return {key for key, x in as_given(method).items() if key not in earlier or x != earlier[key]}


@functools.lru_cache(maxsize=64)
def _as_json(setup: Setup) -> str:
    text = setup.recipe.model_dump_json(exclude=_NOT_PRINTED, exclude_none=True)
    return text if text.isascii() else _json(json.loads(text))  # which any console can show


class Job(NamedTuple):
    name: str  # the same wherever its row stands; usually its output's, without the suffix
    prompt: str
    negative: str | None
    seed: int
    setup: Setup
    metadata: dict[str, Any]
    place: str
    filename: str | None = None  # that the row asks for
    first_name: str | None = None  # that the first release gave it, where that may differ

    @property
    def recipe(self) -> Recipe:
        return self.setup.recipe.changed(prompt=self.prompt, negative=self.negative, seed=self.seed)

    def as_json(self) -> str:
        """Pieced together, since encoding a setup anew for each row would take the most time."""
        negative = "" if self.negative is None else f'"negative":{_json(self.negative)},'
        filename = f'"filename":{_json(self.filename)},' if self.filename else ""
        metadata = _json(self.metadata) if self.metadata else "{}"
        return (
            f'{{"prompt":{_json(self.prompt)},{negative}"seed":{self.seed},'
            f'{self.setup.json[1:-1]},{filename}"name":{_json(self.name)},"metadata":{metadata}}}'
        )


class Names:
    """A repeated row asks for another output: with a new seed, unless it names its seed."""

    def __init__(self, as_at_first: bool = False) -> None:
        self._as_at_first = as_at_first
        self._repeats: defaultdict[object, int] = defaultdict(int)

    def take(
        self, setup: Setup, prompt: str, negative: str | None, seed: int | None
    ) -> tuple[str, int]:
        """The next such job's name and seed."""
        same = (setup.first_identity if self._as_at_first else setup.identity).copy()
        same.update(f"{negative!a}{prompt!a}".encode())
        key = same.digest()
        if seed is None:
            number = self._count((key, None, *(() if self._as_at_first else setup.switches)))
            seed = int(hashlib.sha256(f"{prompt}\n{number}".encode()).hexdigest()[:8], 16)
        same.update(f"{seed} {self._count((key, seed))}".encode())
        return f"{saving.slug(prompt)}-{seed}-{same.hexdigest()[:12]}", seed

    def _count(self, key: object) -> int:
        self._repeats[key] += 1
        return self._repeats[key]
