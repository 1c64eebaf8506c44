"""Short forms of `generate --workflow`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from diffattn.cli.generate import Out, SaveRecipe, run_and_save
from diffattn.cli.options import Options, with_options
from diffattn.errors import SettingError

if TYPE_CHECKING:
    from diffattn.recipe.model import Recipe

Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="key=value,...", help="The workflow's settings; see `diffattn list`."
    ),
]


@with_options
def edit(
    options: Options,
    prompt: Annotated[str, typer.Argument(help="What the picture shows.")],
    target: Annotated[str, typer.Argument(help="What it should show.")],
    settings: Settings = None,
    out: Out = None,
    save_recipe: SaveRecipe = None,
) -> None:
    """Change a picture by changing its prompt: a generated one, or with --image your own."""
    recipe = _recipe(options, prompt, "PromptToPrompt", settings, target=target)
    run_and_save(recipe, options, out, save_recipe)


@with_options
def story(
    options: Options,
    identity: Annotated[str, typer.Argument(help="Who it is about, as in 'a fox'.")],
    scenes: Annotated[list[str], typer.Argument(help="What follows that in each scene.")],
    settings: Settings = None,
    out: Out = None,
    save_recipe: SaveRecipe = None,
) -> None:
    """Show one subject in several scenes. They are saved as OUT.png, OUT.2.png and so on."""
    recipe = _recipe(options, identity, "Story", settings, scenes=scenes)
    run_and_save(recipe, options, out, save_recipe)


@with_options
def inpaint(
    options: Options,
    prompt: Annotated[str, typer.Argument(help="What the hole should show.")],
    settings: Settings = None,
    out: Out = None,
    save_recipe: SaveRecipe = None,
) -> None:
    """Repaint the part of --image that --mask marks."""
    run_and_save(_recipe(options, prompt, "Inpaint", settings), options, out, save_recipe)


def _recipe(
    options: Options, prompt: str, name: str, texts: list[str] | None, **given: Any
) -> "Recipe":
    """--workflow may name a variant of the command's workflow, and a recipe may hold one."""
    from diffattn.recipe import catalogue

    start, cls, settings = options.start(), catalogue.workflow_class(name), {}
    if options.workflow:
        variant, _, text = options.workflow.partition(":")
        if not issubclass(chosen := catalogue.workflow_class(variant), cls):
            raise SettingError(f"{chosen.__name__} is no kind of {name}. Run it with `generate`.")
        cls, texts = chosen, [text, *(texts or ())]
    elif isinstance(start.workflow, cls):
        cls, settings = type(start.workflow), dict(start.workflow)
    for text in texts or ():
        settings |= (parsed := catalogue.parse_settings(cls, text))
        if given.keys() & parsed.keys():
            raise SettingError(f"Cannot read {text!r}. Write settings as key=value.")
    workflow = cls.from_settings(settings | given)
    return start.overridden(**options.settings() | {"prompt": prompt, "workflow": workflow})
