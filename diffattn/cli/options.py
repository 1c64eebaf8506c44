"""The flags that commands share: one for each field of a recipe, and those for the machine."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Container
from pathlib import Path
from typing import Annotated, Any

import typer

from diffattn.errors import SettingError
from diffattn.recipe import formats, plugins, stored
from diffattn.recipe.model import OPTIONS, Recipe

_METAVARS = {int: "N", float: "X"}
_MACHINE = "Device and memory"
Command = Callable[..., None]


def flag(metavar: str, help: str, *names: str, group: str | None = None, **more: Any) -> Any:
    """Return a Typer option, which --help lists under the title `group`."""
    return typer.Option(
        *names, metavar=metavar, help=help, show_default=False, rich_help_panel=group, **more
    )


def recipe_flag(name: str, group: str | None = None) -> Any:
    """Return the Typer option for the recipe's field of this name."""
    option = OPTIONS[name]
    if option.type is bool:
        help = f"{option.help} {'On' if option.default else 'Off'} by default."
        return flag("", help, f"--{option.flag}/--no-{option.flag}", group=group)
    metavar = option.metavar or "|".join(option.choices) or _METAVARS.get(option.type, "TEXT")
    help = f"{option.help} Repeatable." if option.type == list[str] else option.help
    return flag(metavar, help, f"--{option.flag}", group=group)


Device = Annotated[
    str | None, flag("D", "cuda, cuda:1, mps or cpu. By default the best.", group=_MACHINE)
]
Offload = Annotated[
    str | None,
    flag(
        "none|model|group|sequential", "By default the fastest that fits the GPU.", group=_MACHINE
    ),
]
Compile = Annotated[
    bool, flag("", "Compile the denoiser, which pays in a long job.", "--compile", group=_MACHINE)
]


def _load_plugins(paths: list[Path] | None) -> list[Path] | None:
    for path in paths or ():
        plugins.load(path)
    return paths


Plugins = Annotated[
    list[Path] | None,
    flag("FILE.py", "Run this file, to use its processors and workflows.", callback=_load_plugins),
]


@dataclasses.dataclass(frozen=True)
class Options:
    """Holds the values of the flags that every generating command takes."""

    settings: dict[str, Any]  # the recipe's fields that were given as flags
    recipe: Annotated[
        Path | None,
        flag(
            "FILE",
            "Start from a YAML, TOML or JSON recipe, an earlier output, or a picture from "
            "AUTOMATIC1111 or Forge.",
        ),
    ] = None
    plugin: Plugins = None
    device: Device = None
    offload: Offload = None
    compile: Compile = False

    def base_recipe(self) -> Recipe:
        """Return the recipe that --recipe names, or the default one."""
        return Recipe.read(self.recipe) if self.recipe else Recipe()

    def full_recipe(self, **changes: Any) -> Recipe:
        """Return the base recipe, overridden by the flags and then by `changes`."""
        return self.base_recipe().overridden(**self.settings | changes)

    def prompted_recipe(self, prompt: str | None, example: str) -> Recipe:
        """Return the recipe that the flags describe, with `prompt` or else the prompt of --recipe.

        Raise if there is no prompt. `example` is a command line to suggest in that error.
        """
        if prompt is None and self.recipe is None:
            raise SettingError(f"Give a prompt, as in: diffattn {example}")
        recipe = self.full_recipe() if prompt is None else self.full_recipe(prompt=prompt)
        if recipe.prompt is None:
            raise SettingError(f"{self.recipe} holds no prompt. Give one on the command line.")
        return recipe

    def inputs(self, recipe: Recipe) -> list[Path]:
        """List the files that the command reads, which it must never replace."""
        given = [self.recipe, formats.sidecar(self.recipe)] if self.recipe else []
        return [*given, *(self.plugin or ()), *stored.files_read(recipe)]

    def pipeline(self, recipe: Recipe, out: Path | None = None) -> Any:
        """Load the recipe's pipeline, after checking that its output could be saved as `out`."""
        from diffattn.jobs import preparing
        from diffattn.jobs.outputs import saving
        from diffattn.workflows.sizes import size_hint

        announce_demo(recipe.model)
        job: Recipe | preparing.CheckedJob = recipe
        if out:
            job = preparing.check(recipe)
            saving.check_destination(out, job.interface.makes_video)
        pipe = preparing.load_for(job, self.device, self.offload, self.compile)
        if recipe.size and (hint := size_hint(pipe, recipe.size, recipe.processors)):
            typer.echo(hint, err=True)
        return pipe


def with_options(without: Container[str] = ()) -> Callable[[Command], Command]:
    """Return a decorator that replaces a command's first parameter, `options`, with its flags.

    `without` names the recipe's fields for which the command has no use.
    """
    _, *shared = inspect.signature(Options).parameters.values()
    of_recipe = [
        shared[0].replace(
            name=name, annotation=Annotated[x.type | None, recipe_flag(name, x.group)]
        )
        for name, x in OPTIONS.items()
        if name != "prompt" and name not in without  # the prompt is an argument
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def spread(**values: Any) -> None:
            flags = {each.name: values.pop(each.name) for each in of_recipe}
            settings = {name: value for name, value in flags.items() if value not in (None, [])}
            if settings.get("loras") == ["none"]:
                settings["loras"] = []
            command(Options(settings, *(values.pop(each.name) for each in shared)), **values)

        parameters = [*[*inspect.signature(command).parameters.values()][1:], *of_recipe, *shared]
        spread.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        spread.__annotations__ = {each.name: each.annotation for each in parameters}
        return spread

    return decorate


def announce_demo(model: str) -> None:
    """Say so if a model is a bundled demo, so that nobody judges the library by its pictures."""
    from diffattn.loading import pipelines

    if model.startswith("demo:"):
        pipelines.hide_loading_bars()
        typer.echo(
            f"Using {model}, a tiny demo model that only draws red, green, blue and yellow "
            "shapes, such as circles and squares. Choose a real one with --model.",
            err=True,
        )
