"""Running recipes: one, or several compatible ones in one call of the pipeline."""

import contextlib
import dataclasses
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from diffattn import compat
from diffattn.core.attach import attach
from diffattn.errors import DiffAttnError, ModelError, SettingError
from diffattn.extend import Processor, Report, WorkflowOutput
from diffattn.families import DENOISER_NAMES, family_in
from diffattn.images import reading
from diffattn.images.heat import as_image
from diffattn.images.pictures import has_shape
from diffattn.jobs import modular_calls, pictures, preparing
from diffattn.jobs.arguments import (
    arguments_of,
    control_argument,
    makes_video,
    parameters_of,
    with_defaults,
)
from diffattn.jobs.outputs.encoding import Sound
from diffattn.jobs.outputs.result import Result
from diffattn.loading import decoding, loras, overrides
from diffattn.loading.sources import DEMOS
from diffattn.prompts import chunking
from diffattn.protocols import Pipeline
from diffattn.recipe import inputs, stored
from diffattn.recipe.emphasis import (
    stack_of,
    texts_of,
    without_markup,
)
from diffattn.recipe.model import Recipe


class OutOfMemory(ModelError):
    pass


class SharedNoise(ModelError):
    """The pipeline drew noise for a whole batch from no row's generator."""


def run_on(pipe: Pipeline, recipe: Recipe) -> Result:
    """On a pipeline that the user built, which the result's recipe names as well as it can."""
    origin = compat.modular_origin(pipe) if compat.is_modular(pipe) else pipe.name_or_path
    own = str(origin or f"a {type(pipe).__name__} of your own")
    own = f"demo:{Path(own).name}" if Path(own).parent == DEMOS else own
    with preparing.borrowing(pipe, recipe) as running:
        return generate(running, recipe.changed(model=own, dtype=None))


def call_key(recipe: Recipe) -> Hashable:
    """Equal for recipes that can share a call of `generate_together`."""
    shared = recipe.model_dump_json(exclude={"prompt", "negative", "seed"})
    return shared, len(stack_of(recipe)), recipe.negative is None, bool(recipe.negative)


def needs_chunks(pipe: Pipeline, recipe: Recipe) -> bool:
    """Whether a text of the recipe has a BREAK, or may be more than a CLIP encoder's window."""
    texts = texts_of(recipe) if recipe.chunks else []
    has_denoiser = any(hasattr(pipe, name) for name in DENOISER_NAMES)
    streams = chunking.clip_streams(pipe, family_in(pipe)) if has_denoiser else []
    tokenizers = [getattr(pipe, each.tokenizer) for each in streams]
    convert = getattr(pipe, "maybe_convert_prompt", lambda text, _: text)  # textual inversion
    return any(map(chunking.BREAK.search, texts)) or any(
        len(chunking.chunked(each, convert(text, each))) > 1
        for each in tokenizers
        for text in texts
    )


def runs_alone(pipe: Pipeline, recipe: Recipe) -> bool:
    """Whether the recipe could come out otherwise among others."""
    # Pipelines differ in how they pair pictures with prompts and generators.
    if recipe.image or recipe.workflow or recipe.control or recipe.reference or recipe.args:
        return True
    if recipe.cache or recipe.guider:  # these may decide for all rows at once
        return True
    if compat.is_modular(pipe):  # many take one prompt, and their blocks do not say so
        return True
    if needs_chunks(pipe, recipe):  # the others would be filled up to its length
        return True
    if not stack_of(recipe):
        return False
    # A word that is truncated away is an error alone, but not beside a prompt that keeps it.
    length = getattr(parameters_of(pipe).get("max_sequence_length"), "default", None)
    return any(
        len(part.tokenize(without_markup(recipe, text))) + 2
        > min(part.model_max_length, length or part.model_max_length)
        for part in pipe.components.values()
        if hasattr(part, "model_max_length")
        for text in filter(None, (recipe.prompt, recipe.negative))
    )


def generate(pipe: Pipeline, recipe: Recipe, observers: Sequence[Processor] = ()) -> Result:
    """`observers` are attached as well, and stay out of the stored recipe and the report."""
    return generate_together(pipe, [recipe], observers)[0]


def generate_together(
    pipe: Pipeline, recipes: Sequence[Recipe], observers: Sequence[Processor] = ()
) -> list[Result]:
    """The recipes have one `call_key`. Each result is what its recipe gives alone."""
    with reading.using_options(recipes[0]):
        return _generated(pipe, recipes, observers)


