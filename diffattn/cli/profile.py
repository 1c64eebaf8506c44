"""The command that finds the heads worth steering."""

import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from diffattn.cli.fitting import Prompts, pipeline_for, recipe_of, samples_of
from diffattn.cli.options import Options, option, with_options
from diffattn.errors import SettingError


@with_options
def profile(
    options: Options,
    prompts: Prompts,
    out: Annotated[Path, option("FILE", "The recipe to write: .yaml, .toml or .json.")],
    count: Annotated[int, option("N", "How many heads to keep.", min=1)],
    score: Annotated[
        Path | None,
        option(
            "FILE.py",
            "Run this file, and rate outputs by its score(frames, prompt); higher is better. By "
            "default: by their likeness to steering all heads.",
        ),
    ] = None,
) -> None:
    """Find the heads in which the last --use steers best, and write a recipe that keeps to them."""
    from diffattn.extend.settings import changed
    from diffattn.fitting import profile as workflow
    from diffattn.recipe.formats import check_recipe_path

    recipe = recipe_of(options)
    check_recipe_path(out, options.inputs(recipe))
    if not recipe.processors:
        raise SettingError("Name the processor to profile, as in --use reweight:cat=4.")
    *others, steering = recipe.processors
    rate = _read_score(score) if score else None
    pipe = pipeline_for(options, recipe, options.device)
    heads = workflow.heads_of(pipe, steering)
    workflow.check_count(count, heads)
    typer.echo(f"Trying {len(heads)} heads, with a generation each for each prompt.", err=True)
    scores = (
        _rated(rate, sample, prompt) if rate else workflow.likeness(sample, steering)
        for sample, prompt in zip(
            samples_of(pipe, recipe.changed(processors=others), prompts), prompts, strict=True
        )
    )
    best = workflow.profile_heads(pipe, [(steering, each) for each in scores]).best(count)
    recipe.changed(processors=[*others, changed(steering, heads=best)]).save(out)
    typer.echo(f"Saved {out}, with heads={best}.")


def _read_score(path: Path) -> Callable[..., float]:
    path = path.expanduser()
    is_there = path.suffix == ".py" and path.is_file()
    if not (is_there and callable(score := runpy.run_path(str(path)).get("score"))):
        raise SettingError(f"{path} should be a .py file that defines score(frames, prompt).")
    return score


def _rated(rate: Callable[..., float], sample: Any, prompt: str) -> Callable[[Any], float]:
    """`frames` is a list of PIL images, of which a picture has one."""
    from diffattn.images.heat import as_image

    return lambda added: rate([as_image(frame) for frame in sample(added)[0]], prompt)
