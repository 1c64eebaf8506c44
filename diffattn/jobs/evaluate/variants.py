"""Sorting a folder's outputs into rows and variants, and finding each one's baseline.

All of it follows from the stored recipes, so it holds for a folder that several batches filled.
"""

import contextlib
import dataclasses
import functools
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from diffattn.errors import SettingError
from diffattn.images.pictures import is_inline
from diffattn.jobs.outputs import naming
from diffattn.jobs.outputs.manifest import Line
from diffattn.jobs.plain import PLAIN, plain_of
from diffattn.processors.analysis.observer import Observer
from diffattn.recipe import input_files, registry
from diffattn.recipe.model import Recipe

_DEFAULTS = Recipe().model_dump(mode="json")
_LEFT_OUT = {"version", "prompt", "seed", "emphasis", "advised", "strict", "tuned"}
_CHANGED_IN_PLAIN = {"prompt", "negative", "emphasis", "args", "loras"}
_PICTURES = ("image", "mask", "control.image", "reference.image")
_LONGEST_LABEL = 100


@dataclasses.dataclass(slots=True, eq=False)
class Output:
    """One output of a batch, in little memory, since a folder may hold a million."""

    files: list[str]  # the picture or clip, and then any later scenes
    prompt: str
    text: str  # the prompt without its weights
    seed: int
    given: tuple[str, ...]  # its input pictures, and its workflow's further prompts
    settings: dict[str, Any]  # by names such as `steps` and `deleak.strength`
    is_plain: bool
    uses: list[str]  # its methods, as `--use` takes them
    notes: Line  # the manifest's `job`, `maps`, `metadata`, `seconds` and `batch_size`
    variant: str = ""
    baseline: "Output | None" = None


def outputs_of(lines: Iterable[Line]) -> list[Output]:
    """Return an Output for each manifest entry, with its variant's label and its baseline."""
    pairs, plain = [], {}
    digests: dict[str, dict[str, int]] = defaultdict(dict)
    shared: Any = functools.cache(dict)  # many outputs have the same settings
    for line in lines:
        names = {}
        for name, digest in line["inputs"].items():  # an input may have changed, and kept its name
            number = digests[name].setdefault(digest, len(digests[name]) + 1)
            names[name] = f"{name} ({number})" if number > 1 else name
        output, plain_settings = _described(line, names)
        output.settings = shared((*output.settings.items(),))
        key = (output.text, output.seed, input_files.short_digest(plain_settings))
        pairs.append((output, key))
        if output.is_plain:
            plain[key] = output
    outputs = [output for output, _ in pairs]
    swept = _swept(outputs)
    for output, key in pairs:
        output.variant = _label(output, swept)
        output.baseline = None if output.is_plain else plain.get(key)
    return outputs


def _described(line: Line, names: dict[str, str]) -> tuple[Output, dict[str, Any]]:
    """Return a manifest entry's Output, and the settings that its baseline must have.

    `names` has the name by which to show each input file.
    """
    stored = _DEFAULTS | line["recipe"] | line.get("same_as", {})
    methods = [_method(json.dumps(x)) for x in (stored["workflow"], *stored["processors"])]
    workflow, *stack = (method for method, _ in methods)
    # A plugin's method that is not loaded stays a dictionary, and counts as one that acts.
    known = Recipe(
        **{key: stored[key] for key in _CHANGED_IN_PLAIN},
        processors=[each for each in stack if not isinstance(each, dict)],
        workflow=None if isinstance(workflow, dict) else workflow,
    )
    plain = plain_of(known)

    def flattened(recipe: Recipe, stack: list[Any], cache: str | None) -> dict[str, Any]:
        settings = stored | recipe.model_dump(mode="json", include=_CHANGED_IN_PLAIN)
        settings |= {"cache": cache, "format": Path(line["file"]).suffix[1:]}
        settings["processors"] = [_dumped(x) for x in stack if not isinstance(x, Observer)]
        settings["workflow"] = _dumped(recipe.workflow or workflow)
        return _flattened(input_files.replaced(settings, lambda text, _: names.get(text, text)))

    own, of_plain = flattened(known, stack, stored["cache"]), flattened(plain, [], None)
    is_plain = own == of_plain
    if plugins := [shown for name, shown in names.items() if name.endswith(".py")]:
        own["plugins"] = as_text(plugins)
    given = [own[key] for key in _PICTURES if key in own]
    given += [as_text(getattr(plain.workflow, x)) for x in getattr(workflow, "prompts", ())]
    uses = [use for _, use in methods if use]
    files = [line["file"], *line.get("later", ())]
    notes = {key: line.get(key) for key in ("job", "maps", "metadata", "seconds", "batch_size")}
    text, seed = plain.prompt or "", line["seed"]
    return Output(
        files, line["prompt"], text, seed, (*given,), own, is_plain, uses, notes
    ), of_plain


