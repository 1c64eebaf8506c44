"""A recipe's LoRAs, textual inversions and IP-Adapter: checking them and loading them."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from diffattn.errors import ModelError, SettingError, error_field, suggest
from diffattn.extend.settings import changed
from diffattn.families import denoisers_of
from diffattn.loading.pipeline_spec import BUILD_LOCK, PipelineSpec
from diffattn.loading.sources import load_errors, locate, read_header
from diffattn.processors.layout.lora_tags import Tag, adapter_for, lora_layers, sources_in
from diffattn.processors.layout.regional_prompts import RegionalPrompts
from diffattn.protocols import Pipeline
from diffattn.recipe.model import Lora, Recipe

# In an embedding for several text encoders: the suffix of each tensor's encoder and tokenizer.
_ENCODER_SUFFIXES = {"clip_l": "", "clip_g": "_2", "t5": "_2"}


def check(recipe: Recipe, spec: PipelineSpec, cls: type) -> None:
    """Raise unless a pipeline of this spec and class can load all the recipe's adapters."""
    check_loras(recipe.loras, cls, spec.denoisers)
    for tag in _regional_tags(recipe):  # so that no LoRA is read that the recipe does not list
        with error_field("RegionalPrompts.regions"):
            adapter_for(tag.name, _lora_sources(recipe.loras))
    for name in recipe.embeddings:
        _check_embedding(name, cls)
    if recipe.ip_adapter:
        _check_ip_adapter(recipe.ip_adapter, spec, cls)


def load(pipe: Pipeline, recipe: Recipe) -> None:
    """Load all the adapters of a checked recipe into its pipeline."""
    if recipe.loras:
        _load_loras(pipe, recipe.loras)
    for name in recipe.embeddings:
        _load_embedding(pipe, name)
    if recipe.ip_adapter:
        _load_ip_adapter(pipe, recipe.ip_adapter)


@error_field("loras")
def check_loras(loras: Sequence[Lora], cls: type, denoisers: Sequence[str]) -> None:
    """Raise unless a pipeline of this class and these denoisers can load the LoRAs."""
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
        if file := locate(lora.name, "LoRA").file:
            with load_errors(lora.name, "LoRA"):
                if file.suffix != ".safetensors":
                    raise ValueError("it should be a .safetensors file")
                read_header(file)


def without_regional_loras(recipe: Recipe) -> list[Lora]:
    """Return the recipe's LoRAs, with a scale of 0 for those that RegionalPrompts names."""
    sources, named = _lora_sources(recipe.loras), set()
    for tag in _regional_tags(recipe):
        with contextlib.suppress(SettingError):  # it may be one that a user's pipeline came with
            named.add(adapter_for(tag.name, sources))
    pairs = zip(sources, recipe.loras, strict=True)
    return [changed(lora, scale=0) if name in named else lora for name, lora in pairs]


def _regional_tags(recipe: Recipe) -> list[Tag]:
    return [tag for x in recipe.processors if isinstance(x, RegionalPrompts) for tag in x.loras]


def _lora_sources(loras: Sequence[Lora]) -> dict[str, str]:
    """Return each LoRA's source, by the adapter name under which it is loaded."""
    return {f"diffattn_{index}": lora.name for index, lora in enumerate(loras)}


def set_lora_scales(pipe: Pipeline, loras: Sequence[Lora]) -> None:
    """Set the scales of a recipe's loaded LoRAs, and leave the pipeline's other adapters alone."""
    scales = {name: lora.scale for name, lora in zip(_lora_sources(loras), loras, strict=True)}
    for layer in lora_layers(pipe):
        for name, scale in scales.items():
            layer.set_scale(name, scale)


@error_field("loras")
def _load_loras(pipe: Pipeline, loras: Sequence[Lora]) -> None:
    """Load LoRAs, and activate them beside the adapters that are active already."""
    before = {layer: layer.active_adapters for layer in lora_layers(pipe)}
    sources = _lora_sources(loras)
    for name, lora in zip(sources, loras, strict=True):
        repo, subfolder, file = locate(lora.name, "LoRA")
        options: dict[str, Any] = {"adapter_name": name, "use_safetensors": True}
        options |= {"weight_name": file.name} if file else {"subfolder": subfolder or None}
        if lora.part not in (None, next(iter(denoisers_of(pipe)))):
            options[f"load_into_{lora.part}"] = True
        try:
            with BUILD_LOCK:
                pipe.load_lora_weights(str(file.parent) if file else repo, **options)
        except Exception as error:  # diffusers and peft raise many kinds
            raise ModelError(
                f"Cannot load the LoRA {lora.name!r}: {' '.join(str(error).split())[:400]}"
            ) from error
        if not any(name in loaded for loaded in pipe.get_list_adapters().values()):
            raise ModelError(
                f"The LoRA {lora.name!r} has no weights for this model. Is it for another family?"
            )
    sources_in(pipe).update(sources)
    for layer in lora_layers(pipe):
        layer.set_adapter([*before.get(layer, ()), *sources])


