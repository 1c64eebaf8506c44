"""The commands that fit a method to one model: tune, calibrate, distil and profile."""

import dataclasses
import functools
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from diffattn import files
from diffattn.cli.options import Options, flag, with_options
from diffattn.errors import SettingError
from diffattn.extend.settings import changed
from diffattn.protocols import Pipeline
from diffattn.recipe import registry, stored
from diffattn.recipe.emphasis import without_markup
from diffattn.recipe.formats import check_recipe_path
from diffattn.recipe.model import Recipe

_OF_WORKFLOWS = {"workflow", "mask", "mask_part"}
Prompts = Annotated[
    list[str], typer.Argument(help="A few that are like those you will use.", show_default=False)
]
RecipeFile = Annotated[Path, flag("FILE", "The recipe to write: .yaml, .toml or .json.")]
Tensors = Annotated[Path, flag("FILE", "The .safetensors file to write.")]


@with_options(without=_OF_WORKFLOWS)
def tune(
    options: Options,
    prompts: Prompts,
    out: RecipeFile,
    psnr: Annotated[
        float | None,
        flag("DB", "As fast as possible with at least this PSNR on every seed.", min=0),
    ] = None,
    speedup: Annotated[
        float | None,
        flag("X", "As faithful as possible at this speed-up of a generation.", min=1),
    ] = None,
    density: Annotated[
        float | None, flag("X", "As faithful as possible at this mean density.", min=0, max=1)
    ] = None,
    checks: Annotated[
        int, flag("N", "Seeds on which to check each prompt; 4 by default.", min=1, max=1000)
    ] = 4,
) -> None:
    """Choose a sparse method and density for each layer and range of steps, and write a recipe."""
    given = {"psnr": psnr, "speedup": speedup, "density": density}
    goals: list[Any] = [each for each in given.items() if each[1] is not None]
    if len(goals) != 1 or not goals[0][1] >= 0:
        raise SettingError("Give one goal: --psnr 30, --speedup 1.5 or --density 0.25.")

    from diffattn.fitting.tune import Tuner

    recipe = options.full_recipe()
    check_recipe_path(out, options.inputs(recipe))
    if any(each.required_kernel() for each in recipe.processors):
        raise SettingError(
            "tune chooses the kernels itself. Leave out the processors that need one."
        )
    pipe = _load(options, recipe)
    tuner = Tuner(_samplers(pipe, recipe, prompts), functools.partial(typer.echo, err=True))
    ((goal, value),) = goals
    tuned = tuner.meet(goal, value, _samplers(pipe, recipe, [*prompts] * checks, len(prompts)))
    outputs = len(prompts) * checks
    figures = {name: round(x, 3) for name, x in tuned._asdict().items() if name != "processors"}
    record = {"goal": goal, "target": value, "outputs": outputs, **figures}
    recipe.changed(processors=[*recipe.processors, *tuned.processors], tuned=record).save(out)
    if tuned.processors:
        typer.echo(
            f"Saved {out}: mean density {tuned.density:.3f}, and {tuned.speedup:.2f}× as fast. On "
            f"{outputs} other seeds the worst PSNR against dense was {tuned.worst_psnr:.1f} dB, "
            f"and the mean {tuned.mean_psnr:.1f} dB."
        )
    else:
        typer.echo(
            f"Saved {out}, which is dense: here no sparse method is both faster and good enough."
        )


@with_options(without=_OF_WORKFLOWS)
def calibrate(
    options: Options,
    prompts: Prompts,
    out: Tensors,
    density: Annotated[float, flag("X", "The share to keep; 0.125 by default.")] = 0.125,
) -> None:
    """Find the thresholds for --use block-threshold or --use top-theta."""
    from diffattn.fitting import calibrate as fitting
    from diffattn.processors.sparse.thresholds import Calibrated

    recipe, method = _method_to_fit(options, Calibrated, "block-threshold or top-theta", out)
    pipe = _load(options, recipe)
    thresholds = fitting.calibrate(_samplers(pipe, recipe, prompts), method, density)
    with files.atomically(out) as partial:
        thresholds.write(partial, model=_model_name(recipe), density=density)
    _say_how_to_use(method, calibration=out)


