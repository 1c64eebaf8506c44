"""The `Recipe` class, whose fields hold everything that decides a generation."""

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
from diffattn.images.masks import MaskPart
from diffattn.images.pictures import Picture
from diffattn.images.reading import Fit, Levels
from diffattn.recipe import diffusers_features, limits, migrations, registry
from diffattn.recipe.diffusers_features import dtype_name
from diffattn.recipe.options import Group, option, options_of

if TYPE_CHECKING:
    from diffattn.jobs.outputs.result import Result
    from diffattn.loading.devices import Offload

DEMO = "demo:dit"


def _processor(value: Any) -> Processor:
    is_built = isinstance(value, Processor)
    return value if is_built else registry.build(value, registry.processor_class)


def _workflow(value: Any) -> Any:
    if value is None or (isinstance(value, str) and value.lower() == "none"):
        return None
    is_built = isinstance(value, Workflow)
    return value if is_built else registry.build(value, registry.workflow_class)


class Lora(Settings):
    """A LoRA to load, and its scale."""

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
    """Parse TEXT[:SCALE]. A colon that no number follows is part of the text, as on Windows."""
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
    """Return a validator that builds a dictionary from KEY=VALUE, or from a list of such texts."""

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
    """Turn a number back into text, since YAML reads the prompt 1984 as a number."""
    return json.dumps(value) if isinstance(value, int | float) else value


Prompt = Annotated[str, BeforeValidator(_text), AfterValidator(limits.checked_prompt)]
_Processor = Annotated[Processor, PlainValidator(_processor), PlainSerializer(registry.to_settings)]
_NAMED = "NAME[:key=value,...]"


