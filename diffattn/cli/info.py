"""The command `list`."""

import inspect
import textwrap
from typing import Annotated, Any

import typer

from diffattn.cli.options import Plugins
from diffattn.recipe import registry, verdicts

_EXAMPLES = """\
Verdicts are from tiny bundled models, at the defaults. [Brackets] are 95% intervals of the change.

Examples: --use reweight:red=2,blue=0.5 --use deleak:circle,square --use piecewise:density=0.25
          --workflow inpaint:margin=2 --image photo.png --mask hole.png"""


def list_methods(
    name: Annotated[str | None, typer.Argument(help="Show this one alone, in full.")] = None,
    plugin: Plugins = None,
) -> None:
    """Show the processors and the workflows, with their settings."""
    if name:
        _show(registry.named(name, registry.all_classes(), "processor or workflow"), in_full=True)
        return
    groups = {
        "Processors, for --use": registry.processor_classes().values(),
        "Workflows, for --workflow": registry.workflow_classes().values(),
    }
    for title, classes in groups.items():
        typer.secho(f"{title}\n", underline=True)
        for cls in classes:
            _show(cls, in_full=False)
    typer.echo(_EXAMPLES)


def _show(cls: Any, in_full: bool) -> None:
    description = inspect.getdoc(cls) or "\n"
    typer.secho(cls.__name__, bold=True, nl=False)
    typer.echo(f": {description if in_full else description.splitlines()[0]}")
    typer.echo(textwrap.indent(textwrap.fill(verdicts.summary(cls), 98), "  "))
    if needs := getattr(cls, "needs", ()):
        typer.echo(f"  It needs {' and '.join(f'--{each}' for each in needs)}.")
    for key in registry.setting_names(cls):
        field = cls.model_fields[key]
        rest = " (required)" if field.is_required() else f"={registry.default_text(field)}"
        label = f"  {key}{rest}"
        wrapper = textwrap.TextWrapper(100, f"{label:<27} ", " " * 28)
        typer.echo(wrapper.fill(field.description or "") or label)
    typer.echo()
