"""Checking the pipeline that a workflow is given, and building others from its components."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from diffattn import compat
from diffattn.call_defaults import set_call_defaults
from diffattn.errors import ModelError, SettingError
from diffattn.extend import Workflow
from diffattn.families.base import Family
from diffattn.protocols import Pipeline


def check_classic(workflow: object, *pipes: Any) -> None:
    """Raise if any pipeline is modular, since workflows encode prompts and swap pipelines."""
    for pipe in filter(compat.is_modular, pipes):
        raise ModelError(
            f"{type(workflow).__name__} needs a classic pipeline, and {type(pipe).__name__} is "
            "modular. Use a repository that has a model_index.json, or leave the workflow out."
        )


def checked_pictures(
    workflow: Workflow, pipe: Pipeline, arguments: dict[str, Any]
) -> tuple[Any, Any]:
    """Validate a workflow's pipeline and `arguments`; pop and return the image and the mask."""
    image, mask = arguments.pop("image", None), arguments.pop("mask", None)
    check_classic(workflow, pipe, *map(arguments.get, workflow.loads))
    workflow.check_pictures(image, mask)
    for key, name in workflow.models().items():
        if arguments.get(key) is None:
            raise SettingError(f"Outside a recipe, call run with {key}=diffattn.load({name!r}).")
    return image, mask


def class_from_picture(cls: type, family: Family, config: Mapping[str, Any]) -> Any:
    """Return the image-to-image or image-to-video pipeline class that matches `cls`."""
    import diffusers
    from diffusers.pipelines.auto_pipeline import AUTO_IMAGE2IMAGE_PIPELINES_MAPPING

    named = getattr(diffusers, str(family.from_picture(config)), None)
    if found := named or AUTO_IMAGE2IMAGE_PIPELINES_MAPPING.get(_auto_key(cls)):
        return found
    raise ModelError(
        f"{cls.__name__} cannot start from a picture: diffusers has no image-to-image "
        "pipeline for it. Choose another model, such as an image-to-video one for a clip."
    )


def class_with_controlnet(cls: type, controlnet: type) -> Any:
    """Return the pipeline class that is `cls` with this class of ControlNet."""
    from diffusers.pipelines.auto_pipeline import AUTO_TEXT2IMAGE_PIPELINES_MAPPING

    key = f"{_auto_key(cls)}-controlnet{'-union' if 'Union' in controlnet.__name__ else ''}"
    if found := AUTO_TEXT2IMAGE_PIPELINES_MAPPING.get(key):
        return found
    raise ModelError(f"diffusers has no {cls.__name__} with a ControlNet. Leave that part out.")


def _auto_key(cls: type) -> str:
    from diffusers.pipelines.auto_pipeline import SUPPORTED_TASKS_MAPPINGS

    pairs = (pair for mapping in SUPPORTED_TASKS_MAPPINGS for pair in mapping.items())
    return next((key for key, each in pairs if each.__name__ == cls.__name__), "")


def from_pipe(pipe: Pipeline, cls: Any, **more: Any) -> Any:
    """Build a `cls` from a pipeline's components and call defaults, and any `more` components.

    Unlike diffusers' method of this name, it leaves their dtypes alone.
    """
    known = {**pipe.config, **pipe.components, **more}
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
    wanted = [each.name for each in parameters if each.name in known or each.default is each.empty]
    built = cls(**{name: known.get(name) for name in wanted})
    if defaults := getattr(pipe, "call_defaults", None):
        set_call_defaults(built, defaults)
    return built


def per_picture(prompts: str | Sequence[str], pictures: int) -> list[str]:
    """Repeat a call's prompts, so that each of its pictures has one."""
    texts = [prompts] if isinstance(prompts, str) else prompts
    return [each for each in texts for _ in range(pictures // len(texts))]
