"""The options that describe a recipe, declared once for every command that takes them."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from diffattn.recipe.model import Recipe


def option(metavar: str, help: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default=False, **more)


Device = Annotated[str | None, option("D", "cuda, cuda:1, mps or cpu. By default the best.")]
Dtype = Annotated[
    str | None, option("T", "float32, float16 or bfloat16. By default what the model advises.")
]
Offload = Annotated[
    str | None, option("none|model|group|sequential", "By default the least that fits the GPU.")
]
Compile = Annotated[
    bool, typer.Option("--compile", help="Compile the denoiser, which pays in a long job.")
]


def _load_plugins(paths: list[Path] | None) -> list[Path] | None:
    for path in paths or ():
        from diffattn.recipe import plugins

        plugins.load(path)
    return paths


Plugins = Annotated[
    list[Path] | None,
    option(
        "FILE.py", "Run this file, to use its processors and workflows.", callback=_load_plugins
    ),
]


@dataclasses.dataclass(frozen=True)
class Options:
    model: Annotated[
        str | None,
        option(
            "M",
            "Hub id, folder, .safetensors or .gguf file, owner/repo/file, demo:unet, demo:flux, "
            "demo:video, demo:video-large, or demo:dit (the default).",
        ),
    ] = None
    base: Annotated[
        str | None, option("REPO", "Where a single file's configuration and other parts come from.")
    ] = None
    part: Annotated[
        list[str] | None,
        option("NAME=SOURCE", "Replace or add a vae, transformer, controlnet, ... Repeatable."),
    ] = None
    use: Annotated[
        list[str] | None,
        option("NAME[:key=value,...]", "Add a processor; see `diffattn list`. Repeatable."),
    ] = None
    workflow: Annotated[
        str | None,
        option("NAME[:key=value,...]", "Run a job of several passes; see `diffattn list`."),
    ] = None
    plugin: Plugins = None
    recipe: Annotated[
        Path | None,
        option(
            "FILE",
            "Start from a YAML, TOML or JSON recipe, an earlier output, or a picture from "
            "AUTOMATIC1111 or Forge.",
        ),
    ] = None
    seed: Annotated[int | None, option("N", "Decides the noise. By default one is chosen.")] = None
    steps: Annotated[int | None, option("N", "Denoising steps.")] = None
    size: Annotated[str | None, option("WxH", "Width and height in pixels.")] = None
    frames: Annotated[int | None, option("N", "Length of a video.")] = None
    fps: Annotated[int | None, option("N", "Frame rate of a video.")] = None
    negative: Annotated[str | None, option("TEXT", "Negative prompt.")] = None
    guidance: Annotated[float | None, option("X", "Guidance scale.")] = None
    true_cfg: Annotated[
        float | None, option("X", "Strength of the negative prompt on FLUX; 4 by default.")
    ] = None
    guider: Annotated[
        str | None,
        option(
            "NAME[:key=value,...]",
            "Where the pipeline has one: a class of diffusers, apg, pag, or just :stop=0.8.",
        ),
    ] = None
    scheduler: Annotated[
        str | None,
        option(
            "NAME[:key=value,...]", 'A class of diffusers, "DPM++ 2M Karras", or just :shift=5.'
        ),
    ] = None
    arg: Annotated[
        list[str] | None,
        option("KEY=VALUE", "Any other argument of the pipeline, as in clip_skip=2. Repeatable."),
    ] = None
    image: Annotated[str | None, option("FILE", "A picture to start from.")] = None
    strength: Annotated[float | None, option("X", "How much of it is redrawn, up to 1.")] = None
    control: Annotated[str | None, option("IMAGE[:SCALE]", "The ControlNet's picture.")] = None
    ip_adapter: Annotated[str | None, option("SOURCE", "An IP-Adapter's .safetensors file.")] = None
    reference: Annotated[str | None, option("IMAGE[:SCALE]", "The IP-Adapter's picture.")] = None
    mask: Annotated[
        str | None, option("FILE", "For a workflow: white on the part of the picture to change.")
    ] = None
    mask_part: Annotated[
        str | None,
        option("white|black|painted|erased", "Which part of the mask is meant, if not plain."),
    ] = None
    tidy_pictures: Annotated[
        bool | None,
        typer.Option(
            help="Convert colour profiles to sRGB, and refuse doubtful masks. On by default.",
            show_default=False,
        ),
    ] = None
    levels: Annotated[
        str | None,
        option("auto|fixed", "Find white from a picture's values, as for 12 bits stored in 16."),
    ] = None
    fit: Annotated[
        str | None, option("crop|stretch", "For a picture of another shape than --size.")
    ] = None
    lora: Annotated[
        list[str] | None,
        option("NAME[:SCALE][@PART]", "Load a LoRA. Repeatable; none drops a recipe's."),
    ] = None
    embedding: Annotated[
        list[str] | None,
        option("WORD.safetensors", "Load a textual inversion as that word. Repeatable."),
    ] = None
    emphasis: Annotated[
        bool | None,
        typer.Option(help="Read (word:1.4) as a weight. On by default.", show_default=False),
    ] = None
    chunks: Annotated[
        bool | None,
        typer.Option(
            help="Give CLIP a long prompt in chunks, and do not cut it off. On by default.",
            show_default=False,
        ),
    ] = None
    advised: Annotated[
        bool | None,
        typer.Option(
            help="Default to a known checkpoint's own steps and the like. On by default.",
            show_default=False,
        ),
    ] = None
    quantize: Annotated[
        str | None, option("nf4|fp4|int8|fp8[@PART+...]", "Of the denoisers, or of those parts.")
    ] = None
    cache: Annotated[
        str | None,
        option(
            "NAME[:key=value,...]", "Skip work: first-block, taylorseer, mag, sea, pyramid, faster."
        ),
    ] = None
    attention: Annotated[str | None, option("NAME", "An attention backend of diffusers.")] = None
    device: Device = None
    dtype: Dtype = None
    offload: Offload = None
    compile: Compile = False

    def start(self) -> "Recipe":
        """The recipe that the other options override."""
        from diffattn.recipe.model import Recipe

        return Recipe.read(self.recipe) if self.recipe else Recipe()

    def inputs(self, recipe: "Recipe") -> list[Path]:
        """List the files that the command reads, which it must never replace."""
        from diffattn.recipe import formats, stored

        given = [self.recipe, formats.sidecar(self.recipe)] if self.recipe else []
        return [*given, *(self.plugin or ()), *stored.files_read(recipe)]

    def settings(self) -> dict[str, Any]:
        """Those that were given, by their names in a recipe."""
        names = {"use": "processors", **{x: f"{x}s" for x in ("lora", "embedding", "part", "arg")}}
        of_machine = ("plugin", "device", "offload", "compile")
        return {
            names.get(name, name): [] if name == "lora" and value == ["none"] else value
            for name, value in vars(self).items()
            if name not in ("recipe", *of_machine) and value not in (None, [])
        }

    def pipeline(self, recipe: "Recipe", out: Path | None = None) -> Any:
        """Loaded, once it is clear that its output could be saved as `out`."""
        from diffattn.jobs import preparing
        from diffattn.jobs.outputs import saving

        introduce(recipe.model)
        job: Recipe | preparing.CheckedJob = recipe
        if out:
            job = preparing.check(recipe)
            saving.check_destination(out, job.interface.makes_video)
        return preparing.load_for(job, self.device, self.offload, self.compile)


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Spread a command's first parameter, `options`, into those that Typer should show."""
    shared = inspect.signature(Options).parameters
    _, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def spread(**values: Any) -> None:
        command(Options(**{name: values.pop(name) for name in shared}), **values)

    parameters = [*own, *shared.values()]
    spread.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    spread.__annotations__ = {each.name: each.annotation for each in parameters}
    return spread


def introduce(model: str) -> None:
    """Before loading a model: warn those who may take a demo's pictures for the library's best."""
    from diffattn.loading import pipelines

    if model.startswith("demo:"):
        pipelines.hide_loading_bars()
        typer.echo(
            f"Using {model}, a tiny demo model that only draws red, green, blue and yellow "
            "circles, squares and crosses. Choose a real one with --model.",
            err=True,
        )
