"""The `ui` command, which serves the page."""

import importlib.util
import time
import webbrowser
from typing import Annotated

import typer

from diffattn.cli.options import Compile, Device, Offload, Plugins, flag, recipe_flag
from diffattn.errors import SettingError

Offered = list[str] | None


def ui(
    model: Annotated[Offered, flag("M", "Offer this model beside the demos. Repeatable.")] = None,
    lora: Annotated[Offered, flag("NAME", "Offer this LoRA. Repeatable.")] = None,
    embedding: Annotated[
        Offered, flag("WORD.safetensors", "Offer this textual inversion. Repeatable.")
    ] = None,
    part: Annotated[Offered, flag("[NAME=]SOURCE", "Offer this component. Repeatable.")] = None,
    base: Annotated[Offered, flag("REPO", "Offer this base for single files. Repeatable.")] = None,
    ip_adapter: Annotated[Offered, flag("SOURCE", "Offer this IP-Adapter. Repeatable.")] = None,
    plugin: Plugins = None,
    host: Annotated[str, flag("ADDRESS", "127.0.0.1 by default: this machine.")] = "127.0.0.1",
    port: Annotated[
        int | None, flag("N", "By default the first free one from 7860.", min=1, max=65535)
    ] = None,
    password: Annotated[
        str | None, flag("TEXT", "Ask visitors for it.", envvar="DIFFATTN_PASSWORD")
    ] = None,
    share: Annotated[
        bool, typer.Option("--share", help="Also open a public link through Gradio's servers.")
    ] = False,
    browser: Annotated[bool, typer.Option("--browser", help="Open the page at once.")] = False,
    device: Device = None,
    dtype: Annotated[str | None, recipe_flag("dtype")] = None,
    offload: Offload = None,
    compile: Compile = False,
) -> None:
    """Serve a page for trying processors, with plain and processed results side by side."""
    if importlib.util.find_spec("gradio") is None:
        raise SettingError("The page needs Gradio. In diffattn's folder: pip install '.[ui]'")
    if password == "":
        raise SettingError("The password is empty. Give one, or leave the option out.")

    from diffattn.loading import pipelines
    from diffattn.ui.page import serving
    from diffattn.ui.runner import Runner

    if not model:
        pipelines.hide_loading_bars()
    offers = (model or (), lora or (), embedding or (), part or (), base or (), ip_adapter or ())
    runner = Runner(*offers, device, dtype, offload, compile)
    runner.pipeline(runner.default)  # so that a mistake shows here, and not in the page
    if not password and (share or host not in ("127.0.0.1", "localhost", "::1")):
        typer.echo("warning: others can reach this page. Consider --password.", err=True)
    with serving(runner, host, port, password, share) as page:
        addresses = " or ".join(filter(None, (page.local_url, page.share_url)))
        typer.echo(f"Open {addresses} in a browser. Ctrl-C stops the page.")
        if browser:
            webbrowser.open(str(page.local_url))
        while True:
            time.sleep(3600)
