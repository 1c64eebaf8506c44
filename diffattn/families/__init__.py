"""One small description per model family. Nothing else in diffattn knows them.

To describe a model of your own, subclass `Family` and `register` it.
"""

import inspect
from typing import TypeVar

from diffattn.compat import is_modular, uncompiled
from diffattn.errors import ModelError, SettingError
from diffattn.families import audio, flux, image, video
from diffattn.families.base import Family, Rotary, Unknown
from diffattn.families.streams import Stream, TracedStream
from diffattn.families.token_layout import Extras, Order, Tokens
from diffattn.protocols import Denoiser, Pipeline

__all__ = ["Extras", "Family", "Order", "Rotary", "Stream", "Tokens", "TracedStream", "register"]

FAMILIES: dict[str, Family] = {}  # by the name of the denoiser's class
DENOISER_NAMES = ("unet", "transformer", "transformer_2", "transformer_ref")  # in a pipeline

F = TypeVar("F", bound=type[Family])


def register(family: F) -> F:
    """Make diffattn use this Family for its denoiser class. Works as a class decorator."""
    is_family = isinstance(family, type) and issubclass(family, Family)
    if not (is_family and isinstance(getattr(family, "denoiser", None), str)):
        raise SettingError(
            "register takes a subclass of diffattn.families.Family whose `denoiser` is the name "
            f"of a model class, not {family!r}."
        )
    FAMILIES[family.denoiser] = family()
    return family


def family_of(denoiser: type) -> Family:
    """Return the family of a denoiser class, or `Unknown` if none is registered."""
    known = (FAMILIES[cls.__name__] for cls in denoiser.__mro__ if cls.__name__ in FAMILIES)
    return next(known, Unknown())


def denoisers_of(pipe: Pipeline) -> dict[str, Denoiser]:
    """Return a pipeline's denoisers by component name, and raise if it has none."""
    found = {
        name: model for name in DENOISER_NAMES if (model := getattr(pipe, name, None)) is not None
    }
    if not found or not (hasattr(pipe, "progress_bar") or is_modular(pipe)):
        raise ModelError(
            f"Cannot attach to a {type(pipe).__name__}. Pass a diffusers pipeline that has a unet "
            "or a transformer, or pass its denoiser."
        )
    return found


def denoiser_in(pipe: Pipeline) -> Denoiser:
    """Return a pipeline's first denoiser, without any torch.compile wrapper."""
    return uncompiled(next(iter(denoisers_of(pipe).values())))


def family_in(pipe: Pipeline) -> Family:
    """Return the family of a pipeline's first denoiser."""
    return family_of(type(denoiser_in(pipe)))


# Every class in these modules that names a denoiser is a built-in family.
for _module in (image, flux, video, audio):
    for _, _family in inspect.getmembers(_module, lambda each: hasattr(each, "denoiser")):
        register(_family)
