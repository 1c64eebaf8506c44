"""The `diffattn` command. Each subcommand imports torch late, so that --help is instant."""

import os
import sys
import warnings
from typing import Any

import typer

from diffattn.cli.batch import batch
from diffattn.cli.compare import compare
from diffattn.cli.doctor import doctor
from diffattn.cli.fitting import calibrate, distil, tune
from diffattn.cli.generate import generate
from diffattn.cli.listing import list_methods
from diffattn.cli.profile import profile
from diffattn.cli.ui import ui
from diffattn.cli.workflows import edit, inpaint, story
from diffattn.errors import DiffAttnError
from diffattn.jobs import interrupts

app = typer.Typer(
    help="Attention processors that stack, for stock diffusers pipelines.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # prompts are full of square brackets
    pretty_exceptions_enable=False,
)
app.command("generate")(generate)
app.command("edit")(edit)
app.command("story")(story)
app.command("inpaint")(inpaint)
app.command("batch")(batch)
app.command("compare")(compare)
app.command("ui")(ui)
app.command("tune")(tune)
app.command("calibrate")(calibrate)
app.command("distil")(distil)
app.command("profile")(profile)
app.command("doctor")(doctor)
app.command("list")(list_methods)


def quieten_libraries() -> None:
    """Keep standard error for our progress bar and for what the user must know."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

    said: set[str] = set()

    def one_line(message: Any, *_: Any, **__: Any) -> str:
        """Python forgets what it has shown whenever a library touches the filters."""
        line = "" if str(message) in said else f"warning: {message}\n"
        said.add(str(message))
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