class Recipe(Settings):
    """Everything that decides a generation, in a form that can be stored and run.

    A setting that is left as None takes the model's default.
    """

    # Each field becomes a flag and a control in the page, with its docstring as the help.
    version: Literal[2] = 2
    prompt: Prompt | None = option(None, Group.MAIN, placeholder="a (red:1.5) circle")
    """The text that describes the output."""
    negative: Prompt | None = option(None, label="Negative prompt", placeholder="")
    """The negative prompt."""
    model: str = option(DEMO, Group.MAIN, metavar="M")
    """A hub id, a folder, a .safetensors or .gguf file, owner/repo/file, demo:unet, demo:flux,
    demo:video, demo:video-large, or demo:dit (the default)."""
    base: str | None = option(None, Group.COMPONENTS, label="Base of a single file", metavar="REPO")
    """The repository that a single file's configuration and other components come from."""
    parts: Annotated[dict[str, str], _table(str)] = option(
        {}, Group.COMPONENTS, flag="part", metavar="NAME=SOURCE", placeholder="vae=name; unet=name"
    )
    """Replace or add a component, such as vae, transformer or controlnet."""
    quantize: Annotated[str, _feature(diffusers_features.quantisation)] | None = option(
        None, Group.COMPONENTS, label="Quantise", metavar="METHOD[@PART+...]"
    )
    """Quantise the denoisers, or the components named after @, to nf4, fp4, int8 or fp8."""
    dtype: Annotated[str, BeforeValidator(dtype_name)] | None = option(None, label="Precision")
    """One of float32, float16 and bfloat16. By default it is what the model advises."""
    loras: Annotated[tuple[Annotated[Lora, BeforeValidator(_lora)], ...], OneOrMore] = option(
        (), label="LoRAs", flag="lora", metavar="NAME[:SCALE][@PART]", placeholder="name:0.5; other"
    )
    """Load a LoRA. `--lora none` drops those of a recipe."""
    embeddings: Annotated[tuple[str, ...], OneOrMore] = option(
        (), flag="embedding", metavar="WORD.safetensors", placeholder="name; other"
    )
    """Load a textual inversion, as the word that its file is named after."""
    ip_adapter: str | None = option(None, Group.COMPONENTS, label="IP-Adapter", metavar="SOURCE")
    """An IP-Adapter's .safetensors file."""
    reference: Annotated[Guide | None, BeforeValidator(_guide)] = option(
        None, Group.GUIDES, label="Reference picture", metavar="IMAGE[:SCALE]"
    )
    """The picture for an IP-Adapter."""
    control: Annotated[Guide | None, BeforeValidator(_guide)] = option(
        None, Group.GUIDES, label="Control picture", metavar="IMAGE[:SCALE]"
    )
    """The picture for a ControlNet, which is added as a part."""
    image: Picture | None = option(None, Group.PICTURE, label="Starting picture", metavar="FILE")
    """A picture to start from, for a workflow, image-to-image or image-to-video."""
    strength: Annotated[float, Field(gt=0, le=1)] | None = option(
        None, Group.PICTURE, label="Share to redraw"
    )
    """How much of the starting picture is redrawn without a workflow, up to 1."""
    mask: Picture | None = option(None, Group.PICTURE, metavar="FILE")
    """Marks the part of the picture that a workflow changes: paint it, or make it white."""
    mask_part: MaskPart | None = option(None, Group.PICTURE)
    """Which part of the mask is meant, where that is not obvious."""
    tidy_pictures: bool = option(True, Group.PICTURE, label="Convert colour profiles")
    """Convert colour profiles to sRGB, and refuse doubtful masks."""
    levels: Levels = option("auto", Group.PICTURE)
    """Find white from a picture's values (auto), as for 12 bits stored in 16, or not (fixed)."""
    fit: Fit = option("crop", Group.PICTURE)
    """What is done to a picture of another shape than the output."""
    seed: Annotated[int, Field(ge=0, lt=limits.SEEDS)] | None = option(
        None, Group.MAIN, placeholder="random"
    )
    """The seed of the noise. By default one is chosen."""
    steps: Annotated[int, Field(gt=0, le=limits.STEPS)] | None = None
    """The number of denoising steps."""
    size: Size | None = option(None, metavar="WxH", placeholder="W×H")
    """The width and height in pixels."""
    frames: Annotated[int, Field(gt=0, le=limits.FRAMES)] | None = None
    """The length of a video."""
    fps: Annotated[int, Field(gt=0, le=limits.FPS)] | None = option(None, label="Frame rate")
    """The frame rate of a video."""
    guidance: Annotated[float, Field(ge=0)] | None = None
    """The guidance scale."""
    true_cfg: Annotated[float, Field(ge=1)] | None = option(None, label="True CFG")
    """The strength of the negative prompt on FLUX; 4 by default."""
    guider: Annotated[str, _feature(diffusers_features.guider)] | None = option(
        None, metavar=_NAMED
    )
    """For a model that has a guider: a class of diffusers, apg, pag, or just :stop=0.8."""
    scheduler: Annotated[str, _feature(diffusers_features.scheduler)] | None = option(
        None, metavar=_NAMED
    )
    """A class of diffusers, a name such as "DPM++ 2M Karras", or just :shift=5."""
    args: Annotated[dict[str, JsonValue], _table(diffusers_features.value_of)] = option(
        {}, label="Other arguments", flag="arg", metavar="KEY=VALUE", placeholder="a=1; b=text"
    )
    """Any other argument of the pipeline, as in clip_skip=2."""
    cache: Annotated[str, _feature(diffusers_features.cache)] | None = option(
        None, Group.COMPONENTS, metavar=_NAMED, placeholder="first-block:threshold=0.1"
    )
    """Skip work with a cache: first-block, taylorseer, mag, sea, pyramid or faster."""
    attention: Annotated[str, _feature(diffusers_features.attention)] | None = option(
        None, Group.COMPONENTS, label="Attention backend", metavar="NAME"
    )
    """An attention backend of diffusers."""
    advised: bool = option(True, Group.COMPONENTS, label="Makers' defaults")
    """For a known checkpoint, default to the steps and other settings that its makers advise."""
    emphasis: bool = option(True, label="Read weights")
    """Read (word:1.5) as a weight. Otherwise it is text."""
    chunks: bool = option(True, label="Read in chunks")
    """Give CLIP a long prompt in chunks. Otherwise the prompt is cut off."""
    strict: bool = option(True, Group.COMPONENTS, label="Refuse partial inputs")
    """Refuse a LoRA, embedding, prompt or scheduler that works only in part. Otherwise warn."""
    processors: Annotated[tuple[_Processor, ...], OneOrMore] = option(
        (), Group.MAIN, flag="use", metavar=_NAMED
    )
    """Add a processor; see `diffattn list`."""
    workflow: Annotated[
        Workflow | None,
        PlainValidator(_workflow),
        PlainSerializer(registry.to_settings, when_used="unless-none"),
    ] = option(None, Group.MAIN, metavar=_NAMED)
    """Run a job of several generations; see `diffattn list`."""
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
        """List the workflow, if there is one, and then the processors."""
        return [*filter(None, [self.workflow]), *self.processors]

    def changed(self, **changes: Any) -> Self:
        """Return a copy with these settings changed, and checked anew."""
        return changed(self, **changes)

    def overridden(self, **changes: Any) -> Self:
        """Return a changed copy, in which new processors, parts and args join the old ones.

        A new processor replaces those of its class, and a new part or argument the one of its name.
        """
        new = self.changed(**{"processors": (), **changes})
        if (self.parts or self.args) and changes.keys() & {"parts", "args"}:
            new = new.changed(parts=self.parts | new.parts, args=self.args | new.args)
        kept = [each for each in self.processors if type(each) not in map(type, new.processors)]
        return new.changed(processors=[*kept, *new.processors]) if kept else new

    def with_setting(self, name: str, key: str, value: Any) -> Self:
        """Return a copy in which the method `name` has `key` set. An absent processor is added."""
        plain, current = registry.plain_name(name), self.workflow
        if current and plain in ("workflow", registry.plain_name(type(current).__name__)):
            return self.changed(
                workflow=registry.with_setting(type(current), given(current), key, value)
            )
        if plain in ("workflow", *map(registry.plain_name, registry.workflow_classes())):
            raise SettingError(f"Cannot set {name}:{key} without that workflow. Give --workflow.")
        cls = registry.processor_class(name)
        if cls not in map(type, self.processors):
            stack = [*self.processors, registry.with_setting(cls, {}, key, value)]
        else:
            alike = [each for each in self.processors if type(each) is cls]
            # Of two that weigh different words, the other must not weigh this one too.
            chosen = [each for each in alike if registry.has_word(each, key)] or alike
            stack = [
                registry.with_setting(cls, given(each), key, value)
                if any(each is other for other in chosen)
                else each
                for each in self.processors
            ]
        return self.changed(processors=stack)

    def check_pictures(self) -> None:
        """Raise if the picture, the mask and the workflow do not go together.

        Validation leaves this out, since a batch's rows may bring what its defaults lack.
        """
        if self.mask_part and not self.mask:
            raise SettingError("`mask_part` says which part of a mask to change. Give a `mask`.")
        if self.workflow:
            self.workflow.check_pictures(self.image, self.mask)
        elif self.mask:
            raise SettingError(
                "A mask needs a workflow that uses it, such as inpaint. Name one.", field="mask"
            )

    @classmethod
    def read(cls, path: str | Path) -> "Recipe":
        """Read a recipe from a YAML, TOML or JSON file, or from an earlier output.

        A picture of AUTOMATIC1111 or Forge works too; one warning lists what was not carried over.
        """
        from diffattn.recipe import formats

        return formats.read(Path(path))

    def save(self, path: str | Path) -> None:
        """Write the recipe as YAML, TOML or JSON, depending on the file's suffix."""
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


OPTIONS = options_of(Recipe, without={"version", "tuned"})