@functools.lru_cache(maxsize=256)
def _method(text: str) -> tuple[Any, str]:
    """Build a method from its settings as JSON, and return it with its text for `--use`.

    If its class is unknown, those settings and its name are returned.
    """
    if (settings := json.loads(text)) is None:
        return None, ""
    with contextlib.suppress(SettingError):
        cls = registry.named(settings["name"], registry.all_classes(), "method")
        return (method := registry.build(settings, lambda _: cls)), registry.to_use(method)[:200]
    return settings, settings["name"]


def _dumped(method: Any) -> Any:
    return method if method is None or isinstance(method, dict) else registry.to_settings(method)


def _flattened(recipe: dict[str, Any]) -> dict[str, Any]:
    """Return a recipe's settings as numbers and texts, by the names of a prompt file's columns."""
    tables = {key: value for key, value in recipe.items() if key not in _LEFT_OUT}
    stack, workflow, taken = recipe["processors"], recipe["workflow"], {*tables}
    tables["processors"] = " + ".join(dict.fromkeys(each["name"] for each in stack))
    tables["workflow"] = workflow and workflow["name"]
    tables["size"] = recipe["size"] and "{}x{}".format(*recipe["size"])
    for method in filter(None, (workflow, *stack)):
        tables[naming.take(method["name"], taken)] = method | {"name": None}
    flat: dict[str, Any] = {}
    for key, value in tables.items():
        is_table = isinstance(value, dict)
        flat |= {f"{key}.{name}": x for name, x in value.items()} if is_table else {key: value}
    return {
        key: value if type(value) in (int, float) else as_text(value)
        for key, value in flat.items()
        if value not in (None, "", [])
    }


def as_text(value: Any) -> str:
    """Return a setting as it is typed on the command line, and an inline picture as its digest."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{as_text(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(as_text, value))}]"
    if is_inline(value):
        return f"picture {input_files.short_digest(value)}"
    return value if isinstance(value, str) else str(value).lower().removesuffix(".0")


def _methods(output: Output) -> str:
    names = [output.settings.get(key) for key in ("workflow", "processors")]
    return f"{PLAIN * output.is_plain} {' + '.join(filter(None, names))}".strip()


def _swept(outputs: Iterable[Output]) -> list[str]:
    """List the settings that take several values for one prompt and one set of methods."""
    swept, firsts = {"cache"}, dict[Any, dict[str, Any]]()
    for each in outputs:
        first = firsts.setdefault((each.text, each.given, _methods(each)), each.settings)
        swept |= {key for key, _ in first.items() ^ each.settings.items()}
    return sorted(swept)


def _label(output: Output, swept: Sequence[str]) -> str:
    methods, settings = _methods(output), output.settings
    own = f"{methods.lower()}."  # which goes without saying if there is one method
    values = [f"{x.removeprefix(own)}={as_text(settings[x])}" for x in swept if x in settings]
    if len(label := " ".join([methods, *values]).strip()) > _LONGEST_LABEL:
        return f"{label[: _LONGEST_LABEL - 10]}... {input_files.short_digest(label)[:6]}"
    return label


def by_variant(outputs: Iterable[Output]) -> dict[str, list[Output]]:
    """Group outputs by their variant's label, with each plain variant before those it serves."""
    groups: dict[str, list[Output]] = defaultdict(list)
    for each in outputs:
        groups[each.variant].append(each)
    places = {label: place for place, label in enumerate(groups)}
    kinds = [*dict.fromkeys(_methods(each[0]) for each in groups.values())]

    def place(label: str) -> tuple[int, bool, int]:
        first = groups[label][0]
        baseline = next((each.baseline.variant for each in groups[label] if each.baseline), label)
        return places[baseline], not first.is_plain, kinds.index(_methods(first))

    return {label: groups[label] for label in sorted(groups, key=place)}


def rows_of(outputs: Sequence[Output]) -> list[list[Output]]:
    """Group outputs by prompt, seed and input pictures. A row's last output has its prompt.

    A baseline is in every row that has an output of which it is the baseline.
    """
    baselines = {each.baseline for each in outputs}
    rows: dict[Any, dict[Output, None]] = defaultdict(dict)
    for each in (x for x in outputs if x not in baselines):
        rows[each.prompt, each.seed, each.given] |= dict.fromkeys([each.baseline or each, each])
    return [[*row] for row in rows.values()]
