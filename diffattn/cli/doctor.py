"""The command `doctor`."""

from typing import Annotated

import typer

from diffattn.cli.options import Plugins


def doctor(
    model: Annotated[
        str | None, typer.Argument(help="Also show which processors fit this model.")
    ] = None,
    plugin: Plugins = None,
) -> None:
    """Show versions, check the kernels, and say what works on a model, without its weights."""
    from diffattn.jobs import doctor as job

    sections = {"Versions": job.versions, "Kernel backends": job.kernel_backends}
    if model is not None:
        sections[model] = lambda: job.fit(model)
    has_faults = False
    for title, examine in sections.items():
        findings = examine()
        typer.secho(title, bold=True)
        for name, text, is_fault in findings:
            typer.echo(f"  {name:<14}  {text}")
            has_faults |= is_fault
    raise typer.Exit(int(has_faults))