def _generated(
    pipe: Pipeline, recipes: Sequence[Recipe], observers: Sequence[Processor]
) -> list[Result]:
    base = preparing.base_of(pipe)
    recipes = [with_defaults(pipe, each.changed(base=base) if base else each) for each in recipes]
    recipes = [pictures.fitted(pipe, each, parameters_of(pipe)) for each in recipes]
    first, arguments = recipes[0], arguments_of(pipe, recipes)
    digests = inputs.digests(stored.paths_of(first))  # now, since a file may change later
    arguments |= pictures.cropped_guides(first, arguments, control_argument(pipe))
    if first.loras:
        loras.set_scales(pipe, first.loras)
    stack = [*first.processors, *observers]
    arguments |= preparing.further_models(pipe, first)
    with (
        _explaining_errors(pipe),
        _own_global_noise(recipes, compat.execution_device(pipe)),
        overrides.switched(pipe, first),
        decoding.guarded(pipe),
        chunking.cutting(not first.chunks),
    ):
        if first.workflow:
            (only,) = recipes
            outcome = first.workflow.run(pipe, *stack, **arguments)
            return [_of_workflow(pipe, only, outcome, arguments.get("mask"), digests)]
        is_attached = stack or any(needs_chunks(pipe, each) for each in recipes)
        with attach(pipe, *stack) if is_attached else contextlib.nullcontext() as run:
            if compat.is_modular(pipe):
                output = modular_calls.call(pipe, first, arguments)
            else:
                output = vars(pipe(**arguments))
    report = run.report() if run else Report(())
    report = dataclasses.replace(report, entries=report.entries[: len(first.processors)])
    results = []
    for place, made in enumerate(output["frames" if makes_video(pipe) else "images"]):
        # The processors that ran are those that hold the maps.
        recipe = recipes[place].changed(processors=first.processors)
        sound, image = _sound(pipe, output, place), arguments["image"] if recipe.image else None
        frames, resolved = _resolved(pipe, recipe, made)
        pictures.warn_of_other_size(recipe, image, frames[0].size)
        if recipe.control:
            control = arguments[control_argument(pipe) or ""]
            pictures.warn_of_scaled_control(control.size, frames[0].size)
        if image and resolved.size:  # to which a replay scales it
            if not recipe.size and not has_shape(image.size, resolved.size):
                resolved = resolved.changed(fit="stretch")  # the pipeline saw all of the picture
            used = image.resize(resolved.size, Image.Resampling.LANCZOS)
            resolved = pictures.as_used(resolved, {"image": used})
        results.append(Result(frames, resolved, report, place, sound=sound, inputs=digests))
    return results


def _sound(pipe: Pipeline, output: Mapping[str, Any], place: int) -> Sound | None:
    if (audio := output.get("audio")) is None:
        return None
    vocoder = getattr(getattr(pipe, "vocoder", None), "config", {})
    if not (rate := output.get("sampling_rate") or vocoder.get("output_sampling_rate")):
        warnings.warn(
            f"The sound is left out, since {type(pipe).__name__} does not tell its rate. To keep "
            "it, call the pipeline in Python.",
            stacklevel=2,
        )
        return None
    is_batch = isinstance(audio, list) or audio.ndim > 2 or len(output["frames"]) > 1
    samples = torch.as_tensor(audio[place] if is_batch else audio)
    return Sound(np.atleast_2d(samples.float().numpy(force=True)), int(rate))


def _of_workflow(
    pipe: Pipeline,
    recipe: Recipe,
    outcome: WorkflowOutput,
    mask: Image.Image | None,
    digests: dict[str, str],
) -> Result:
    recipe = pictures.as_used(recipe, outcome.used)
    if hasattr(pipe, "audio_vae"):
        warnings.warn("A workflow keeps no sound. For that, run without it.", stacklevel=2)
    results = []
    for place, made in enumerate(outcome.pictures, -len(outcome.pictures)):
        watched = _frames(pipe, outcome.watched[place]) if outcome.watched else None
        results.append(
            Result(*_resolved(pipe, recipe, made), outcome.report, place, watched, inputs=digests)
        )
    first, *later = results
    extras = {name: _frames(pipe, made) for name, made in outcome.extras.items()}
    if mask:
        # A by-product such as the reconstructed original would show what the mask covers.
        extras = ({} if recipe.image else extras) | {"marked": pictures.marked(first.frames, mask)}
    return dataclasses.replace(first, later=tuple(later), extras=extras)


def _frames(pipe: Pipeline, made: Any) -> list[Image.Image]:
    return [as_image(frame) for frame in (made if makes_video(pipe) else [made])]


def _resolved(pipe: Pipeline, recipe: Recipe, made: Any) -> tuple[list[Image.Image], Recipe]:
    """A picture's or a clip's frames, and the recipe with what only they can tell."""
    frames = _frames(pipe, made)
    # Pipelines round sizes down. A given picture is resized to the size asked for, so that stays,
    # and a workflow may return pictures of another size than the one that it works at.
    is_resized = recipe.workflow and (recipe.image or recipe.workflow.resizes)
    size = recipe.size if is_resized or (recipe.image and recipe.size) else frames[0].size
    return frames, recipe.changed(size=size, frames=len(frames) if makes_video(pipe) else None)


@contextlib.contextmanager
def _explaining_errors(pipe: Pipeline) -> Iterator[None]:
    try:
        yield
    except DiffAttnError:
        raise
    except ValueError as error:  # how pipelines refuse their arguments
        if "cache_context" in str(error):
            raise ModelError(
                f"{type(pipe).__name__} does not tell a cache which pass is which. Leave it out."
            ) from error
        raise SettingError(f"{type(pipe).__name__} refused these settings: {error}") from error
    except (MemoryError, RuntimeError) as error:
        if not decoding.is_out_of_memory(error):
            raise
        least = "group" if compat.is_modular(pipe) else "sequential"
        raise OutOfMemory(
            f"The device ran out of memory. Try a smaller size, or on a GPU {least} offloading."
        ) from error


@contextlib.contextmanager
def _own_global_noise(recipes: Sequence[Recipe], device: torch.device) -> Iterator[None]:
    """Some samplers are given no generator and use torch's global one, so seed that too."""
    sources: list[Any] = [torch]
    with contextlib.ExitStack() as undo:
        if device.type != "cpu":
            sources.append(torch.get_device_module(device))
            undo.enter_context(torch.accelerator.device_index(device.index))
        for source in sources:
            undo.callback(source.set_rng_state, source.get_rng_state())
        # Another seed than the generator's, or the first noise added would equal the latents.
        seed = (recipes[0].seed or 0) ^ 0x9E3779B9
        for seeded in (torch.default_generator, *sources[1:]):
            seeded.manual_seed(seed)
        before = [source.get_rng_state() for source in sources]
        yield
        after = [source.get_rng_state() for source in sources]
        if len(recipes) > 1 and not all(map(torch.equal, before, after)):
            raise SharedNoise("This sampler draws one noise for a batch. Run its rows one by one.")
