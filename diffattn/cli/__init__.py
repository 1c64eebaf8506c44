"""The `diffattn` command. Each subcommand imports torch late, so that --help is fast."""

import os
import sys
import warnings
from typing import Any

import typer

from diffattn.cli.batch import batch
from diffattn.cli.compare import compare
from diffattn.cli.doctor import doctor
from diffattn.cli.fitting import calibrate, distil, profile, tune
from diffattn.cli.generate import edit, generate, inpaint, story
from diffattn.cli.info import list_methods
from diffattn.cli.ui import ui
from diffattn.errors import DiffAttnError
from diffattn.jobs import interrupts

app = typer.Typer(
    help="Attention processors that stack, for stock diffusers pipelines.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # prompts are full of square brackets
    pretty_exceptions_enable=False,
)
for command in (generate, edit, story, inpaint, batch, compare, ui):
    app.command()(command)
for command in (tune, calibrate, distil, profile, doctor):
    app.command()(command)
app.command("list")(list_methods)


def quieten_libraries() -> None:
    """Hide transformers' warnings, and print each Python warning once, on one line."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

    shown: set[str] = set()

    def one_line(message: Any, *_: Any, **__: Any) -> str:
        """Format a warning as one line, or return "" if the same text was shown before.

        Python's own filter for repeats is not enough, since it forgets them when filters change.
        """
        line = "" if str(message) in shown else f"warning: {message}\n"
        shown.add(str(message))
        return line

    warnings.formatwarning = one_line


def main() -> None:
    quieten_libraries()
    try:
        with interrupts.handled():
            app()
    except (DiffAttnError, OSError) as error:
        typer.echo(f"error: {error}", err=True)
        sys.exit(1)
