"""The names by which a recipe asks for features of diffusers, which is imported late."""

import dataclasses
import inspect
import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from diffattn.errors import SettingError, suggest
from diffattn.recipe import catalogue

_DPM, _SDE = "DPMSolverMultistepScheduler", {"algorithm_type": "sde-dpmsolver++"}
_SAMPLERS: dict[str, tuple[str, dict[str, Any]]] = {
    "Euler": ("EulerDiscreteScheduler", {}),
    "Euler a": ("EulerAncestralDiscreteScheduler", {}),
    "DPM++ 2M": (_DPM, {"algorithm_type": "dpmsolver++"}),
    "DPM++ 2M SDE": (_DPM, _SDE),
    "DPM++ 3M SDE": (_DPM, _SDE | {"solver_order": 3}),
    "DPM++ SDE": ("DPMSolverSinglestepScheduler", {}),
    "DPM2": ("KDPM2DiscreteScheduler", {}),
    "DPM2 a": ("KDPM2AncestralDiscreteScheduler", {}),
    "Heun": ("HeunDiscreteScheduler", {}),
    "LMS": ("LMSDiscreteScheduler", {}),
    "DEIS": ("DEISMultistepScheduler", {}),
    "UniPC": ("UniPCMultistepScheduler", {}),
    **{name: (f"{name}Scheduler", {}) for name in ("DDIM", "DDPM", "PNDM", "LCM", "TCD")},
}
_SPACINGS = ("Karras", "Exponential", "Beta")
CACHES = {
    "first-block": "FirstBlockCacheConfig",
    "taylorseer": "TaylorSeerCacheConfig",
    "mag": "MagCacheConfig",
    "sea": "SeaCacheConfig",
    "pyramid": "PyramidAttentionBroadcastConfig",
    "faster": "FasterCacheConfig",
}
GUIDERS = {
    "cfg": "ClassifierFreeGuidance",
    "cfg-zero": "ClassifierFreeZeroStarGuidance",
    "apg": "AdaptiveProjectedGuidance",
    "tcfg": "TangentialClassifierFreeGuidance",
    "pag": "PerturbedAttentionGuidance",
    "slg": "SkipLayerGuidance",
}
QUANTISATIONS = ("nf4", "fp4", "int8", "fp8")


class Configured(NamedTuple):
    cls: Any  # None for the model's own
    settings: dict[str, Any]


def value_of(text: str) -> Any:
    """A number, true, false, none or a [list], and otherwise the text itself."""
    try:
        return json.loads(
            {"none": "null"}.get(text.lower(), text.lower()) if text.isalpha() else text
        )
    except (ValueError, RecursionError):
        return text


def _parsed(text: str) -> tuple[str, dict[str, Any]]:
    name, _, rest = text.partition(":")
    items = [item.partition("=") for item in catalogue.split(rest)]
    if not all(equals for _, equals, _ in items):
        raise SettingError(f"Cannot read {text!r}. Write NAME:key=value,key=value.")
    return name.strip(), {key.strip(): value_of(value.strip()) for key, _, value in items}


def _named(name: str, known: Collection[str], noun: str) -> str:
    by_plain = {catalogue.plain_name(each).replace(" ", ""): each for each in known}
    if found := by_plain.get(catalogue.plain_name(name).replace(" ", "")):
        return found
    raise SettingError(f"There is no {noun} {name!r}. {suggest(name, known, 20)}")


def check_settings(cls: Any, settings: Mapping[str, Any]) -> None:
    known = [*inspect.signature(cls.__init__).parameters][1:]
    for key in settings.keys() - known:
        raise SettingError(f"{cls.__name__} has no setting {key!r}. {suggest(key, known, 30)}")


def scheduler(text: str) -> Configured:
    import diffusers

    name, settings = _parsed(text)
    if not name:
        return Configured(None, settings)
    known = dict(_SAMPLERS)
    for sampler, (cls, own) in _SAMPLERS.items():
        known |= {
            f"{sampler} {x}": (cls, own | {f"use_{x.lower()}_sigmas": True}) for x in _SPACINGS
        }
    known |= {each: (each, {}) for each in dir(diffusers) if each.endswith("Scheduler")}
    # As k-diffusion and ComfyUI spell them.
    usual = name.removeprefix("k_").replace("dpmpp", "dpm++").replace("_ancestral", " a")
    cls, own = known[_named(usual, known, "scheduler")]
    # Whether there is a shift depends on the model, which is not known yet.
    check_settings(
        getattr(diffusers, cls), {k: x for k, x in (own | settings).items() if k != "shift"}
    )
    return Configured(getattr(diffusers, cls), own | settings)


def guider(text: str) -> Configured:
    from diffusers import guiders

    name, settings = _parsed(text)
    for key in settings.keys() & {"guidance_scale", "enabled"}:
        raise SettingError(f"A guider's {key} follows the setting `guidance`. Give that instead.")
    if not name:
        return Configured(None, settings)
    classes = (x for x in dir(guiders) if x.endswith("Guidance") and x != "BaseGuidance")
    known = GUIDERS | {each: each for each in classes}
    cls = getattr(guiders, known[_named(name, known, "guider")])
    check_settings(cls, settings)
    return Configured(cls, settings)


def cache(text: str) -> Configured:
    import diffusers

    name, settings = _parsed(text)
    offered = {key: cls for key, cls in CACHES.items() if hasattr(diffusers, cls)}
    cls = getattr(diffusers, offered[_named(name, offered, "cache")])
    check_settings(cls, settings)
    for field in dataclasses.fields(cls):
        if isinstance(field.default, int | float) and isinstance(settings.get(field.name), str):
            raise SettingError(
                f"The cache's {field.name} should be a number, as in {field.default}."
            )
    return Configured(cls, settings)


def attention(text: str) -> str:
    from diffusers import AttentionBackendName

    name = _named(text, [each.value for each in AttentionBackendName], "attention backend")
    if name.endswith("_hub"):
        raise SettingError(
            f"The backend {name} downloads its code, and diffattn runs none that is downloaded. "
            f"Install its package, and name {name.removesuffix('_hub')}."
        )
    return name


def quantisation(text: str) -> tuple[str, list[str]]:
    """From NAME[@PART+PART], to the name and the parts. None listed means the denoisers."""
    name, _, parts = text.partition("@")
    return _named(name, QUANTISATIONS, "quantisation"), [x.strip() for x in parts.split("+") if x]
