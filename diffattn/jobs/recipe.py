"""A recipe: everything that decides a generation, in a form that can be stored."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import yaml
from PIL import Image
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    model_validator,
)

from diffattn.core.vocabulary.processor import OneOrMore, Processor, Settings, Size, as_given
from diffattn.errors import SettingError
from diffattn.images.pictures import Picture
from diffattn.jobs import files
from diffattn.jobs.recipes import catalogue, documents, limits
from diffattn.jobs.recipes.text import read_text

if TYPE_CHECKING:
    from diffattn.jobs.models.devices import Offload
    from diffattn.jobs.outputs.result import Result
    from diffattn.workflows.base import Workflow
else:
    Workflow = Settings  # its module imports torch, which a dry run does without

VERSION = 1
DEMO = "demo:dit"
PNG_KEY = "diffattn"
VIDEO_SUFFIXES = (".mp4", ".gif")
RECIPE_SUFFIXES = (".yaml", ".yml", ".toml", ".json")


def _processor(value: Any) -> Processor:
    is_built = isinstance(value, Processor)
    return value if is_built else catalogue.build(value, catalogue.processor_class)


def _workflow(value: Any) -> Any:
    if value is None or (isinstance(value, str) and value.lower() == "none"):
        return None
    from diffattn.workflows.base import Workflow

    is_built = isinstance(value, Workflow)
    return value if is_built else catalogue.build(value, catalogue.workflow_class)


class Lora(Settings):
    name: str
    """A hub id, a folder or a .safetensors file."""
    scale: float = 1.0


def _lora(value: Any) -> Any:
    """NAME[:SCALE]. A colon that no number follows is part of the name, as on Windows."""
    if not isinstance(value, str):
        return value
    name, _, scale = value.rpartition(":")
    try:
        return {"name": name, "scale": float(scale)} if name else {"name": value}
    except ValueError:
        return {"name": value}


def _dtype_name(value: Any) -> str:
    from diffattn.jobs.models import devices  # late, so that a dry run can do without torch

    return devices.dtype_name(value)


def _text(value: Any) -> Any:
    """YAML reads the prompt 1984 as a number."""
    return json.dumps(value) if isinstance(value, int | float) else value


Prompt = Annotated[str, BeforeValidator(_text), AfterValidator(limits.checked_prompt)]


class Recipe(Settings):
    """Settings left as None take the model's defaults. A recipe stored with an output has none."""

    version: Literal[1] = 1
    prompt: Prompt | None = None
    negative: Prompt | None = None
    model: str = DEMO
    dtype: Annotated[str, BeforeValidator(_dtype_name)] | None = None
    loras: Annotated[tuple[Annotated[Lora, BeforeValidator(_lora)], ...], OneOrMore] = ()
    embeddings: Annotated[tuple[str, ...], OneOrMore] = ()
    image: Picture | None = None
    mask: Picture | None = None
    seed: Annotated[int, Field(ge=0, lt=limits.SEEDS)] | None = None
    steps: Annotated[int, Field(gt=0, le=limits.STEPS)] | None = None
    size: Size | None = None
    frames: Annotated[int, Field(gt=0, le=limits.FRAMES)] | None = None
    fps: Annotated[int, Field(gt=0, le=limits.FPS)] | None = None
    guidance: Annotated[float, Field(ge=0)] | None = None
    true_cfg: Annotated[float, Field(ge=1)] | None = None
    emphasis: bool = True
    processors: Annotated[
        tuple[
            Annotated[
                Processor, PlainValidator(_processor), PlainSerializer(catalogue.to_settings)
            ],
            ...,
        ],
        OneOrMore,
    ] = ()
    workflow: Annotated[
        Workflow | None,
        PlainValidator(_workflow),
        PlainSerializer(catalogue.to_settings, when_used="unless-none"),
    ] = None

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        pixels = math.prod(self.size or ())
        limits.check(pixels, limits.PIXELS, "pixels in a picture", "Choose a smaller size")
        limits.check(
            pixels * (self.frames or 1), limits.VIDEO_PIXELS, "pixels in a video", "Shorten it"
        )
        limits.check(len(self.processors), limits.PROCESSORS, "processors", "Use fewer")
        return self

    @property
    def methods(self) -> list[Settings]:
        """The workflow, if there is one, and the processors."""
        return [*filter(None, [self.workflow]), *self.processors]

    @classmethod
    def read(cls, path: str | Path) -> "Recipe":
        """From YAML, TOML or JSON, or from an earlier output."""
        return read_recipe(Path(path))

    def save(self, path: str | Path) -> None:
        """As YAML, TOML or JSON, by the file's suffix."""
        check_recipe_path(path := Path(path))
        files.write_text(path, as_text(self, path.suffix.lower()))

    def run(self, device: str | None = None, offload: "Offload | None" = None) -> "Result":
        """Load the model and generate."""
        from diffattn.jobs import generate  # which imports diffusers

        return generate.generate(generate.load_for(self, device, offload), self)

    def changed(self, **changes: Any) -> Self:
        return self.from_settings({**vars(self), **changes})

    def overridden(self, **changes: Any) -> Self:
        """As `changed`, but processors are added, and replace only those of the same name."""
        new = self.changed(**{"processors": (), **changes})
        kept = [each for each in self.processors if type(each) not in map(type, new.processors)]
        return new.changed(processors=[*kept, *new.processors]) if kept else new

    def with_setting(self, name: str, key: str, value: Any) -> Self:
        """Change a setting of the workflow or of a processor, by name. An absent one is added."""
        plain, current = catalogue.plain_name(name), self.workflow
        if current and plain in ("workflow", catalogue.plain_name(type(current).__name__)):
            return self.changed(
                workflow=catalogue.with_setting(type(current), as_given(current), key, value)
            )
        if plain in ("workflow", *map(catalogue.plain_name, catalogue.workflow_classes())):
            raise SettingError(f"Cannot set {name}:{key} without that workflow. Give --workflow.")
        cls = catalogue.processor_class(name)
        if cls not in map(type, self.processors):
            stack = [*self.processors, catalogue.with_setting(cls, {}, key, value)]
        else:
            stack = [
                catalogue.with_setting(cls, as_given(each), key, value)
                if type(each) is cls
                else each
                for each in self.processors
            ]
        return self.changed(processors=stack)

    def check_pictures(self) -> None:
        """Not part of validation, since a batch's rows may bring what its top lacks."""
        if self.workflow:
            self.workflow.check_pictures(self.image, self.mask)
        elif self.mask:
            raise SettingError("A mask needs a workflow that uses it, such as inpaint. Name one.")