@with_options(without=_OF_WORKFLOWS)
def distil(
    options: Options,
    prompts: Prompts,
    out: Tensors,
    updates: Annotated[int, flag("N", "Training steps; 400 by default.", min=1)] = 400,
    learning_rate: Annotated[float, flag("X", "0.003 by default.", min=0, max=1)] = 0.003,
) -> None:
    """Train the learned parts of --use sla or --use rehyat. It works under `accelerate launch`."""
    from accelerate import Accelerator

    from diffattn.fitting import distil as fitting
    from diffattn.processors.sparse.learned import Learned

    recipe, method = _method_to_fit(options, Learned, "sla or rehyat", out)
    accelerator = Accelerator(cpu=options.device == "cpu")
    if accelerator.num_processes > 1:
        options = dataclasses.replace(options, device=str(accelerator.device))
    pipe = _load(options, recipe)
    samples = _samplers(pipe, recipe, prompts)
    weights, errors = fitting.distil(pipe, samples, method, accelerator, updates, learning_rate)
    if accelerator.is_main_process:
        with files.atomically(out) as partial:
            weights.write(partial, model=_model_name(recipe), updates=updates)
        typer.echo(
            "On its training data, the denoiser's error went from {:.2%} to {:.2%}.".format(*errors)
        )
        _say_how_to_use(method, checkpoint=out)
    accelerator.end_training()


@with_options(without=_OF_WORKFLOWS)
def profile(
    options: Options,
    prompts: Prompts,
    out: RecipeFile,
    count: Annotated[int, flag("N", "How many heads to keep.", min=1)],
    score: Annotated[
        Path | None,
        flag(
            "FILE.py",
            "Run this file, and rate outputs by its score(frames, prompt); higher is better. By "
            "default: by their likeness to steering all heads.",
        ),
    ] = None,
) -> None:
    """Find the heads in which the last --use steers best, and write a recipe that keeps to them."""
    from diffattn.fitting import profile as fitting
    from diffattn.jobs.evaluate.metrics import read_score

    recipe = options.full_recipe()
    check_recipe_path(out, options.inputs(recipe))
    if not recipe.processors:
        raise SettingError("Name the processor to profile, as in --use reweight:cat=4.")
    *others, steering = recipe.processors
    rate = read_score(score) if score else None
    pipe = _load(options, recipe)
    heads = fitting.heads_of(pipe, steering)
    fitting.check_count(count, heads)
    typer.echo(f"Trying {len(heads)} heads, with a generation each for each prompt.", err=True)
    scores = (
        _rated(rate, sample, without_markup(recipe, prompt))
        if rate
        else fitting.likeness(sample, steering)
        for sample, prompt in zip(
            _samplers(pipe, recipe.changed(processors=others), prompts), prompts, strict=True
        )
    )
    best = fitting.profile_heads(pipe, [(steering, each) for each in scores]).best(count)
    recipe.changed(processors=[*others, changed(steering, heads=best)]).save(out)
    typer.echo(f"Saved {out}, with heads={best}.")


def _rated(rate: Callable[..., float], sample: Any, prompt: str) -> Callable[[Any], float]:
    """Return a function that takes processors, generates with them, and returns `rate`'s score."""
    from diffattn.images.heat import as_image

    return lambda added: rate([as_image(frame) for frame in sample(added)[0]], prompt)


def _model_name(recipe: Recipe) -> str:
    """Return the model's name without the user's folders, since such files get shared."""
    return stored.shareable({"model": recipe.model}, {})["model"]


def _method_to_fit(options: Options, kind: type, names: str, out: Path) -> tuple[Recipe, Any]:
    """Return the command's recipe without processors, and its one processor.

    Raise unless that is a `kind` (`names` lists those), and `out` is a writable .safetensors path.
    """
    if out.suffix != ".safetensors" or out.is_dir():
        raise SettingError(f"Cannot save this as {out}. Name a .safetensors file.")
    recipe = options.full_recipe()
    files.check_writable(out, options.inputs(recipe))
    if [isinstance(each, kind) for each in recipe.processors] != [True]:
        raise SettingError(f"Name one method with --use, and no other processor: {names}.")
    return recipe.changed(processors=()), recipe.processors[0]


def _load(options: Options, recipe: Recipe) -> Any:
    from diffattn.core.steps.modular import progress_owners

    pipe = options.pipeline(recipe)
    for owner in progress_owners(pipe):
        owner.set_progress_bar_config(leave=False)
    return pipe


def _samplers(pipe: Pipeline, recipe: Recipe, prompts: Sequence[str], first: int = 0) -> list[Any]:
    """Return a function for each prompt. It takes extra processors, and returns generated frames.

    The frames are (1, frames, height, width, 3), in [0, 1]. The seeds count up from the recipe's
    seed plus `first`.
    """
    import torch

    from diffattn.jobs import generate

    def sample(own: Recipe, processors: Sequence[Any]) -> torch.Tensor:
        return (
            torch.from_numpy(np.array(generate.generate(pipe, own, processors).frames))[None] / 255
        )

    seeds = range((recipe.seed or 0) + first, 2**64)
    return [
        functools.partial(sample, recipe.changed(prompt=prompt, seed=seed))
        for prompt, seed in zip(prompts, seeds, strict=False)
    ]


def _say_how_to_use(method: Any, **file: Path) -> None:
    typer.echo(
        f"Saved. Generate with: --use {shlex.quote(registry.to_use(changed(method, **file)))}"
    )
