"""The `batch` command, which generates every row of a file."""

import contextlib
import gc
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import typer

from diffattn.cli.options import Options, announce_demo, flag, with_options
from diffattn.errors import SettingError


@with_options()
def batch(
    options: Options,
    file: Annotated[
        Path,
        typer.Argument(help="One prompt per line; or CSV, TSV, XLSX, JSON (Lines), YAML or TOML."),
    ],
    out: Annotated[Path | None, flag("DIR", "The folder for outputs and manifest.jsonl.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the file and print its jobs as JSON Lines.")
    ] = False,
    sweep: Annotated[
        list[str] | None,
        flag(
            "KEY=A,B,...",
            "Run every row with each value, as in seed=1-4 or piecewise.density=0.5,1. Repeatable.",
        ),
    ] = None,
    baseline: Annotated[
        bool,
        flag(
            "", "Add a plain run for each prompt and seed, for `diffattn evaluate`.", "--baseline"
        ),
    ] = False,
    batch_size: Annotated[
        int | None, flag("N", "Most jobs at once; by default 4 pictures or 1 video.", min=1)
    ] = None,
    format: Annotated[
        Literal["png", "jpg", "webp", "webm"],
        flag("png|jpg|webp|webm", "By default png, or mp4 for videos. webm is lossless."),
    ] = "png",
    encoding: Annotated[
        str | None, flag("NAME", "The file's, such as cp1251. By default it is detected.")
    ] = None,
) -> None:
    """Generate every row of a file. The options are defaults for rows. Run it again to resume."""
    if out is None and not dry_run:
        raise SettingError("Name the folder for the outputs, as in --out pictures.")

    with _no_garbage_collection():
        from diffattn.jobs.batch.plan import plan

        jobs = plan(file, options.base_recipe(), options.settings, sweep or (), encoding)
        if baseline:
            from diffattn.jobs.batch.baselines import with_baselines  # which imports torch

            jobs = with_baselines(jobs)
    if dry_run or out is None:
        sys.stdout.writelines(f"{job.as_json()}\n" for job in jobs)
        return

    from diffattn import files
    from diffattn.jobs.batch import output_folder, runner
    from diffattn.jobs.batch.workers import Workers
    from diffattn.jobs.outputs import manifest

    for name in (manifest.NAME, output_folder.FAILURES):
        files.check_writable(out / name, inputs=[file])
    workers = Workers()
    announce_demo(jobs[0].setup.recipe.model)
    try:
        machine = (options.device, options.offload, options.compile)
        outcome = runner.run(jobs, out, workers, batch_size, *machine, f".{format}", baseline)
    except KeyboardInterrupt:
        typer.echo("Stopped. Run the same command to finish.", err=True)
        raise typer.Exit(130) from None
    workers.close()
    if workers.is_first:
        found = f", found {outcome.found:,} already made" if outcome.found else ""
        typer.echo(f"Made {outcome.made:,}{found}. Open {out / output_folder.SHEET}")
        if baseline:
            typer.echo(f"For tables and a grid, run: diffattn evaluate {shlex.quote(str(out))}")
    if outcome.failed and workers.is_first:
        raise SettingError(
            f"{outcome.failed:,} of {len(jobs):,} jobs failed; see {out / output_folder.FAILURES}. "
            "Running again retries only those."
        )


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Pause the garbage collector, which would keep scanning a large file's parsed rows."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