def sidecar(video: Path) -> Path:
    return video.with_name(f"{video.name}.json")


def check_recipe_path(path: Path) -> None:
    if path.suffix.lower() not in RECIPE_SUFFIXES or path.is_dir():
        raise SettingError(f"Cannot save a recipe as {path}. Name a .yaml, .toml or .json file.")
    files.check_writable(path)


def as_text(recipe: Recipe, suffix: str) -> str:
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


def read_recipe(path: Path) -> Recipe:
    """From YAML, TOML or JSON, or from an earlier output."""
    if path.suffix.lower() in VIDEO_SUFFIXES:
        path = sidecar(path)
    try:
        settings = _parse(path)
        if not isinstance(settings, dict):
            raise SettingError("It should hold settings such as `prompt: a cat`.")
        check_version(settings.get("version", VERSION))
        return Recipe.from_settings(settings)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise SettingError(f"Cannot read the recipe {path}: {reason}") from None


def _parse(path: Path) -> Any:
    if path.suffix.lower() != ".png":
        return documents.parse(read_text(path, limits.RECIPE_BYTES), path.suffix.lower())
    with Image.open(path, formats=["PNG"]) as picture:
        if PNG_KEY not in picture.info:
            raise SettingError("diffattn did not make this picture, or its text was stripped.")
        return documents.parse_json(picture.info[PNG_KEY])
