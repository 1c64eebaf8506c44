from pathlib import Path
from typing import Annotated

import typer

from diffattn.cli.options import Options, option, with_options
from diffattn.errors import SettingError


@with_options
def compare(
    options: Options,
    prompt: Annotated[
        str | None, typer.Argument(help="May hold weights, which the plain run leaves out.")
    ] = None,
    sweep: Annotated[
        str | None,
        option("[NAME:]key=a,b,...", "One run for each value, as in reweight:red=0,0.5,2."),
    ] = None,
    out: Annotated[
        Path | None,
        option("FILE", "A .png, .mp4 or .gif. By default a new file named after the prompt."),
    ] = None,
) -> None:
    """Put the plain output beside a recipe's or a sweep's, with PSNR, SSIM, times and memory.

    Add --use maps:WORD for a row of that word's maps.
    """
    if prompt is None and options.recipe is None:
        raise SettingError("Give a prompt, as in: diffattn compare 'a (red:2) circle'")

    from diffattn.jobs import compare as job
    from diffattn.jobs.outputs import saving

    given = options.settings() | ({} if prompt is None else {"prompt": prompt})
    wanted = options.start().overridden(**given)
    if wanted.prompt is None:
        raise SettingError(f"{options.recipe} holds no prompt. Give one on the command line.")
    recipes = job.variants(wanted, sweep)
    saving.check_destination(out or saving.unused_path("output", ".png"))

    columns = job.compare(options.pipeline(wanted, out), recipes)
    file = job.save(columns, out)
    typer.echo(job.table(columns))
    for column in columns:
        for entry in column.result.report.entries:
            for note in entry.notes:
                typer.echo(f"{column.label}: {note}")
        if reason := job.why_no_faster(column, columns[0]):
            typer.echo(f"{column.label}: little is gained, since {reason}.")
    typer.echo(f"Saved {file} (seed {columns[0].result.recipe.seed})")
