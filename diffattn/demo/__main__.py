"""`python -m diffattn.demo`: show four processors on the bundled models."""

import logging
import os
from pathlib import Path

import typer


def main(out: Path = Path("outputs/demo.png")) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    from diffattn.demo.showcase import CLIP, PICTURES, showcase
    from diffattn.jobs import compare
    from diffattn.loading import pipelines

    pipelines.hide_loading_bars()
    of_clips, of_pictures = (pipelines.load(x.model, device="cpu") for x in (CLIP, PICTURES[0]))
    for pipe in (of_clips, of_pictures):
        pipe.set_progress_bar_config(disable=True)
    out.parent.mkdir(parents=True, exist_ok=True)

    typer.echo(f"Generating {CLIP.prompt!r} on 8,192 tokens, plain and with Piecewise.")
    clips = compare.compare(of_clips, compare.variants(CLIP.recipe), seeds=[0])
    typer.echo(f"{compare.table(clips)}\nSaved {compare.save(clips, out.with_suffix('.gif'))}")

    typer.echo("Generating pictures, plain and with Reweight, DeLeak and HighResolution.")
    showcase(of_pictures, *clips).save(out)
    typer.echo(f"Saved {out}")


if __name__ == "__main__":
    typer.run(main)
