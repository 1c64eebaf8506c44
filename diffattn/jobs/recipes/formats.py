"""Recipes as YAML, TOML and JSON, and inside outputs."""

import warnings
from pathlib import Path
from typing import Any

import yaml
from PIL import ExifTags, Image

from diffattn.core.vocabulary.settings import Settings
from diffattn.errors import SettingError
from diffattn.images.reading import our_limits
from diffattn.jobs import files
from diffattn.jobs.recipes import a1111, beside, catalogue, documents, limits
from diffattn.jobs.recipes.settings import VERSION, AnyRecipe, RecipeSettings
from diffattn.jobs.recipes.text import read_text

PNG_KEY = "diffattn"
EXIF_KEY = ExifTags.Base.ImageDescription
PICTURE_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
PICTURE_SUFFIXES = tuple(PICTURE_FORMATS)
VIDEO_SUFFIXES = (".mp4", ".gif")
RECIPE_SUFFIXES = (".yaml", ".yml", ".toml", ".json")


def sidecar(output: Path) -> Path:
    return output.with_name(f"{output.name}.json")


def check_recipe_path(path: Path) -> None:
    if path.suffix.lower() not in RECIPE_SUFFIXES or path.is_dir():
        raise SettingError(f"Cannot save a recipe as {path}. Name a .yaml, .toml or .json file.")
    files.check_writable(path)


def save(recipe: RecipeSettings, path: Path) -> None:
    check_recipe_path(path)
    files.write_text(path, beside.fitted(as_text(recipe, path.suffix.lower()), path))


def as_text(recipe: RecipeSettings, suffix: str) -> str:
    if suffix == ".json":
        return recipe.model_dump_json(indent=2) + "\n"
    settings = recipe.model_dump(mode="json", exclude_none=True)
    settings["processors"] = [*map(_without_nulls, recipe.processors)]
    if recipe.workflow:
        settings["workflow"] = _without_nulls(recipe.workflow)
    if suffix == ".toml":
        import tomlkit

        return tomlkit.dumps(settings)
    # Unescaped, PyYAML writes this character so that it reads back as a space.
    is_plain = "\x85" not in recipe.model_dump_json()
    return yaml.safe_dump(
        settings, sort_keys=False, allow_unicode=is_plain, default_flow_style=None
    )


def _without_nulls(method: Settings) -> dict[str, Any]:
    """TOML has no null. One that is not the setting's default is written as text."""
    fields = type(method).model_fields
    return {
        key: "none" if value is None else value
        for key, value in catalogue.to_settings(method).items()
        if value is not None or fields[key].default is not None
    }


def check_version(version: Any) -> None:
    if version != VERSION:
        raise SettingError(
            f"Its version is {version!r}, and this diffattn reads {VERSION}. Upgrade diffattn."
        )


def read(cls: type[AnyRecipe], path: Path) -> AnyRecipe:
    if path.suffix.lower() in VIDEO_SUFFIXES:
        path = sidecar(path)
    try:
        settings = _parse(path)
        if isinstance(imported := settings, a1111.Imported):
            recipe = cls.from_settings(imported.settings)
            warnings.warn(imported.notice(path.name), stacklevel=3)
            return recipe
        if not isinstance(settings, dict):
            raise SettingError("It should hold settings such as `prompt: a cat`.")
        check_version(settings.get("version", VERSION))
        return cls.from_settings(beside.restored(settings, path))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise SettingError(f"Cannot read the recipe {path}: {reason}") from None


def _parse(path: Path) -> Any:
    if path.suffix.lower() not in PICTURE_SUFFIXES:
        text = read_text(path, limits.RECIPE_BYTES)
        if path.suffix.lower() not in RECIPE_SUFFIXES and a1111.is_parameters(text):
            return a1111.parse_parameters(text)
        return documents.parse(text, path.suffix.lower())
    with our_limits(), Image.open(path, formats=[*PICTURE_FORMATS.values()]) as picture:
        if PNG_KEY not in picture.info:  # a PNG is then decoded, as text may follow its pixels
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
