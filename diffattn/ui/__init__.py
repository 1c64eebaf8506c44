"""The web page for trying processors, which needs Gradio from the `ui` extra."""
