"""The `evaluate` command, which turns a batch's folder into tables and a grid."""

from pathlib import Path
from typing import Annotated

import typer

from diffattn.cli.options import Plugins, flag
from diffattn.errors import SettingError


def evaluate(
    folder: Annotated[Path, typer.Argument(help="The --out folder of a batch.")],
    score: Annotated[
        Path | None,
        flag(
            "FILE.py",
            "Run this file, and rate each output by its score(frames, prompt). That gets a list of "
            "PIL images, and returns a number or a dictionary of numbers. Higher is better: a "
            "method helps if the interval of the score's _change column lies above zero.",
        ),
    ] = None,
    out: Annotated[Path | None, flag("DIR", "Write the three files here instead.")] = None,
    plugin: Plugins = None,
) -> None:
    """Measure a batch's outputs against their baselines.

    It writes metrics.csv with a row for each output, summary.csv with the means and 95% intervals
    of each variant, and grid.png into the folder. No model is loaded, and the batch may be running.
    """
    from diffattn.jobs.evaluate import run

    summary, failed = run.evaluate(folder, out := out or folder, score)
    typer.echo(f"{summary}\n± is half a 95% interval, over prompts or, for one prompt, over seeds.")
    typer.echo(f"Saved {', '.join(str(out / name) for name in run.NAMES)}")
    if failed:
        raise SettingError(
            f"The score failed on {failed:,} outputs, which the column `error` marks. Mend "
            f"{score}, whose score(frames, prompt) gets a list of PIL images, and evaluate again."
        )
