"""The command `doctor`."""

import itertools
from typing import Annotated

import typer

from diffattn.cli.options import Device, Plugins


def doctor(
    model: Annotated[
        str | None, typer.Argument(help="Also show its offloading, and which processors fit it.")
    ] = None,
    device: Device = None,
    plugin: Plugins = None,
) -> None:
    """Show the device, dtype and backend that you will get, and check and time the kernel.

    It reads no weights. Paste its output into a bug report.
    """
    from diffattn.jobs import doctor as job
    from diffattn.loading import devices

    target, has_faults = devices.choose_device(device), False
    of_model = () if model is None else job.fit(model, target)
    for name, text, is_fault in itertools.chain(job.machine(target), of_model):
        typer.echo(f"{name:<16}  {text}")
        has_faults |= is_fault
    raise typer.Exit(int(has_faults))
