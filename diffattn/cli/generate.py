"""The `generate` command, and `edit`, `story` and `inpaint`, which add a workflow to it."""

from pathlib import Path
from typing import Annotated, Any

import typer

from diffattn.cli.options import Options, flag, with_options
from diffattn.errors import SettingError
from diffattn.recipe import registry
from diffattn.recipe.formats import check_recipe_path
from diffattn.recipe.model import Recipe

Out = Annotated[
    Path | None,
    flag("FILE", "A .png, .jpg, .webp, .mp4, .webm or .gif. By default named after the prompt."),
]
SaveRecipe = Annotated[
    Path | None, flag("FILE", "Also write the output's recipe, as .yaml, .toml or .json.")
]
Settings = Annotated[
    list[str] | None,
    flag("key=value,...", "The workflow's settings; see `diffattn list`.", "--set"),
]


@with_options()
def generate(
    options: Options,
    prompt: Annotated[
        str | None, typer.Argument(help="May hold weights, as in 'a (red:1.5) circle'.")
    ] = None,
    out: Out = None,
    save_recipe: SaveRecipe = None,
) -> None:
    """Generate one picture or video. Settings that are left out take the model's defaults."""
    recipe = options.prompted_recipe(prompt, "generate 'a red circle'")
    _run_and_save(recipe, options, out, save_recipe)


@with_options(without={"strength"})
def edit(
    options: Options,
    prompt: Annotated[str, typer.Argument(help="What the picture shows.")],
    target: Annotated[str, typer.Argument(help="What it should show.")],
    settings: Settings = None,
    out: Out = None,
    save_recipe: SaveRecipe = None,
) -> None:
    """Change a picture by changing its prompt: a generated one, or with --image your own."""
    recipe = _with_workflow(options, prompt, "PromptToPrompt", settings, target=target)
    _run_and_save(recipe, options, out, save_recipe)


@with_options(without={"image", "strength", "mask", "mask_part", "chunks"})
def story(
    options: Options,
    identity: Annotated[str, typer.Argument(help="Who it is about, as in 'a fox'.")],
    scenes: Annotated[list[str], typer.Argument(help="What follows that in each scene.")],
    settings: Settings = None,
    out: Out = None,
    save_recipe: SaveRecipe = None,
) -> None:
    """Show one subject in several scenes. They are saved as OUT.png, OUT.2.png and so on."""
    recipe = _with_workflow(options, identity, "Story", settings, scenes=scenes)
    _run_and_save(recipe, options, out, save_recipe)


@with_options(without={"strength", "frames", "fps"})
def inpaint(
    options: Options,
    prompt: Annotated[str, typer.Argument(help="What the hole should show.")],
    settings: Settings = None,
    out: Out = None,
    save_recipe: SaveRecipe = None,
) -> None:
    """Repaint the part of --image that --mask marks."""
    _run_and_save(_with_workflow(options, prompt, "Inpaint", settings), options, out, save_recipe)


def _with_workflow(
    options: Options, prompt: str, name: str, texts: list[str] | None, **given: Any
) -> Recipe:
    """Return the command's recipe, set to run the workflow `name`.

    If --workflow or --recipe names a subclass of it, that is used. The workflow's settings come
    from the key=value `texts` and from `given`.
    """
    start, cls, settings = options.base_recipe(), registry.workflow_class(name), {}
    if given_workflow := options.settings.get("workflow"):
        variant, _, text = given_workflow.partition(":")
        if not issubclass(chosen := registry.workflow_class(variant), cls):
            raise SettingError(f"{chosen.__name__} is no kind of {name}. Run it with `generate`.")
        cls, texts = chosen, [text, *(texts or ())]
    elif isinstance(start.workflow, cls):
        cls, settings = type(start.workflow), dict(start.workflow)
    for text in texts or ():
        settings |= (parsed := registry.parse_settings(cls, text))
        if given.keys() & parsed.keys():
            raise SettingError(f"Cannot read {text!r}. Write settings as key=value.")
    workflow = cls.from_settings(settings | given)
    return start.overridden(**options.settings | {"prompt": prompt, "workflow": workflow})


def _run_and_save(
    wanted: Recipe, options: Options, out: Path | None, save_recipe: Path | None
) -> None:
    from diffattn.jobs.outputs import saving

    wanted.check_pictures()
    inputs = options.inputs(wanted)
    saving.check_destination(out, inputs=inputs)
    if save_recipe:
        check_recipe_path(save_recipe, inputs)

    from diffattn.jobs import generate as job

    result = job.generate(options.pipeline(wanted, out), wanted)
    files = saving.save(result, out, save_recipe, inputs)
    if result.report.entries:
        typer.echo(result.report)
    typer.echo(f"Saved {', '.join(map(str, files))} (seed {result.recipe.seed})")
