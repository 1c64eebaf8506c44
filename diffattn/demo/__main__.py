"""`python -m diffattn.demo`: show the processors on the bundled models."""

import logging
import os
from pathlib import Path

import typer


def main(out: Path = Path("outputs/demo.png"), seed: int = 0) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    from diffattn.demo.showcase import FAST_CLIP, PROMPT, showcase
    from diffattn.jobs import compare
    from diffattn.loading import pipelines

    pipelines.hide_loading_bars()
    pipe = pipelines.load("demo:dit", device="cpu")
    pipe.set_progress_bar_config(disable=True)
    typer.echo(f"Generating {PROMPT!r} with the bundled demo model, six times.")
    page, report = showcase(pipe, seed)
    out.parent.mkdir(parents=True, exist_ok=True)
    page.save(out)
    typer.echo(f"{report}\nSaved {out}; ± is the largest change to a pixel, out of 255.")

    typer.echo(f"\nGenerating {FAST_CLIP.prompt!r} on 8,192 tokens, plain and with Piecewise.")
    pipe = pipelines.load(str(FAST_CLIP.model), device="cpu")
    pipe.set_progress_bar_config(disable=True)
    columns = compare.compare(pipe, compare.variants(FAST_CLIP.changed(seed=seed)))
    typer.echo(f"{compare.table(columns)}\nSaved {compare.save(columns, out.with_suffix('.gif'))}")


if __name__ == "__main__":
    typer.run(main)
