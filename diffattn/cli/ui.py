import importlib.util
import time
import webbrowser
from typing import Annotated

import typer

from diffattn.cli.options import Compile, Device, Dtype, Offload, Plugins, option
from diffattn.errors import SettingError


def ui(
    model: Annotated[
        list[str] | None, option("M", "Offer this model beside the bundled ones. Repeatable.")
    ] = None,
    lora: Annotated[list[str] | None, option("NAME", "Offer this LoRA. Repeatable.")] = None,
    embedding: Annotated[
        list[str] | None, option("WORD.safetensors", "Offer this textual inversion. Repeatable.")
    ] = None,
    part: Annotated[
        list[str] | None, option("[NAME=]SOURCE", "Offer this part. Repeatable.")
    ] = None,
    base: Annotated[
        list[str] | None, option("REPO", "Offer this base for single files. Repeatable.")
    ] = None,
    ip_adapter: Annotated[
        list[str] | None, option("SOURCE", "Offer this IP-Adapter. Repeatable.")
    ] = None,
    plugin: Plugins = None,
    host: Annotated[str, option("ADDRESS", "127.0.0.1 by default: this machine.")] = "127.0.0.1",
    port: Annotated[
        int | None, option("N", "By default the first free one from 7860.", min=1, max=65535)
    ] = None,
    password: Annotated[
        str | None, option("TEXT", "Ask visitors for it.", envvar="DIFFATTN_PASSWORD")
    ] = None,
    share: Annotated[
        bool, typer.Option("--share", help="Also open a public link through Gradio's servers.")
    ] = False,
    browser: Annotated[bool, typer.Option("--browser", help="Open the page at once.")] = False,
    device: Device = None,
    dtype: Dtype = None,
    offload: Offload = None,
    compile: Compile = False,
) -> None:
    """Serve a page for trying processors, with plain and processed results side by side."""
    if importlib.util.find_spec("gradio") is None:
        raise SettingError("The page needs Gradio. In diffattn's folder: pip install '.[ui]'")
    if password == "":
        raise SettingError("The password is empty. Give one, or leave the option out.")

    from diffattn.loading import pipelines
    from diffattn.ui.runner import Studio
    from diffattn.ui.serve import serving

    if not model:
        pipelines.hide_loading_bars()
    offers = (model or (), lora or (), embedding or ())
    further = (part or (), base or (), ip_adapter or ())
    studio = Studio(*offers, device, dtype, offload, compile, *further)
    studio.pipeline(studio.default)  # so that a mistake shows here, and not in the page
    if not password and (share or host not in ("127.0.0.1", "localhost", "::1")):
        typer.echo("warning: others can reach this page. Consider --password.", err=True)
    with serving(studio, host, port, password, share) as page:
        addresses = " or ".join(filter(None, (page.local_url, page.share_url)))
        typer.echo(f"Open {addresses} in a browser. Ctrl-C stops the page.")
        if browser:
            webbrowser.open(str(page.local_url))
        while True:
            time.sleep(3600)
