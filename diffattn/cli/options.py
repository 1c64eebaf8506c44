"""The options that describe a recipe, declared once for every command that takes them."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from diffattn.jobs.recipe import Recipe


def option(metavar: str, help: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default=False, **more)


Device = Annotated[str | None, option("D", "cuda, cuda:1, mps or cpu. By default the best.")]
Dtype = Annotated[
    str | None, option("T", "float32, float16 or bfloat16. By default what the model advises.")
]
Offload = Annotated[
    str | None, option("none|model|sequential", "By default the least that fits the GPU.")
]


def _load_plugins(paths: list[Path] | None) -> list[Path] | None:
    for path in paths or ():
        from diffattn.jobs.recipes import plugins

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
            "Hub id, folder, .safetensors file, demo:unet, demo:video, "
            "demo:video-large, or demo:dit (the default).",
        ),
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
        Path | None, option("FILE", "Start from a YAML, TOML or JSON recipe, or an earlier output.")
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
    image: Annotated[str | None, option("FILE", "A picture to start from.")] = None
    mask: Annotated[
        str | None, option("FILE", "For a workflow: white on the part of the picture to change.")
    ] = None
    lora: Annotated[list[str] | None, option("NAME[:SCALE]", "Load a LoRA. Repeatable.")] = None
    embedding: Annotated[
        list[str] | None,
        option("WORD.safetensors", "Load a textual inversion as that word. Repeatable."),
    ] = None
    emphasis: Annotated[
        bool | None,
        typer.Option(help="Read (word:1.4) as a weight. On by default.", show_default=False),
    ] = None
    device: Device = None
    dtype: Dtype = None
    offload: Offload = None

    def start(self) -> "Recipe":
        """The recipe that the other options override."""
        from diffattn.jobs.recipe import Recipe

        return Recipe.read(self.recipe) if self.recipe else Recipe()

    def settings(self) -> dict[str, Any]:
        """Those that were given, by their names in a recipe."""
        names = {"use": "processors", "lora": "loras", "embedding": "embeddings"}
        return {
            names.get(name, name): value
            for name, value in vars(self).items()
            if name not in ("recipe", "plugin", "device", "offload") and value not in (None, [])
        }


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
    from diffattn.jobs.models import loading

    if model.startswith("demo:"):
        loading.hide_loading_bars()
        typer.echo(
            f"Using {model}, a tiny demo model that only draws red, green, blue and yellow "
            "circles, squares and crosses. Choose a real one with --model.",
            err=True,
        )