@contextlib.contextmanager
def temporary_loras(pipe: Pipeline, loras: Sequence[Lora]) -> Iterator[None]:
    """Load LoRAs into a user's pipeline, and restore its own adapters afterwards."""
    before = {layer: layer.active_adapters for layer in lora_layers(pipe)}
    try:
        if loras:
            _load_loras(pipe, loras)
        yield
    finally:
        if loras and not before:
            pipe.unload_lora_weights()
        elif loras:
            pipe.delete_adapters([*_lora_sources(loras)])
            for layer, names in before.items():
                layer.set_adapter(names)


@error_field("embeddings")
def _check_embedding(name: str, cls: type) -> None:
    """Raise unless a pipeline of this class can load that file as a textual inversion."""
    if not hasattr(cls, "load_textual_inversion"):
        raise ModelError(f"{cls.__name__} takes no embeddings. Leave {name} out.")
    path = Path(name).expanduser()
    if not (path.is_file() and path.suffix == ".safetensors"):
        raise ModelError(f"The embedding {name!r} should be a .safetensors file that exists.")


@error_field("embeddings")
def _load_embedding(pipe: Pipeline, name: str) -> None:
    """Load a textual inversion as a new word, which is its file's name without the suffix."""
    path = Path(name).expanduser()
    with load_errors(name, "embedding"):
        tensors = load_file(path)
        if not tensors or (len(tensors) > 1 and tensors.keys() - _ENCODER_SUFFIXES):
            raise ValueError("it should hold one tensor, or one for each text encoder.")
        for key, vectors in tensors.items():
            suffix = _ENCODER_SUFFIXES.get(key, "")
            encoder = {x: getattr(pipe, x + suffix, None) for x in ("tokenizer", "text_encoder")}
            if None in encoder.values():
                raise ValueError("it was made for another family of models.")
            pipe.load_textual_inversion({path.stem: vectors}, **encoder)


@error_field("ip_adapter")
def _check_ip_adapter(name: str, spec: PipelineSpec, cls: type) -> None:
    """Raise unless a pipeline of class `cls` can load the IP-Adapter `name`.

    If `spec` has no image encoder, add the one stored beside the adapter. Otherwise diffusers would
    look for it itself, and might load an unsafe pickle file.
    """
    if not hasattr(cls, "load_ip_adapter"):
        raise ModelError(f"{spec.cls.__name__} takes no IP-Adapter. Leave it out.")
    source = locate(name, "IP-Adapter")
    with load_errors(name, "IP-Adapter"):
        if not (source.file and source.file.suffix == ".safetensors"):
            raise ValueError("name its .safetensors file, as in owner/repo/folder/file.safetensors")
        read_header(source.file)
    if "image_encoder" in spec.components:
        return
    try:
        if "vit-h" in source.file.name and Path(source.repo, source.subfolder).name != "models":
            raise ValueError("the one beside it is another")
        spec.replace("image_encoder", source.child("image_encoder"))
    except (OSError, ValueError) as error:
        raise ModelError(
            f"Cannot tell the image encoder of {name}. Name it, as in --part "
            "image_encoder=h94/IP-Adapter/models/image_encoder"
        ) from error


@error_field("ip_adapter")
def _load_ip_adapter(pipe: Pipeline, name: str) -> None:
    file = locate(name, "IP-Adapter").file
    assert file
    try:
        with BUILD_LOCK, load_errors(name, "IP-Adapter"):
            pipe.load_ip_adapter(str(file.parent), weight_name=file.name, subfolder="")
    except (KeyError, RuntimeError) as error:
        raise ModelError(
            f"The IP-Adapter {name!r} is for another model. Choose its own."
        ) from error
