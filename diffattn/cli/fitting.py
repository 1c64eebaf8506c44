"""The commands that fit sparse attention to one model: tune, calibrate and distil."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from diffattn.cli.options import Options, option, with_options
from diffattn.errors import SettingError
from diffattn.protocols import Pipeline

if TYPE_CHECKING:
    from diffattn.recipe.model import Recipe

Prompts = Annotated[
    list[str], typer.Argument(help="A few that are like those you will use.", show_default=False)
]
Tensors = Annotated[Path, option("FILE", "The .safetensors file to write.")]


@with_options
def tune(
    options: Options,
    prompts: Prompts,
    out: Annotated[Path, option("FILE", "The recipe to write: .yaml, .toml or .json.")],
    psnr: Annotated[
        float | None,
        option("DB", "As fast as possible with at least this PSNR on every seed.", min=0),
    ] = None,
    speedup: Annotated[
        float | None,
        option("X", "As faithful as possible at this speed-up of a generation.", min=1),
    ] = None,
    density: Annotated[
        float | None, option("X", "As faithful as possible at this mean density.", min=0, max=1)
    ] = None,
    checks: Annotated[
        int, option("N", "Seeds on which to check each prompt; 4 by default.", min=1, max=1000)
    ] = 4,
) -> None:
    """Choose a sparse method and density for each layer and range of steps, and write a recipe."""
    given = {"psnr": psnr, "speedup": speedup, "density": density}
    goals: list[Any] = [each for each in given.items() if each[1] is not None]
    if len(goals) != 1 or not goals[0][1] >= 0:
        raise SettingError("Give one goal: --psnr 30, --speedup 1.5 or --density 0.25.")

    from diffattn.fitting.tune import Tuner
    from diffattn.recipe.formats import check_recipe_path

    recipe = recipe_of(options)
    check_recipe_path(out, options.inputs(recipe))
    if any(each.required_kernel() for each in recipe.processors):
        raise SettingError(
            "tune chooses the kernels itself. Leave out the processors that need one."
        )
    pipe = pipeline_for(options, recipe, options.device)
    tuner = Tuner(samples_of(pipe, recipe, prompts), functools.partial(typer.echo, err=True))
    ((goal, value),) = goals
    tuned = tuner.meet(goal, value, samples_of(pipe, recipe, [*prompts] * checks, len(prompts)))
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


@with_options
def calibrate(
    options: Options,
    prompts: Prompts,
    out: Tensors,
    density: Annotated[float, option("X", "The share to keep; 0.125 by default.")] = 0.125,
) -> None:
    """Find the thresholds for --use block-threshold or --use top-theta."""
    from diffattn import files
    from diffattn.fitting import calibrate as workflow
    from diffattn.processors.sparse.thresholds import Calibrated

    recipe, method = _method(options, Calibrated, "block-threshold or top-theta", out)
    pipe = pipeline_for(options, recipe, options.device)
    stored = workflow.calibrate(samples_of(pipe, recipe, prompts), method, density)
    with files.atomically(out) as partial:
        stored.write(partial, model=_model_name(recipe), density=density)
    _say_how_to_use(method, calibration=out)


@with_options
def distil(
    options: Options,
    prompts: Prompts,
    out: Tensors,
    updates: Annotated[int, option("N", "Training steps; 400 by default.", min=1)] = 400,
    learning_rate: Annotated[float, option("X", "0.003 by default.", min=0, max=1)] = 0.003,
) -> None:
    """Train the learned parts of --use sla or --use rehyat. It works under `accelerate launch`."""
    from accelerate import Accelerator

    from diffattn import files
    from diffattn.fitting import distil as workflow
    from diffattn.processors.sparse.learned import Learned

    recipe, method = _method(options, Learned, "sla or rehyat", out)
    accelerator = Accelerator(cpu=options.device == "cpu")
    is_spread = accelerator.num_processes > 1
    pipe = pipeline_for(options, recipe, str(accelerator.device) if is_spread else options.device)
    samples = samples_of(pipe, recipe, prompts)
    weights, errors = workflow.distil(pipe, samples, method, accelerator, updates, learning_rate)
    if accelerator.is_main_process:
        with files.atomically(out) as partial:
            weights.write(partial, model=_model_name(recipe), updates=updates)
        typer.echo(
            "On its training data, the denoiser's error went from {:.2%} to {:.2%}.".format(*errors)
        )
        _say_how_to_use(method, checkpoint=out)
    accelerator.end_training()


def recipe_of(options: Options) -> "Recipe":
    return options.start().overridden(**options.settings())


def _model_name(recipe: "Recipe") -> str:
    """Return the model's name without the user's folders, since such files get shared."""
    from diffattn.recipe import stored

    return stored.shareable({"model": recipe.model}, {})["model"]


def _method(options: Options, kind: type, names: str, out: Path) -> tuple["Recipe", Any]:
    """The recipe without processors, and the one that is to be fitted."""
    from diffattn import files

    if out.suffix != ".safetensors" or out.is_dir():
        raise SettingError(f"Cannot save this as {out}. Name a .safetensors file.")
    recipe = recipe_of(options)
    files.check_writable(out, options.inputs(recipe))
    if [isinstance(each, kind) for each in recipe.processors] != [True]:
        raise SettingError(f"Name one method with --use, and no other processor: {names}.")
    return recipe.changed(processors=()), recipe.processors[0]


def pipeline_for(options: Options, recipe: "Recipe", device: str | None) -> Any:
    from diffattn.core.steps.modular import progress_owners

    pipe = dataclasses.replace(options, device=device).pipeline(recipe)
    for owner in progress_owners(pipe):
        owner.set_progress_bar_config(leave=False)
    return pipe


def samples_of(
    pipe: Pipeline, recipe: "Recipe", prompts: Sequence[str], first: int = 0
) -> list[Any]:
    import numpy as np
    import torch

    from diffattn.jobs import generate

    def sample(own: "Recipe", processors: Sequence[Any]) -> torch.Tensor:
        return (
            torch.from_numpy(np.array(generate.generate(pipe, own, processors).frames))[None] / 255
        )

    seeds = range((recipe.seed or 0) + first, 2**64)
    return [
        functools.partial(sample, recipe.changed(prompt=prompt, seed=seed))
        for prompt, seed in zip(prompts, seeds, strict=False)
    ]


def _say_how_to_use(method: Any, **file: Path) -> None:
    import shlex

    from diffattn.extend.settings import changed
    from diffattn.recipe import catalogue

    typer.echo(
        f"Saved. Generate with: --use {shlex.quote(catalogue.to_use(changed(method, **file)))}"
    )
