"""The call of a modular pipeline, whose arguments are in its blocks and not in its signature."""

import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from PIL import Image

from diffattn import compat
from diffattn.errors import ModelError, SettingError
from diffattn.loading import quiet
from diffattn.recipe.model import Recipe


def parameters_of(pipe: Any, recipe: Recipe | None = None) -> dict[str, inspect.Parameter]:
    """With a recipe, of only those blocks that it makes run. A required one has no default."""
    empty, parameters = inspect.Parameter.empty, {}
    inputs, usual = (
        (_running(pipe, recipe) if recipe else pipe.blocks).inputs,
        pipe.default_call_parameters,
    )
    for each in (x for x in inputs if x.name):
        # The whole pipeline's default comes before a block's.
        default = each.default if usual.get(each.name) is None else usual[each.name]
        parameters[each.name] = inspect.Parameter(
            each.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=empty if each.required and default is None else default,
            annotation=each.type_hint or (empty if default is None else type(default)),
        )
    return parameters


def _running(pipe: Any, recipe: Recipe) -> Any:
    given = {
        "prompt": True,
        "image": recipe.image,
        "num_frames": recipe.frames,
        "control_image": recipe.control,
        "ip_adapter_image": recipe.reference,
    }
    blocks = pipe.blocks
    if not hasattr(blocks, "get_execution_blocks"):  # a single block
        return blocks
    return blocks.get_execution_blocks(**{k: x for k, x in given.items() if x} | recipe.args)


def outputs_of(pipe: Any) -> set[str]:
    return {each.name for each in pipe.blocks.outputs}


def parts_used(pipe: Any, recipe: Recipe) -> set[str]:
    return {each.name for each in _running(pipe, recipe).expected_components}


def _triggers(pipe: Any) -> Iterator[str]:
    for block in compat.modular_blocks(pipe):
        yield from getattr(block, "block_trigger_inputs", None) or ()


def check_arguments(pipe: Any, recipe: Recipe, arguments: Collection[str]) -> None:
    """It takes the arguments of all its blocks, and ignores those of the ones that do not run."""
    known, running = parameters_of(pipe), parameters_of(pipe, recipe)
    # A lacking prompt has its own message.
    for name in (running.keys() & known.keys()) - {*arguments, "prompt"}:
        if running[name].default is inspect.Parameter.empty:
            raise SettingError(
                f"{type(pipe).__name__} needs {name}. Give it among `args` or, if it is no text, "
                "number or picture, call the pipeline in Python."
            )
    used = {*_triggers(pipe), *running}
    given = {*recipe.args, *(["strength"] if recipe.strength else ())}
    for name in (given & known.keys()) - used:
        raise SettingError(f"{type(pipe).__name__} would ignore {name} in this job. Leave it out.")
    if recipe.fps and recipe.fps != (own := getattr(pipe, "fps", recipe.fps)):
        raise SettingError(f"{type(pipe).__name__} makes {own} frames a second. Leave `fps` out.")


def check_parts(pipe: Any, recipe: Recipe, present: Collection[str]) -> None:
    if recipe.control and "controlnet" not in present:
        raise SettingError("`control` needs a ControlNet. Add one with --part controlnet=SOURCE.")
    added = {name for name in recipe.parts if name in present}
    for name in added - parts_used(pipe, recipe):
        remedy = "Give it a picture as `control`" if name == "controlnet" else "Leave it out"
        raise SettingError(f"This job would not use the part {name}. {remedy}.")


def call(pipe: Any, recipe: Recipe, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Its outputs, by the names that classic pipelines give them."""
    try:
        with quiet.failing_blocks():
            state = pipe(**arguments)
    except (AttributeError, TypeError) as error:
        # Blocks do not say which of their parts they can do without.
        lacking = sorted(parts_used(pipe, recipe) & {*pipe.null_component_names})
        if not (lacking and "NoneType" in str(error)):
            raise
        raise ModelError(
            f"{type(pipe).__name__} failed ({error}), and it has no {' or '.join(lacking)}. Add "
            "what it needs with --part."
        ) from error
    made = {name: state.get(name) for name in outputs_of(pipe)}
    clips = made.get("videos")
    return {
        "images": made.get("images"),
        "frames": [clips] if clips is not None and isinstance(clips[0], Image.Image) else clips,
        "audio": made.get("audio", made.get("sound")),
        "sampling_rate": made.get("sampling_rate"),
    }
