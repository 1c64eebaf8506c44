"""Reading and writing recipes: as YAML, TOML or JSON files, and inside outputs."""

import contextlib
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from PIL import ExifTags, Image
from pydantic_core import to_json

from diffattn import files
from diffattn.errors import SettingError
from diffattn.extend import Settings
from diffattn.images.reading import our_limits
from diffattn.recipe import a1111, documents, large_pictures, limits, migrations, registry, stored
from diffattn.recipe.model import Recipe
from diffattn.recipe.text import read_text

PNG_KEY = "diffattn"
EXIF_KEY = ExifTags.Base.ImageDescription
PICTURE_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
PICTURE_SUFFIXES = tuple(PICTURE_FORMATS)
VIDEO_SUFFIXES = (".mp4", ".gif", ".webm")
RECIPE_SUFFIXES = (".yaml", ".yml", ".toml", ".json")


def sidecar(output: Path) -> Path:
    """Return the path of the JSON file that holds the recipe of a video or a large JPEG."""
    return output.with_name(f"{output.name}.json")


def check_recipe_path(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse a path for a recipe if it cannot be written, or if its file is something else."""
    if path.suffix.lower() not in RECIPE_SUFFIXES or path.is_dir():
        raise SettingError(f"Cannot save a recipe as {path}. Name a .yaml, .toml or .json file.")
    files.check_writable(path, inputs)
    held: Any = {}
    with contextlib.suppress(OSError, ValueError), warnings.catch_warnings(action="ignore"):
        held = _parse(path) or {}
    if not isinstance(held, dict) or held.keys() - {*Recipe.model_fields, stored.OUTPUT}:
        raise SettingError(f"Saving would replace {path}, which is no recipe. Name another file.")


def save(recipe: Recipe, path: Path) -> None:
    check_recipe_path(path)
    with files.staging(path.parent) as stage:
        files.commit(stage_text(as_text(recipe, path.suffix.lower()), path, stage))


def stage_text(text: str, path: Path, stage: Path) -> dict[Path, Path]:
    """Write a recipe's `text` into the temporary folder `stage`, to be moved to `path` later.

    Pictures too large to embed become files of their own. Returns {final path: temporary path}.
    """
    (file := stage / path.name).write_bytes(
        large_pictures.fitted(text, stage).encode("utf-8", "replace")
    )
    return large_pictures.to_commit(stage, path.parent) | {path: file}


def stored_text(record: dict[str, Any], suffix: str) -> str:
    """Turn an output's metadata, `record`, into the text of a recipe file with this suffix."""
    settings = dict(record)
    named = settings.pop(stored.OUTPUT)["inputs"]
    output = {stored.OUTPUT: {"inputs": named}} if named else {}
    return as_text(Recipe.from_settings(settings), suffix, **output)


def as_text(recipe: Recipe, suffix: str, **further: Any) -> str:
    """Return the text of a recipe file with this suffix, with `further` keys added."""
    if suffix == ".json":
        return to_json(recipe.model_dump(mode="json") | further, indent=2).decode() + "\n"
    settings = recipe.model_dump(mode="json", exclude_none=True) | further
    settings["processors"] = [*map(_without_nulls, recipe.processors)]
    if recipe.workflow:
        settings["workflow"] = _without_nulls(recipe.workflow)
    if suffix == ".toml":
        import tomlkit

        def inline(value: Any) -> Any:
            if isinstance(value, dict):
                (table := tomlkit.inline_table()).update({k: inline(x) for k, x in value.items()})
                return table
            return [*map(inline, value)] if isinstance(value, list) else value

        # A table with a header would move behind its neighbours, and their order can matter.
        for each in (settings["args"], settings.get("workflow", {}), *settings["processors"]):
            each.update({key: inline(value) for key, value in each.items()})
        return tomlkit.dumps(settings)
    # Unescaped, PyYAML writes this character so that it reads back as a space.
    is_plain = "\x85" not in recipe.model_dump_json()
    return yaml.safe_dump(
        settings, sort_keys=False, allow_unicode=is_plain, default_flow_style=None
    )


def _without_nulls(method: Settings) -> dict[str, Any]:
    """Dump a method's settings for TOML, which has no null: None is left out or becomes "none"."""
    fields = type(method).model_fields
    return {
        key: "none" if value is None else value
        for key, value in registry.to_settings(method).items()
        if value is not None or fields[key].default is not None
    }


def opened(settings: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return settings read from `path` in the current format, with their input files located."""
    return stored.with_paths(large_pictures.restored(migrations.recipe(settings), path), path)


def stored_in(output: Path) -> dict[str, Any]:
    """Read the recipe that diffattn stored with an output, unchecked. Other files give {}."""
    with contextlib.suppress(OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        is_picture = output.suffix.lower() in PICTURE_SUFFIXES and output.exists()
        held = _parse(output if is_picture else sidecar(output), is_ours=True)
        if isinstance(held, dict) and held.keys() >= {"version", "prompt", "dtype"}:
            return held
    return {}


def read(path: Path, finds_inputs: bool = True) -> Recipe:
    """Read a recipe file or an output. Without `finds_inputs`, no file that it names is touched."""
    if path.suffix.lower() in VIDEO_SUFFIXES:
        path = sidecar(path)
    try:
        settings = _parse(path)
        if isinstance(imported := settings, a1111.Imported):
            recipe = Recipe.from_settings(imported.settings)
            warnings.warn(imported.notice(path.name), stacklevel=3)
            return recipe
        if not isinstance(settings, dict):
            raise SettingError("It should hold settings such as `prompt: a cat`.")
        if not finds_inputs:
            settings.pop(stored.OUTPUT, None)
        return Recipe.from_settings(opened(settings, path))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise SettingError(f"Cannot read the recipe {path}: {reason}") from None


def _parse(path: Path, is_ours: bool = False) -> Any:
    """Read a file's settings, unchecked. With `is_ours`, no picture is decoded to find them."""
    if path.suffix.lower() not in PICTURE_SUFFIXES:
        text = read_text(path, limits.RECIPE_BYTES)
        if path.suffix.lower() not in RECIPE_SUFFIXES and a1111.is_parameters(text):
            return a1111.parse_parameters(text)
        return documents.parse(text, path.suffix.lower())
    with our_limits(), Image.open(path, formats=[*PICTURE_FORMATS.values()]) as picture:
        if PNG_KEY not in picture.info:  # a PNG is then decoded, as text may follow its pixels
            if is_ours and picture.format == "PNG":
                return None
            limits.check(picture.width * picture.height, 2 * limits.PIXELS, "pixels", "Shrink it")
        text = str(picture.info.get(PNG_KEY) or picture.getexif().get(EXIF_KEY))
        if text.startswith("{"):
            return documents.parse_json(text)
        if sidecar(path).is_file():
            return _parse(sidecar(path))
        if parameters := a1111.text_in(picture):
            return a1111.parse_parameters(parameters)
        if picture.info.keys() & {"prompt", "workflow"}:
            raise SettingError("It holds a graph of ComfyUI, which is not read. Copy its prompt.")
    raise SettingError(
        "diffattn did not make this picture, nor did AUTOMATIC1111 or Forge; or its text was "
        "stripped."
    )
