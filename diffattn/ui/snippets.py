"""A recipe as Python and as a command."""

import json
import re
import shlex
from typing import Any

import diffattn
from diffattn.extend import Settings
from diffattn.images.pictures import INLINE
from diffattn.recipe import catalogue, features, plugins
from diffattn.recipe.model import Recipe

# A drawn mask is shorter, and a photograph would not fit on a command line.
_LONG_PICTURE = re.compile(re.escape(INLINE) + r"[\w+/=]{20000,}")


def _chosen(recipe: Recipe) -> dict[str, Any]:
    """The settings that differ from a recipe's defaults, and always the model."""
    settings: dict[str, Any] = {"prompt": recipe.prompt, "model": recipe.model}
    apart = {"processors", "workflow", "loras"}
    settings |= recipe.model_dump(exclude_defaults=True, exclude=apart)
    if recipe.loras:
        settings["loras"] = [*map(str, recipe.loras)]
    settings |= {x: str(getattr(recipe, x)) for x in ("control", "reference") if x in settings}
    return settings


def long_pictures(recipe: Recipe) -> dict[str, str]:
    """The name of the file that each becomes."""
    found = dict.fromkeys(_LONG_PICTURE.findall(recipe.model_dump_json()))
    return {text: f"upload-{number}.png" for number, text in enumerate(found, 1)}


def _with_files(text: str, recipe: Recipe) -> str:
    names = long_pictures(recipe)
    text = _LONG_PICTURE.sub(lambda match: names[match[0]], text)
    return f"# It needs {', '.join(names.values())}.\n{text}" if names else text


def as_python(recipe: Recipe) -> str:
    homes: dict[str, set[str]] = {"diffattn": {"Recipe"}}
    for cls in map(type, recipe.methods):
        home = "diffattn" if getattr(diffattn, cls.__name__, None) is cls else cls.__module__
        homes.setdefault(home, set()).add(cls.__name__)
    lines = [f"from {home} import {', '.join(sorted(homes[home]))}" for home in sorted(homes)]
    lines += ["", "recipe = Recipe(", *(f"    {k}={v!r}," for k, v in _chosen(recipe).items())]
    if recipe.workflow:
        lines.append(f"    workflow={_call(recipe.workflow)},")
    if recipe.processors:
        calls = [f"        {_call(each)}," for each in recipe.processors]
        lines += ["    processors=[", *calls, "    ],"]
    lines += [")", "result = recipe.run()", "print(result.save())", ""]
    return _with_files("\n".join(lines), recipe)


def _call(method: Settings) -> str:
    settings = method.model_dump(mode="json", exclude_defaults=True)
    names = [name for name in catalogue.setting_names(type(method)) if name in settings]
    return f"{type(method).__name__}({', '.join(f'{n}={settings[n]!r}' for n in names)})"


def as_command(recipe: Recipe) -> str:
    """For a POSIX shell."""
    settings = _chosen(recipe)
    prompt = settings.pop("prompt")
    switches = [name for name, value in settings.items() if value is False]
    options = [f"--no-{name.replace('_', '-')}" for name in switches if not settings.pop(name)]
    for name, source in settings.pop("parts", {}).items():
        options += ["--part", f"{name}={source}"]
    for name, value in settings.pop("args", {}).items():
        is_bare = isinstance(value, str) and features.value_of(value.strip()) == value
        options += ["--arg", f"{name}={value if is_bare else json.dumps(value)}"]
    for name in ("lora", "embedding"):
        options += [word for each in settings.pop(f"{name}s", ()) for word in (f"--{name}", each)]
    for name, value in settings.items():
        text = "x".join(map(str, value)) if name == "size" else str(value)
        options += [f"--{name.replace('_', '-')}", text]
    for module in sorted({type(each).__module__ for each in recipe.methods} & {*plugins.LOADED}):
        options += ["--plugin", plugins.LOADED[module].name]
    for method in recipe.methods:
        options += [
            "--workflow" if method is recipe.workflow else "--use",
            catalogue.to_use(method),
        ]
    words = [*options, "--", prompt] if prompt.startswith("-") else [prompt, *options]
    return _with_files(shlex.join(["diffattn", "generate", *words]), recipe)
