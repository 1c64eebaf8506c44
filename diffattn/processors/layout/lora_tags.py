"""LoRAs that a prompt names, as in <lora:name:0.8>, and switching them in a pipeline."""

import contextlib
import math
import re
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from diffattn.errors import ModelError, SettingError, suggest
from diffattn.families import denoiser_in
from diffattn.protocols import Pipeline

_TAG = re.compile(r"<lora:([^<>]*+)>")
# What a recipe loaded each adapter from, keyed by the denoiser, which pipelines may share.
_SOURCES: "weakref.WeakKeyDictionary[Any, dict[str, str]]" = weakref.WeakKeyDictionary()


class Tag(NamedTuple):
    name: str
    scale: float = 1.0


def without_tags(prompt: str) -> str:
    return " ".join(filter(None, map(str.strip, _TAG.split(prompt)[::2])))


def tags_in(prompt: str) -> list[Tag]:
    return [*map(_tag, _TAG.findall(prompt))]


def _tag(text: str) -> Tag:
    name, colon, number = text.partition(":")
    try:
        tag = Tag(name.strip(), float(number) if colon else 1.0)
    except ValueError:
        tag = Tag("")
    if not (tag.name and math.isfinite(tag.scale)):
        raise SettingError(f"Cannot read <lora:{text:.80}>. Write <lora:name> or <lora:name:0.8>.")
    return tag


def sources_in(pipe: Pipeline) -> dict[str, str]:
    """Return a mutable table of the file or hub id that each LoRA adapter was loaded from."""
    return _SOURCES.setdefault(denoiser_in(pipe), {})


def adapter_for(name: str, sources: Mapping[str, str]) -> str:
    """Return the adapter that a tag names, by its whole source or else by its file's stem."""
    found = [adapter for adapter, source in sources.items() if source == name]
    found = found or [adapter for adapter, x in sources.items() if _short(x) == _short(name)]
    if len(found) > 1:
        raise SettingError(
            f"<lora:{name}> could be {sources[found[0]]} or {sources[found[1]]}. Write it out, and "
            "load each LoRA once."
        )
    if not found:
        raise SettingError(
            f"A region names the LoRA {name!r}, which is not loaded. Add it with --lora, or in "
            f"Python with pipe.load_lora_weights(..., adapter_name={name!r}). "
            f"{suggest(name, map(_short, sources.values())) if sources else ''}".strip()
        )
    return found[0]


def _short(source: str) -> str:
    return PureWindowsPath(source).name.removesuffix(".safetensors")  # it reads either slash


def lora_layers(pipe: Pipeline) -> list[Any]:
    """Return the LoRA layers of a pipeline's denoisers and text encoders."""
    parts = [part for part in pipe.components.values() if hasattr(part, "peft_config")]
    return [each for part in parts for each in part.modules() if hasattr(each, "set_scale")]


class LoraSwitch:
    """Switches the LoRAs that some tags name on and off in one pipeline."""

    def __init__(self, pipe: Pipeline, tags: Iterable[Tag]) -> None:
        names = {tag.name for tag in tags}
        layers, known = (lora_layers(pipe), sources_in(pipe)) if names else ([], {})
        sources = {each: known.get(each, each) for layer in layers for each in layer.scaling}
        self._adapters = {name: adapter_for(name, sources) for name in names}
        self._layers = {
            adapter: [layer for layer in layers if adapter in layer.scaling]
            for adapter in self._adapters.values()
        }
        for name, adapter in self._adapters.items():
            if any(layer.merged for layer in self._layers[adapter]):
                raise ModelError(
                    f"The LoRA {name!r} cannot be kept to a region while it or another is fused "
                    "into the same layers. Call pipe.unfuse_lora()."
                )
            if any(layer.disable_adapters for layer in self._layers[adapter]):
                raise ModelError(f"The LoRA {name!r} is disabled. Call pipe.enable_lora().")

    @contextlib.contextmanager
    def off(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for adapter, layers in self._layers.items():
                for layer in layers:
                    _activate(layer, [x for x in layer.active_adapters if x != adapter], undo)
            yield

    @contextlib.contextmanager
    def on(self, tags: Sequence[Tag]) -> Iterator[None]:
        """Turn these LoRAs on in the block, beside any others, each multiplied by its scale."""
        with contextlib.ExitStack() as undo:
            for tag in tags:
                adapter = self._adapters[tag.name]
                for layer in self._layers[adapter]:
                    _activate(layer, [*dict.fromkeys([*layer.active_adapters, adapter])], undo)
                    undo.callback(layer.scaling.update, {adapter: layer.scaling[adapter]})
                    layer.scaling[adapter] *= tag.scale
            yield


def _activate(layer: Any, adapters: list[str], undo: contextlib.ExitStack) -> None:
    for weight in layer.parameters():  # set_adapter also chooses which of them are trained
        undo.callback(setattr, weight, "requires_grad", weight.requires_grad)
    undo.callback(layer.set_adapter, layer.active_adapters)
    layer.set_adapter(adapters)
