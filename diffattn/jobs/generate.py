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
from diffattn.core.steps import thread_locks
from diffattn.errors import DiffAttnError, ModelError, SettingError
from diffattn.extend import Processor, Report, WorkflowOutput
from diffattn.families import DENOISER_NAMES, family_in
from diffattn.images import reading
from diffattn.images.heat import as_image
from diffattn.images.pictures import has_shape
from diffattn.jobs import pictures, preparing
from diffattn.jobs.arguments import arguments_of, key_named_in, with_defaults
from diffattn.jobs.outputs.encoding import Sound
from diffattn.jobs.outputs.result import Result
from diffattn.loading import adapters, devices, offloading, overrides
from diffattn.loading.pipeline_interface import PipelineInterface, interface_of
from diffattn.loading.sources import DEMOS
from diffattn.prompts import chunking
from diffattn.protocols import Pipeline
from diffattn.recipe import a1111, input_files, stored
from diffattn.recipe.emphasis import stack_of, texts_of, without_markup
from diffattn.recipe.model import Recipe


class OutOfMemory(ModelError):
    """The device ran out of memory during a generation."""


class SharedNoise(ModelError):
    """The sampler drew noise from the global generator, so batching changed the outputs."""


@thread_locks.alone()
def run_on(pipe: Pipeline, recipe: Recipe) -> Result:
    """Run a recipe on a pipeline that the user loaded, and return the Result.

    In the result's recipe, `model` is replaced by where that pipeline was loaded from.
    """
    own = str(interface_of(pipe).origin() or f"a {type(pipe).__name__} of your own")
    own = f"demo:{Path(own).name}" if Path(own).parent == DEMOS else own
    with preparing.adapted(pipe, recipe) as running:
        return generate(running, recipe.changed(model=own, dtype=None))


def call_key(recipe: Recipe) -> Hashable:
    """Return a key that is equal for recipes that can share a call of `generate_together`."""
    shared = recipe.model_dump_json(exclude={"prompt", "negative", "seed"})
    return shared, len(stack_of(recipe)), recipe.negative is None, bool(recipe.negative)


def needs_chunks(pipe: Pipeline, recipe: Recipe) -> bool:
    """Return whether a prompt has the keyword BREAK, or may be too long for a CLIP encoder."""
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


def runs_alone(interface: PipelineInterface, recipe: Recipe) -> bool:
    """Say whether the recipe must run in a pipeline call of its own.

    That is so if batching it with other recipes could change its output.
    """
    # Pipelines differ in how they pair pictures with prompts and generators.
    has_args = recipe.args.keys() - {a1111.CFG}
    if recipe.image or recipe.workflow or recipe.control or recipe.reference or has_args:
        return True
    if recipe.cache or recipe.guider:  # these may decide for all rows at once
        return True
    # The other prompts would be padded to the length of one in chunks.
    if not interface.takes_batches or needs_chunks(interface.pipe, recipe):
        return True
    if not stack_of(recipe):
        return False
    # A word that is truncated away is an error alone, but not beside a prompt that keeps it.
    length = getattr(interface.parameters.get("max_sequence_length"), "default", None)
    return any(
        len(each.tokenize(without_markup(recipe, text))) + 2
        > min(each.model_max_length, length or each.model_max_length)
        for each in interface.pipe.components.values()
        if hasattr(each, "model_max_length")
        for text in filter(None, (recipe.prompt, recipe.negative))
    )


def generate(pipe: Pipeline, recipe: Recipe, observers: Sequence[Processor] = ()) -> Result:
    """Run a recipe on a loaded pipeline, and return its frames and report as a Result.

    `observers` are extra processors for this call only. They appear in neither the result's recipe
    nor its report.
    """
    return generate_together(pipe, [recipe], observers)[0]


def warm_up(pipe: Pipeline, recipes: Sequence[Recipe]) -> Result:
    """Run recipes briefly, so that a later run's time holds no set-up. Return the first result."""
    with warnings.catch_warnings(action="ignore"):  # so few steps can miss a processor's window
        with contextlib.suppress(SettingError):  # a low strength leaves none of two steps
            return generate_together(pipe, [each.changed(steps=2) for each in recipes])[0]
        return generate_together(pipe, recipes)[0]


@thread_locks.alone()  # it seeds the global generators, and switches features of a shared denoiser
def generate_together(
    pipe: Pipeline, recipes: Sequence[Recipe], observers: Sequence[Processor] = ()
) -> list[Result]:
    """Run recipes that differ only in prompts and seed as one batch, and return a result each.

    Each result is the same as if its recipe had run alone. `observers` are extra processors for
    this call only. They appear in neither the results' recipes nor their reports.
    """
    interface = interface_of(pipe)
    with reading.using_options(recipes[0]):
        if base := preparing.base_of(pipe):
            recipes = [each.changed(base=base) for each in recipes]
        recipes = [with_defaults(interface, each) for each in recipes]
        recipes = [pictures.with_fitting_size(pipe, x, interface.parameters) for x in recipes]
        preparing.make_room(pipe, recipes[0])
        return _run(interface, recipes, observers)


