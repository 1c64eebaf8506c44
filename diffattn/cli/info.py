"""The command `list`."""

import inspect
import textwrap
from typing import Annotated, Any

import typer

from diffattn.cli.options import Plugins
from diffattn.extend import Workflow
from diffattn.recipe import registry, verdicts

_FOOTER = """\
Add a method with --use, as in --use reweight:red=1.5, or one marked * with --workflow.
`diffattn list NAME` shows its settings and its evidence. The demo models are tiny."""


def list_methods(
    name: Annotated[str | None, typer.Argument(help="Show this one alone, in full.")] = None,
    plugin: Plugins = None,
) -> None:
    """Show the methods, with the recommended ones first, or one method's settings."""
    if name:
        _show(registry.named(name, registry.all_classes(), "processor or workflow"))
        return
    entries: dict[str, Any] = verdicts.built_in() | {
        key: {"summary": _first_line(cls), "is_workflow": issubclass(cls, Workflow)}
        for key, cls in registry.user_classes().items()
    }
    for heading, names in verdicts.groups().items():
        typer.secho(heading, bold=True)
        labels = {key: key + "*" * entries[key]["is_workflow"] for key in names}
        if heading == verdicts.RESEARCH:
            typer.echo(_wrapped(", ".join(labels.values())))
            continue
        for key, label in labels.items():
            typer.echo(_wrapped(entries[key]["summary"], label, 18))
    typer.echo(_FOOTER)


def _first_line(cls: type) -> str:
    return (inspect.getdoc(cls) or "").partition("\n")[0]


def _wrapped(text: str, label: str = "", indent: int = 2) -> str:
    """Wrap a text in a column that starts at `indent`, with any label to its left."""
    start = f"  {label} ".ljust(indent) if label else " " * indent
    return textwrap.fill(text, 100, initial_indent=start, subsequent_indent=" " * indent) or start


def _show(cls: Any) -> None:
    typer.secho(cls.__name__, bold=True, nl=False)
    typer.echo(f": {inspect.getdoc(cls) or ''}\n")
    for each in verdicts.details(cls):
        typer.echo(_wrapped(each))
    flag = "--workflow" if issubclass(cls, Workflow) else "--use"
    needs = "".join(f", and give --{each}" for each in getattr(cls, "needs", ()))
    typer.echo(f"\n  Add it with {flag} {cls.__name__.lower()}:key=value,...{needs}.")
    for key in registry.setting_names(cls):
        field = cls.model_fields[key]
        rest = " (required)" if field.is_required() else f"={registry.default_text(field)}"
        typer.echo(_wrapped(field.description or "", key + rest, 28))
    typer.echo()
