"""Writes a recipe as Python code or as a command, for the visitor to copy."""

import json
import re
import shlex
from typing import Any

import diffattn
from diffattn.extend import Settings
from diffattn.images.pictures import INLINE
from diffattn.recipe import diffusers_features, plugins, registry
from diffattn.recipe.model import OPTIONS, Recipe

# A drawn mask is shorter, and a photograph would not fit on a command line.
_LONG_PICTURE = re.compile(re.escape(INLINE) + r"[\w+/=]{20000,}")


def _chosen(recipe: Recipe) -> dict[str, Any]:
    """Return the settings that differ from the defaults, and always the prompt and the model."""
    settings: dict[str, Any] = {"prompt": recipe.prompt, "model": recipe.model}
    apart = {"processors", "workflow", "loras"}
    settings |= recipe.model_dump(exclude_defaults=True, exclude=apart)
    if recipe.loras:
        settings["loras"] = [*map(str, recipe.loras)]
    settings |= {x: str(getattr(recipe, x)) for x in ("control", "reference") if x in settings}
    return settings


def long_pictures(recipe: Recipe) -> dict[str, str]:
    """Return a file name for each inline picture that is too long for a command line."""
    found = dict.fromkeys(_LONG_PICTURE.findall(recipe.model_dump_json()))
    return {text: f"upload-{number}.png" for number, text in enumerate(found, 1)}


def _with_files(text: str, recipe: Recipe) -> str:
    names = long_pictures(recipe)
    text = _LONG_PICTURE.sub(lambda match: names[match[0]], text)
    return f"# It needs {', '.join(names.values())}.\n{text}" if names else text


def as_python(recipe: Recipe) -> str:
    """Return a Python program that runs the recipe."""
    imports: dict[str, set[str]] = {"diffattn": {"Recipe"}}
    for cls in map(type, recipe.methods):
        module = "diffattn" if getattr(diffattn, cls.__name__, None) is cls else cls.__module__
        imports.setdefault(module, set()).add(cls.__name__)
    lines = [
        f"from {module} import {', '.join(sorted(imports[module]))}" for module in sorted(imports)
    ]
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
    names = [name for name in registry.setting_names(type(method)) if name in settings]
    return f"{type(method).__name__}({', '.join(f'{n}={settings[n]!r}' for n in names)})"


def as_command(recipe: Recipe) -> str:
    """Return the `diffattn generate` command that runs the recipe, quoted for a POSIX shell."""
    settings = _chosen(recipe)
    prompt = settings.pop("prompt")
    options = [word for name, value in settings.items() for word in _flags(name, value)]
    for module in sorted({type(each).__module__ for each in recipe.methods} & {*plugins.LOADED}):
        options += ["--plugin", plugins.LOADED[module].name]
    for method in recipe.methods:
        flag = "--workflow" if method is recipe.workflow else "--use"
        options += [flag, registry.to_use(method)]
    words = [*options, "--", prompt] if prompt.startswith("-") else [prompt, *options]
    return _with_files(shlex.join(["diffattn", "generate", *words]), recipe)


def _flags(name: str, value: Any) -> list[str]:
    """Return the words of a command line that give a recipe's setting this value."""
    flag = OPTIONS[name].flag
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    if name == "args":
        value = {key: _argument_text(each) for key, each in value.items()}
    if isinstance(value, dict):
        value = [f"{key}={each}" for key, each in value.items()]
    elif OPTIONS[name].type != list[str]:
        value = ["x".join(map(str, value)) if name == "size" else str(value)]
    return [word for each in value for word in (f"--{flag}", each)]


def _argument_text(value: Any) -> str:
    is_bare = isinstance(value, str) and diffusers_features.value_of(value.strip()) == value
    return value if is_bare else json.dumps(value)