def _run(
    interface: PipelineInterface, recipes: Sequence[Recipe], observers: Sequence[Processor]
) -> list[Result]:
    pipe, first = interface.pipe, recipes[0]
    arguments = arguments_of(interface, recipes, pictures.pictures_of(first))
    digests = input_files.digests(stored.paths_of(first))  # now, since a file may change later
    arguments |= pictures.cropped_guides(first, arguments, interface.control_argument)
    if first.loras:
        adapters.set_lora_scales(pipe, first.loras)
    stack = [*first.processors, *observers]
    arguments |= preparing.workflow_pipelines(pipe, first)
    with (
        _explaining_errors(interface, first),
        overrides.switched(pipe, first),  # before seeding, since a scheduler's trial may draw noise
        _seeded_global_noise(recipes, compat.execution_device(pipe)),
        devices.guarded_decoding(pipe),
        chunking.cutting(not first.chunks),
    ):
        if first.workflow:
            (only,) = recipes
            outcome = first.workflow.run(pipe, *stack, **arguments)
            return [_workflow_result(interface, only, outcome, arguments.get("mask"), digests)]
        is_attached = stack or any(needs_chunks(pipe, each) for each in recipes)
        with attach(pipe, *stack) if is_attached else contextlib.nullcontext() as run:
            output = interface.call(first, arguments)
    report = run.report() if run else Report(())
    report = dataclasses.replace(report, entries=report.entries[: len(first.processors)])
    results = []
    for row, made in enumerate(output["frames" if interface.makes_video else "images"]):
        # The processors that ran are those that hold the maps.
        recipe = recipes[row].changed(processors=first.processors)
        sound, image = _sound(pipe, output, row), arguments["image"] if recipe.image else None
        frames, resolved = _frames_and_recipe(interface, recipe, made)
        control = arguments[interface.control_argument or ""] if recipe.control else None
        pictures.warn_of_resizing(recipe, image, control, frames[0].size)
        if image and resolved.size:  # to which a replay scales it
            if not recipe.size and not has_shape(image.size, resolved.size):
                resolved = resolved.changed(fit="stretch")  # the pipeline saw all of the picture
            used = image.resize(resolved.size, Image.Resampling.LANCZOS)
            resolved = pictures.with_smaller_pictures(resolved, {"image": used})
        results.append(Result(frames, resolved, report, row, sound=sound, inputs=digests))
    return results


def _sound(pipe: Pipeline, output: Mapping[str, Any], row: int) -> Sound | None:
    """Return the sound that the pipeline made for one row of its batch, if it made any."""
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
    samples = torch.as_tensor(audio[row] if is_batch else audio)
    return Sound(np.atleast_2d(samples.float().numpy(force=True)), int(rate))


def _workflow_result(
    interface: PipelineInterface,
    recipe: Recipe,
    outcome: WorkflowOutput,
    mask: Image.Image | None,
    digests: dict[str, str],
) -> Result:
    recipe = pictures.with_smaller_pictures(recipe, outcome.used)
    if hasattr(interface.pipe, "audio_vae"):
        warnings.warn("A workflow keeps no sound. For that, run without it.", stacklevel=2)
    results = []
    for row, made in enumerate(outcome.pictures, -len(outcome.pictures)):
        watched = _frames(interface, outcome.watched[row]) if outcome.watched else None
        frames, resolved = _frames_and_recipe(interface, recipe, made)
        results.append(Result(frames, resolved, outcome.report, row, watched, inputs=digests))
    first, *later = results
    extras = {
        name: [made] if isinstance(made, Image.Image) else _frames(interface, made)  # with alpha
        for name, made in outcome.extras.items()
    }
    if mask:
        # A by-product such as the reconstructed original would show what the mask covers.
        extras = ({} if recipe.image else extras) | {"marked": pictures.marked(first.frames, mask)}
    return dataclasses.replace(first, later=tuple(later), extras=extras)


def _frames(interface: PipelineInterface, made: Any) -> list[Image.Image]:
    return [as_image(frame) for frame in (made if interface.makes_video else [made])]


def _frames_and_recipe(
    interface: PipelineInterface, recipe: Recipe, made: Any
) -> tuple[list[Image.Image], Recipe]:
    """Return an output's frames, and the recipe with the size and length that came out."""
    frames = _frames(interface, made)
    # Pipelines round sizes down. A given picture is resized to the size asked for, so that stays,
    # and a workflow may return pictures of another size than the one that it works at.
    is_resized = recipe.workflow and (recipe.image or recipe.workflow.resizes)
    size = recipe.size if is_resized or (recipe.image and recipe.size) else frames[0].size
    return frames, recipe.changed(size=size, frames=len(frames) if interface.makes_video else None)


@contextlib.contextmanager
def _explaining_errors(interface: PipelineInterface, recipe: Recipe) -> Iterator[None]:
    """Turn a pipeline's refusal of its arguments, or a lack of memory, into our own errors."""
    try:
        yield
    except DiffAttnError:
        raise
    except ValueError as error:  # how pipelines refuse their arguments
        if "cache_context" in str(error):
            raise ModelError(
                f"{interface.name} does not tell a cache which pass is which. Leave it out.",
                field="cache",
            ) from error
        key = key_named_in(str(error), recipe)
        raise SettingError(
            f"{interface.name} refused these settings: {error}", field=key
        ) from error
    except (MemoryError, RuntimeError) as error:
        if not devices.is_out_of_memory(error):
            raise
        remedy = offloading.remedy(interface.pipe, compat.execution_device(interface.pipe))
        raise OutOfMemory(f"The device ran out of memory. {remedy}") from error


@contextlib.contextmanager
def _seeded_global_noise(recipes: Sequence[Recipe], device: torch.device) -> Iterator[None]:
    """Seed torch's global generators in this block, since some samplers draw from them."""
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
