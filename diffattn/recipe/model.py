"""A recipe's settings: everything that decides a generation."""

import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    PlainSerializer,
    PlainValidator,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from diffattn.errors import SettingError
from diffattn.extend import OneOrMore, Processor, Settings, Size, Workflow
from diffattn.extend.settings import changed, given
from diffattn.images.masks import Part
from diffattn.images.pictures import Picture
from diffattn.images.reading import Fit, Levels
from diffattn.recipe import catalogue, features, limits, migrations
from diffattn.recipe.features import dtype_name

if TYPE_CHECKING:
    from diffattn.jobs.outputs.result import Result
    from diffattn.loading.devices import Offload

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
    """A hub id, a folder, a .safetensors file or owner/repo/file."""
    scale: float = 1.0
    part: str | None = None
    """The denoiser that it is for, where a pipeline has two."""

    @model_serializer(mode="wrap")
    def _without_null(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leave out a `part` of None, which TOML could not store."""
        return {key: value for key, value in dump(self).items() if value is not None}

    def __str__(self) -> str:
        return f"{self.name}:{self.scale}{f'@{self.part}' if self.part else ''}"


class Guide(Settings):
    """A picture that guides the generation, and how strongly."""

    image: Picture
    scale: float = 1.0

    def __str__(self) -> str:
        return f"{self.image}:{self.scale}"


class Tuning(Settings):
    """What `diffattn tune` was asked for, and what it measured. It does not affect a generation."""

    goal: Literal["psnr", "speedup", "density"]
    target: float
    outputs: int
    """The number of outputs that the figures come from."""
    density: float
    worst_psnr: float
    mean_psnr: float
    speedup: float


def _scaled(text: str, key: str) -> dict[str, Any]:
    """TEXT[:SCALE]. A colon that no number follows is part of the text, as on Windows."""
    name, _, scale = text.rpartition(":")
    try:
        return {key: name, "scale": float(scale.replace(",", "."))} if name else {key: text}
    except ValueError:
        return {key: text}


def _lora(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(.+)@(\w+)", value)
    return _scaled(match[1], "name") | {"part": match[2]} if match else _scaled(value, "name")


def _guide(value: Any) -> Any:
    if value is None or isinstance(value, dict | Guide):
        return value
    return _scaled(value, "image") if isinstance(value, str) else {"image": value}


def _table(read: Callable[[str], Any]) -> BeforeValidator:
    """From KEY=VALUE, or a list of those."""

    def parsed(value: Any) -> Any:
        if not isinstance(value, str | list | tuple):
            return value
        items = [str(x).partition("=") for x in ([value] if isinstance(value, str) else value)]
        if not all(key.strip() and equals for key, equals, _ in items):
            raise ValueError("write each as NAME=VALUE")
        return {key.strip(): read(text.strip()) for key, _, text in items}

    return BeforeValidator(parsed)


def _feature(check: Callable[[str], object]) -> AfterValidator:
    def checked(text: str) -> str:
        check(text)
        return text

    return AfterValidator(checked)


def _text(value: Any) -> Any:
    """YAML reads the prompt 1984 as a number."""
    return json.dumps(value) if isinstance(value, int | float) else value


Prompt = Annotated[str, BeforeValidator(_text), AfterValidator(limits.checked_prompt)]


class Recipe(Settings):
    """Everything that decides a generation, in a form that can be stored and run.

    A setting that is left as None takes the model's default.
    """

    version: Literal[2] = 2
    prompt: Prompt | None = None
    negative: Prompt | None = None
    model: str = DEMO
    base: str | None = None
    parts: Annotated[dict[str, str], _table(str)] = Field(default={})
    quantize: Annotated[str, _feature(features.quantisation)] | None = None
    dtype: Annotated[str, BeforeValidator(dtype_name)] | None = None
    loras: Annotated[tuple[Annotated[Lora, BeforeValidator(_lora)], ...], OneOrMore] = ()
    embeddings: Annotated[tuple[str, ...], OneOrMore] = ()
    ip_adapter: str | None = None
    reference: Annotated[Guide | None, BeforeValidator(_guide)] = None
    control: Annotated[Guide | None, BeforeValidator(_guide)] = None
    image: Picture | None = None
    strength: Annotated[float, Field(gt=0, le=1)] | None = None
    mask: Picture | None = None
    mask_part: Part | None = None  # by default the one that it plainly means
    tidy_pictures: bool = True  # whether colour profiles count, and doubtful masks are refused
    levels: Levels = "auto"  # whether a picture's or a mask's white is found from its values
    fit: Fit = "crop"  # for a picture of another shape than the output
    seed: Annotated[int, Field(ge=0, lt=limits.SEEDS)] | None = None
    steps: Annotated[int, Field(gt=0, le=limits.STEPS)] | None = None
    size: Size | None = None
    frames: Annotated[int, Field(gt=0, le=limits.FRAMES)] | None = None
    fps: Annotated[int, Field(gt=0, le=limits.FPS)] | None = None
    guidance: Annotated[float, Field(ge=0)] | None = None
    true_cfg: Annotated[float, Field(ge=1)] | None = None
    guider: Annotated[str, _feature(features.guider)] | None = None
    scheduler: Annotated[str, _feature(features.scheduler)] | None = None
    args: Annotated[dict[str, JsonValue], _table(features.value_of)] = Field(default={})
    cache: Annotated[str, _feature(features.cache)] | None = None
    attention: Annotated[str, _feature(features.attention)] | None = None
    advised: bool = True  # whether what is left out follows the checkpoint's makers
    emphasis: bool = True
    chunks: bool = True  # whether CLIP reads a long prompt in chunks, or cuts it off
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
    tuned: Tuning | None = None

    @model_validator(mode="before")
    @classmethod
    def _in_todays_version(cls, settings: Any) -> Any:
        return migrations.recipe(settings) if "version" in settings else settings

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
        """As `changed`, but processors, parts and args add to those of other names."""
        new = self.changed(**{"processors": (), **changes})
        if (self.parts or self.args) and changes.keys() & {"parts", "args"}:
            new = new.changed(parts=self.parts | new.parts, args=self.args | new.args)
        kept = [each for each in self.processors if type(each) not in map(type, new.processors)]
        return new.changed(processors=[*kept, *new.processors]) if kept else new

    def with_setting(self, name: str, key: str, value: Any) -> Self:
        """Change a setting of the workflow or of a processor, by name. An absent one is added."""
        plain, current = catalogue.plain_name(name), self.workflow
        if current and plain in ("workflow", catalogue.plain_name(type(current).__name__)):
            return self.changed(
                workflow=catalogue.with_setting(type(current), given(current), key, value)
            )
        if plain in ("workflow", *map(catalogue.plain_name, catalogue.workflow_classes())):
            raise SettingError(f"Cannot set {name}:{key} without that workflow. Give --workflow.")
        cls = catalogue.processor_class(name)
        if cls not in map(type, self.processors):
            stack = [*self.processors, catalogue.with_setting(cls, {}, key, value)]
        else:
            alike = [each for each in self.processors if type(each) is cls]
            # Of two that weigh different words, the other must not weigh this one too.
            chosen = [each for each in alike if catalogue.has_word(each, key)] or alike
            stack = [
                catalogue.with_setting(cls, given(each), key, value)
                if any(each is other for other in chosen)
                else each
                for each in self.processors
            ]
        return self.changed(processors=stack)

    def check_pictures(self) -> None:
        """Not part of validation, since a batch's rows may bring what its top lacks."""
        if self.mask_part and not self.mask:
            raise SettingError("`mask_part` says which part of a mask to change. Give a `mask`.")
        if self.workflow:
            self.workflow.check_pictures(self.image, self.mask)
        elif self.mask:
            raise SettingError("A mask needs a workflow that uses it, such as inpaint. Name one.")

    @classmethod
    def read(cls, path: str | Path) -> "Recipe":
        """From YAML, TOML or JSON, an earlier output, or a picture of AUTOMATIC1111 or Forge.

        For the last, one warning lists what was not carried over.
        """
        from diffattn.recipe import formats

        return formats.read(Path(path))

    def save(self, path: str | Path) -> None:
        """As YAML, TOML or JSON, by the file's suffix."""
        from diffattn.recipe import formats

        formats.save(self, Path(path))

    def run(
        self,
        device: str | None = None,
        offload: "Offload | None" = None,
        *,
        pipe: Any = None,
        compile: bool = False,
    ) -> "Result":
        """Load the model and generate; or generate with your `pipe`, which is left as it was."""
        from diffattn.jobs import generate, preparing  # which import diffusers

        if pipe is None:
            return generate.generate(preparing.load_for(self, device, offload, compile), self)
        if device or offload or compile:
            raise SettingError(
                "Your `pipe` runs as you placed it. Leave out device, offload and compile."
            )
        return generate.run_on(pipe, self)
