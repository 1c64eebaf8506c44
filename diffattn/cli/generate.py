from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from diffattn.cli.options import Options, option, with_options
from diffattn.errors import SettingError

if TYPE_CHECKING:
    from diffattn.recipe.model import Recipe

Out = Annotated[
    Path | None,
    option(
        "FILE", "A .png, .jpg, .webp, .mp4 or .gif. By default a new one named after the prompt."
    ),
]
SaveRecipe = Annotated[
    Path | None, option("FILE", "Also write the output's recipe, as .yaml, .toml or .json.")
]


@with_options
def generate(
    options: Options,
    prompt: Annotated[
        str | None, typer.Argument(help="May hold weights, as in 'a (red:1.5) circle'.")
    ] = None,
    out: Out = None,
    save_recipe: SaveRecipe = None,
) -> None:
    """Generate one picture or video. Settings that are left out take the model's defaults."""
    if prompt is None and options.recipe is None:
        raise SettingError("Give a prompt, as in: diffattn generate 'a red circle'")
    given = options.settings() | ({} if prompt is None else {"prompt": prompt})
    wanted = options.start().overridden(**given)
    if wanted.prompt is None:
        raise SettingError(f"{options.recipe} holds no prompt. Give one on the command line.")
    run_and_save(wanted, options, out, save_recipe)


def run_and_save(
    wanted: "Recipe", options: Options, out: Path | None, save_recipe: Path | None
) -> None:
    from diffattn.jobs.outputs import saving
    from diffattn.recipe.formats import check_recipe_path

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
