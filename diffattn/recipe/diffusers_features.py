"""Parsing a recipe's names for diffusers' schedulers, guiders, caches, backends and dtypes."""

import dataclasses
import inspect
import json
from collections.abc import Collection
from typing import Any, Literal, get_args

from diffattn.errors import SettingError, error_field, suggest
from diffattn.recipe import registry

_DPM, _SDE = "DPMSolverMultistepScheduler", {"algorithm_type": "sde-dpmsolver++"}
PLAIN_SAMPLERS: dict[str, tuple[str, dict[str, Any]]] = {
    "Euler": ("EulerDiscreteScheduler", {}),
    "Euler a": ("EulerAncestralDiscreteScheduler", {}),
    "DPM++ 2M": (_DPM, {"algorithm_type": "dpmsolver++"}),
    "DPM++ 2M SDE": (_DPM, _SDE),
    "DPM++ 3M SDE": (_DPM, _SDE | {"solver_order": 3}),
    "DPM++ SDE": ("DPMSolverSinglestepScheduler", {"lower_order_final": True}),
    "DPM2": ("KDPM2DiscreteScheduler", {}),
    "DPM2 a": ("KDPM2AncestralDiscreteScheduler", {}),
    "Heun": ("HeunDiscreteScheduler", {}),
    "LMS": ("LMSDiscreteScheduler", {}),
    "DEIS": ("DEISMultistepScheduler", {}),
    "UniPC": ("UniPCMultistepScheduler", {}),
    **{name: (f"{name}Scheduler", {}) for name in ("DDIM", "DDPM", "PNDM", "LCM", "TCD")},
}
SAMPLERS: dict[str, tuple[str, dict[str, Any]]] = {
    f"{name} {spacing}".strip(): (
        cls,
        own | ({f"use_{spacing.lower()}_sigmas": True} if spacing else {}),
    )
    for name, (cls, own) in PLAIN_SAMPLERS.items()
    for spacing in ("", "Karras", "Exponential", "Beta")
}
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
DtypeName = Literal["float32", "float16", "bfloat16"]
_SHORT_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}

Configured = tuple[Any, dict[str, Any]]  # a class, or None for the model's own, and its settings


def value_of(text: str) -> Any:
    """Parse a number, true, false, none or a [list]. Return any other text unchanged."""
    try:
        return json.loads(
            {"none": "null"}.get(text.lower(), text.lower()) if text.isalpha() else text
        )
    except (ValueError, RecursionError):
        return text


def _name_and_settings(text: str) -> tuple[str, dict[str, Any]]:
    name, _, rest = text.partition(":")
    items = [item.partition("=") for item in registry.split(rest)]
    if not all(equals for _, equals, _ in items):
        raise SettingError(f"Cannot read {text!r}. Write NAME:key=value,key=value.")
    return name.strip(), {key.strip(): value_of(value.strip()) for key, _, value in items}


def _find_name(name: str, known: Collection[str], noun: str) -> str:
    by_plain = {registry.plain_name(each).replace(" ", ""): each for each in known}
    if found := by_plain.get(registry.plain_name(name).replace(" ", "")):
        return found
    raise SettingError(f"There is no {noun} {name!r}. {suggest(name, known, 20)}")


def check_settings(cls: Any, names: Collection[str]) -> None:
    """Raise unless the constructor of `cls` takes all these names."""
    known = [*inspect.signature(cls.__init__).parameters][1:]
    for key in {*names} - {*known}:
        raise SettingError(f"{cls.__name__} has no setting {key!r}. {suggest(key, known, 30)}")


def schedulers() -> dict[str, tuple[str, dict[str, Any]]]:
    """Return the name of the class and the settings that each name of a scheduler stands for."""
    import diffusers

    return SAMPLERS | {each: (each, {}) for each in dir(diffusers) if each.endswith("Scheduler")}


def guider_names() -> dict[str, str]:
    """Return the name of the class that each name of a guider stands for."""
    from diffusers import guiders

    classes = (x for x in dir(guiders) if x.endswith("Guidance") and x != "BaseGuidance")
    return GUIDERS | {each: each for each in classes}


@error_field("scheduler")
def scheduler(text: str) -> Configured:
    """Parse NAME[:key=value,...], where NAME is a scheduler's class or a sampler's usual name."""
    import diffusers

    (name, settings), known = _name_and_settings(text), schedulers()
    if not name:
        return None, settings
    # As k-diffusion and ComfyUI spell them.
    usual = name.removeprefix("k_").replace("dpmpp", "dpm++").replace("_ancestral", " a")
    found, own = known[_find_name(usual, known, "scheduler")]
    cls, settings = getattr(diffusers, found), own | settings
    # Whether there is a shift depends on the model, which is not known yet.
    check_settings(cls, settings.keys() - {"shift"})
    return cls, settings


@error_field("guider")
def guider(text: str) -> Configured:
    """Parse NAME[:key=value,...] into a guider's class and its settings."""
    from diffusers import guiders

    name, settings = _name_and_settings(text)
    for key in settings.keys() & {"guidance_scale", "enabled"}:
        raise SettingError(f"A guider's {key} follows the setting `guidance`. Give that instead.")
    if not name:
        return None, settings
    known = guider_names()
    cls = getattr(guiders, known[_find_name(name, known, "guider")])
    check_settings(cls, settings)
    return cls, settings


@error_field("cache")
def cache(text: str) -> Configured:
    """Parse NAME[:key=value,...] into a cache's configuration class and its settings."""
    import diffusers

    name, settings = _name_and_settings(text)
    offered = {key: cls for key, cls in CACHES.items() if hasattr(diffusers, cls)}
    cls = getattr(diffusers, offered[_find_name(name, offered, "cache")])
    check_settings(cls, settings)
    for field in dataclasses.fields(cls):
        if isinstance(field.default, int | float) and isinstance(settings.get(field.name), str):
            raise SettingError(
                f"The cache's {field.name} should be a number, as in {field.default}."
            )
    return cls, settings


@error_field("attention")
def attention(text: str) -> str:
    """Return diffusers' name for an attention backend. Raise if it downloads its code."""
    from diffusers import AttentionBackendName

    name = _find_name(text, [each.value for each in AttentionBackendName], "attention backend")
    if name.endswith("_hub"):
        raise SettingError(
            f"The backend {name} downloads its code, and diffattn runs none that is downloaded. "
            f"Install its package, and name {name.removesuffix('_hub')}."
        )
    return name


@error_field("quantize")
def quantisation(text: str) -> tuple[str, list[str]]:
    """Parse METHOD[@COMPONENT+COMPONENT] into the method's name and a list of component names."""
    name, _, parts = text.partition("@")
    return _find_name(name, QUANTISATIONS, "quantisation"), [
        x.strip() for x in parts.split("+") if x
    ]


def dtype_name(dtype: object) -> str:
    """Return "float32", "float16" or "bfloat16" for a torch dtype or a name such as "fp16"."""
    name = str(dtype).removeprefix("torch.")
    name = _SHORT_DTYPES.get(name, name)
    if name not in (known := get_args(DtypeName)):
        raise SettingError(f"There is no dtype {name!r}. {suggest(name, known)}", field="dtype")
    return name
