"""Serving the page, to this machine alone unless asked otherwise."""

import contextlib
import hmac
import os
import tempfile
from collections.abc import Iterator

import gradio as gr

from diffattn.errors import SettingError
from diffattn.ui.page import Page, head
from diffattn.ui.runner import Studio


@contextlib.contextmanager
def serving(
    studio: Studio,
    host: str = "127.0.0.1",
    port: int | None = None,
    password: str | None = None,
    share: bool = False,
) -> Iterator[gr.Blocks]:
    def admits(_: str, given: str) -> bool:
        return hmac.compare_digest(given.encode(), str(password).encode())

    os.environ.setdefault("GRADIO_ANALYTICS_ENABLED", "False")
    with contextlib.ExitStack() as undo:
        # Visitors can fetch whatever lies in Gradio's folder, which other programs share.
        if "GRADIO_TEMP_DIR" not in os.environ:
            os.environ["GRADIO_TEMP_DIR"] = undo.enter_context(tempfile.TemporaryDirectory())
            undo.callback(os.environ.pop, "GRADIO_TEMP_DIR")
        page = Page(studio)
        blocks = page.blocks
        undo.callback(page.desk.runs.close)
        try:
            blocks.launch(
                server_name=host,
                server_port=port,
                share=share,
                auth=admits if password else None,
                auth_message="Give any user name, and the password.",
                max_file_size="64mb",
                theme=_theme(),
                head=head(),
                footer_links=[],
                enable_monitoring=False,
                run_history=False,
                mcp_server=False,
                ssr_mode=False,
                prevent_thread_lock=True,
                quiet=True,
            )
        except OSError:
            raise SettingError(
                f"Cannot listen on {host}{f':{port}' if port else ''}. Choose another port or host."
            ) from None
        undo.callback(blocks.close, verbose=False)
        yield blocks


def _theme() -> gr.Theme:
    fonts = (gr.themes.LocalFont("IBM Plex Sans", weights=(400, 700)), "system-ui", "sans-serif")
    theme = gr.themes.Default(primary_hue="indigo", neutral_hue="slate", font=fonts)
    return theme.set(body_text_color_subdued="*neutral_500", block_info_text_color="*neutral_500")
