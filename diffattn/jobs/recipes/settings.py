"""A recipe's settings: everything that decides a generation."""

import json
import math
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    model_validator,
)

from diffattn.core.vocabulary.processor import Processor
from diffattn.core.vocabulary.settings import OneOrMore, Settings, Size, as_given, changed
from diffattn.errors import SettingError
from diffattn.images.pictures import Picture
from diffattn.jobs.recipes import catalogue, limits
from diffattn.jobs.recipes.dtypes import dtype_name
from diffattn.workflows.base import Workflow

VERSION = 1
DEMO = "demo:dit"


def _processor(value: Any) -> Processor:
    is_built = isinstance(value, Processor)
    return value if is_built else catalogue.build(value, catalogue.processor_class)


def _workflow(value: Any) -> Any:
    if value is None or (isinstance(value, str) and value.lower() == "none"):
        return None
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


def _text(value: Any) -> Any:
    """YAML reads the prompt 1984 as a number."""
    return json.dumps(value) if isinstance(value, int | float) else value


Prompt = Annotated[str, BeforeValidator(_text), AfterValidator(limits.checked_prompt)]


class RecipeSettings(Settings):
    """All of a Recipe but reading, saving and running it."""

    version: Literal[1] = 1
    prompt: Prompt | None = None
    negative: Prompt | None = None
    model: str = DEMO
    dtype: Annotated[str, BeforeValidator(dtype_name)] | None = None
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

    def changed(self, **changes: Any) -> Self:
        return changed(self, **changes)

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


AnyRecipe = TypeVar("AnyRecipe", bound=RecipeSettings)
