"""LoRAs that a prompt names, as in <lora:name:0.8>, and switching them in a pipeline."""

import contextlib
import copy
import functools
import math
import re
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from diffattn.compat import ACTIVE_ADAPTERS
from diffattn.errors import ModelError, SettingError, suggest
from diffattn.extend import around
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
    """Switches the LoRAs that <lora:name> tags name on and off in one pipeline."""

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

    def off(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which this thread runs without all these LoRAs."""
        return self._switched([(adapter, None) for adapter in self._layers])

    def on(self, tags: Sequence[Tag]) -> contextlib.AbstractContextManager[None]:
        """Return a context in which this thread runs with these LoRAs too, each at its scale."""
        return self._switched([(self._adapters[tag.name], tag.scale) for tag in tags])

    @contextlib.contextmanager
    def _switched(self, scales: Sequence[tuple[str, float | None]]) -> Iterator[None]:
        """Return a context in which this thread uses LoRAs at `scales`, pairs of (adapter, scale).

        A scale of None turns the adapter off. Copies of the layers are changed, so other threads
        are unaffected.
        """
        before, own = _copies.of_layers, dict[Any, Any]()
        for adapter, scale in scales:
            for layer in self._layers[adapter]:
                own[layer] = _with_adapter(own.get(layer, before.get(layer, layer)), adapter, scale)
        with contextlib.ExitStack() as undo:
            undo.callback(setattr, _copies, "of_layers", before)
            _copies.of_layers = before | own
            for layer, copied in own.items():
                undo.enter_context(around(layer, "forward", functools.partial(_forward_of, copied)))
            yield


class _Copies(threading.local):
    def __init__(self) -> None:
        self.of_layers: dict[Any, Any] = {}


_copies = _Copies()


class _Scaled:
    """A live view of a LoRA layer's `scaling` dict, with one adapter's scale times `factor`."""

    def __init__(self, scales: Any, adapter: str, factor: float) -> None:
        self._scales, self._adapter, self._factor = scales, adapter, factor

    def __getitem__(self, adapter: str) -> float:
        return self._scales[adapter] * (self._factor if adapter == self._adapter else 1)


def _with_adapter(layer: Any, adapter: str, scale: float | None) -> Any:
    """Return a shallow copy of a LoRA layer with one adapter on at this scale, or off for None."""
    copied, active = copy.copy(layer), [x for x in layer.active_adapters if x != adapter]
    if scale is not None:
        active.append(adapter)
        copied.scaling = _Scaled(layer.scaling, adapter, scale)
    setattr(copied, ACTIVE_ADAPTERS, active)
    return copied


def _forward_of(layer: Any, _: Any, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)
