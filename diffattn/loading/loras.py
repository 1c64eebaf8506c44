"""A recipe's LoRAs, as a pipeline's adapters."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from diffattn.errors import ModelError, SettingError, suggest
from diffattn.extend import Processor
from diffattn.extend.settings import changed
from diffattn.families import denoisers_of
from diffattn.loading import sources
from diffattn.loading.pipelines import BUILDING
from diffattn.processors.layout.lora_tags import Tag, adapter_for, lora_layers, sources_in
from diffattn.processors.layout.regional_prompts import RegionalPrompts
from diffattn.protocols import Pipeline
from diffattn.recipe.model import Lora


def check(loras: Sequence[Lora], cls: Any, denoisers: Sequence[str]) -> None:
    for lora in loras:
        if not hasattr(cls, "load_lora_weights"):
            raise ModelError(f"{cls.__name__} takes no LoRA. Leave {lora.name} out.")
        if lora.part not in (None, *denoisers):
            raise SettingError(
                f"There is no denoiser {lora.part!r}. {suggest(str(lora.part), denoisers)}"
            )
        if len(denoisers) > 1 and not lora.part:
            warnings.warn(
                f"The LoRA {lora.name} goes into {denoisers[0]} alone. For the other denoiser, add "
                f"@{denoisers[1]}.",
                stacklevel=2,
            )
        if file := sources.locate(lora.name, "LoRA").file:
            with sources.explained(lora.name, "LoRA"):
                if file.suffix != ".safetensors":
                    raise ValueError("it should be a .safetensors file")
                sources.header(file)


def check_regions(loras: Sequence[Lora], processors: Sequence[Processor]) -> None:
    """A region's LoRA must be one of the recipe's, so that only those are ever read."""
    for tag in _tags(processors):
        adapter_for(tag.name, _sources(loras))


def without_regional(loras: Sequence[Lora], processors: Sequence[Processor]) -> list[Lora]:
    """Those that regions name get a scale of 0, so that the same pipeline serves."""
    sources, named = _sources(loras), set()
    for tag in _tags(processors):
        with contextlib.suppress(SettingError):  # it may be one that a user's pipeline came with
            named.add(adapter_for(tag.name, sources))
    pairs = zip(sources, loras, strict=True)
    return [changed(lora, scale=0) if name in named else lora for name, lora in pairs]


def _tags(processors: Sequence[Processor]) -> list[Tag]:
    return [tag for each in processors if isinstance(each, RegionalPrompts) for tag in each.loras]


def set_scales(pipe: Pipeline, loras: Sequence[Lora]) -> None:
    """The pipeline's other adapters stay as they are."""
    names = _adapter_names(loras)
    for layer in lora_layers(pipe):
        for name, lora in zip(names, loras, strict=True):
            layer.set_scale(name, lora.scale)


def _sources(loras: Sequence[Lora]) -> dict[str, str]:
    return {name: lora.name for name, lora in zip(_adapter_names(loras), loras, strict=True)}


def _adapter_names(loras: Sequence[Lora]) -> list[str]:
    return [f"diffattn_{index}" for index in range(len(loras))]


def load(pipe: Pipeline, loras: Sequence[Lora]) -> None:
    """They become active beside those that are so already."""
    before = {layer: layer.active_adapters for layer in lora_layers(pipe)}
    for name, lora in zip(_adapter_names(loras), loras, strict=True):
        place, subfolder, file = sources.locate(lora.name, "LoRA")
        options: dict[str, Any] = (
            {"weight_name": file.name} if file else {"subfolder": subfolder or None}
        )
        if lora.part not in (None, next(iter(denoisers_of(pipe)))):
            options[f"load_into_{lora.part}"] = True
        try:
            with BUILDING:
                pipe.load_lora_weights(
                    str(file.parent) if file else place,
                    adapter_name=name,
                    use_safetensors=True,
                    **options,
                )
        except Exception as error:  # diffusers and peft raise many kinds
            raise ModelError(
                f"Cannot load the LoRA {lora.name!r}: {' '.join(str(error).split())[:400]}"
            ) from error
        if not any(name in loaded for loaded in pipe.get_list_adapters().values()):
            raise ModelError(
                f"The LoRA {lora.name!r} has no weights for this model. Is it for another family?"
            )
    sources_in(pipe).update(_sources(loras))
    for layer in lora_layers(pipe):
        layer.set_adapter([*before.get(layer, ()), *_adapter_names(loras)])


@contextlib.contextmanager
def borrowed(pipe: Pipeline, loras: Sequence[Lora]) -> Iterator[None]:
    """Loaded for a while, into a pipeline that is the user's."""
    before = {layer: layer.active_adapters for layer in lora_layers(pipe)}
    try:
        if loras:
            load(pipe, loras)
        yield
    finally:
        if loras and not before:
            pipe.unload_lora_weights()
        elif loras:
            pipe.delete_adapters(_adapter_names(loras))
            for layer, names in before.items():
                layer.set_adapter(names)
