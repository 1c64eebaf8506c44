"""The `diffattn` command. Each subcommand imports torch late, so that --help is fast."""

import inspect
import logging
import os
import sys
import warnings
from typing import Any

import typer

from diffattn.cli.batch import batch
from diffattn.cli.compare import compare
from diffattn.cli.doctor import doctor
from diffattn.cli.evaluate import evaluate
from diffattn.cli.fitting import calibrate, distil, profile, tune
from diffattn.cli.generate import edit, generate, inpaint, story
from diffattn.cli.help import Command
from diffattn.cli.info import list_methods
from diffattn.cli.ui import ui
from diffattn.errors import DiffAttnError
from diffattn.jobs import interrupts

app = typer.Typer(
    help="Attention processors that stack, for stock diffusers pipelines.",
    epilog='Start with: diffattn generate "a red circle". Each command has examples in its --help.',
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # prompts are full of square brackets
    pretty_exceptions_enable=False,
)
_COMMANDS: list[Any] = [generate, edit, story, inpaint, compare, batch, evaluate, ui]
for command in (*_COMMANDS, tune, calibrate, distil, profile, list_methods, doctor):
    summary = str(inspect.getdoc(command)).partition("\n")[0]
    app.command(command.__name__.partition("_")[0], cls=Command, short_help=summary)(command)

_NOISY_LIBRARIES = ("bitsandbytes", "torchvision", "torchao", "xformers")
# The start of a notice that diffusers logs in a normal run, by logger. Its others may be about the
# output, as when a prompt is cut or a LoRA's weights go unused, so they stay.
_NOTICES = {
    "diffusers.loaders.lora_base": "No LoRA keys associated",
    "diffusers.loaders.peft": "No LoRA keys associated",
    "diffusers.models.modeling_utils": "There are modules in",
    "diffusers.configuration_utils": "The config attributes",
}


def _is_no_notice(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith(_NOTICES[record.name])


def quieten_libraries() -> None:
    """Hide other libraries' notices, and print each Python warning once, on one line."""
    for name in ("TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY"):
        os.environ.setdefault(name, "error")
    for name in _NOISY_LIBRARIES:
        logging.getLogger(name).setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module=name, append=True)  # so that -W still holds
    warnings.filterwarnings("ignore", category=FutureWarning, append=True)
    for name in _NOTICES:
        logging.getLogger(name).addFilter(_is_no_notice)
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
