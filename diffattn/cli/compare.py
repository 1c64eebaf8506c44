"""The `compare` command, which puts a recipe's output beside the plain one."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from diffattn.cli.options import Options, flag, with_options
from diffattn.errors import SettingError


@with_options()
def compare(
    options: Options,
    prompt: Annotated[
        str | None, typer.Argument(help="May hold weights, which the plain run leaves out.")
    ] = None,
    sweep: Annotated[
        str | None,
        flag("KEY=A,B,...", "One run for each value, as in reweight.red=0,0.5,2 or guidance=2,4."),
    ] = None,
    seeds: Annotated[
        str | None, flag("A-B|A,B,...", "A row for each of these seeds, as in 0-3.")
    ] = None,
    out: Annotated[
        Path | None,
        flag("FILE", "A .png, .mp4, .webm or .gif. By default a new file named after the prompt."),
    ] = None,
) -> None:
    """Put the plain output beside a recipe's or a sweep's, with PSNR, SSIM, times and memory.

    One seed cannot tell whether a method helps, so give several with --seeds. Add --use maps:WORD
    for a row of that word's maps.
    """
    if seeds is not None and "seed" in options.settings:
        raise SettingError("--seed and --seeds both say which seeds to run. Keep one.")
    wanted = options.prompted_recipe(prompt, "compare 'a (red:2) circle'")

    from diffattn.jobs import compare as job
    from diffattn.jobs.outputs import saving

    recipes = job.variants(wanted, sweep)
    chosen = None if seeds is None else job.checked_seeds(_seeds_in(seeds))
    saving.check_destination(out, inputs=(inputs := options.inputs(wanted)))

    columns = job.compare(options.pipeline(wanted, out), recipes, chosen)
    file = job.save(columns, out, inputs)
    typer.echo(job.table(columns))
    for mean in (means := job.averaged(columns)):
        reports = (each.result.report for each in columns if each.label == mean.label)
        entries = [entry for report in reports for entry in report.entries]
        notes = (note for entry in entries for note in (entry.fidelity, *entry.notes) if note)
        for note in dict.fromkeys(notes):
            typer.echo(f"{mean.label}: {note}")
        if reason := job.why_no_faster(mean, means[0]):
            typer.echo(f"{mean.label}: little is gained, since {reason}.")
    ran = [str(row[0].seed) for row in job.by_seed(columns)]
    typer.echo(f"Saved {file} ({'seeds' if ran[1:] else 'seed'} {', '.join(ran)})")


def _seeds_in(text: str) -> Iterator[int]:
    if text.strip().isdecimal():
        raise SettingError(
            f"--seeds {text} could be a count or a seed. Give a range such as 0-3, or use --seed."
        )
    for item in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,30})\s*(?:(?:-|\.\.)\s*([0-9]{1,30})\s*)?", item)
        if not match or not (seeds := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise SettingError(f"Cannot read the seeds {text!r}. Write them as 0-3 or 1,5,9.")
        yield from seeds
