"""Reading a component's weights from a file, and checking that they are exactly the model's."""

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from diffattn import compat
from diffattn.families.published import PREFIXES

Tensors = dict[str, Tensor]

_SCALE = re.compile(r"\.(scale_weight|weight_scale)$")
# Only a product in fp8 scales its input. The others are markers.
_FOR_FP8_PRODUCTS = re.compile(r"(\.scale_input|\.input_scale|\.comfy_quant|scaled_fp8)$")
_OF_A_LAYER = re.compile(r"(weight|bias|scale)[^.]*$")  # unlike positions, schedules and markers
# Published files also hold what only training needs, and heads that no pipeline runs.
_NEVER_RUN = re.compile(
    r"(model_ema|loss)\.|(.*\.)?(logit_scale|lm_head)"
    r"|text_projection\.weight|decoder\.(block|embed_tokens|final_layer_norm)\."
)


def matters(key: str) -> bool:
    """Return whether a picture would be wrong if the tensor of this name were not loaded."""
    return bool(_OF_A_LAYER.search(key)) and not _NEVER_RUN.match(key)


def require_fit(model: Any, missing: Iterable[str], left_over: Iterable[str]) -> None:
    """Raise a ValueError if a model lacks weights, or has no place for some of a file's."""
    name, remedy = type(model).__name__, "Is it damaged, or for another model or base?"
    if keys := sorted(x for x in missing if "lm_head" not in x):
        raise ValueError(f"it lacks some weights of {name}, such as {keys[0]}. {remedy}")
    ignored = compat.ignored_weights(model)
    if keys := sorted(x for x in left_over if matters(x) and not any(y.search(x) for y in ignored)):
        raise ValueError(
            f"{name} has no place for {len(keys)} of its weights, such as {keys[0]}. {remedy}"
        )


def prefixed(keys: Iterable[str], cls: type) -> list[str]:
    """Return the keys of a file of several components that belong to a model of this class."""
    prefix = next(x for kind, x in PREFIXES.items() if re.search(kind, cls.__name__))
    return [key for key in keys if re.match(prefix, key)]


def _stripped(key: str) -> str:
    return re.sub(f"^({'|'.join(PREFIXES.values())})", "", key)


def own_keys(keys: Collection[str], cls: type) -> dict[str, str]:
    """Return the keys of a file that belong to a model of this class, each without its prefix."""
    return {x: _stripped(x) for x in prefixed(keys, cls) or (x for x in keys if x == _stripped(x))}


def read(file: Path, cls: type, dtype: torch.dtype) -> Tensors:
    """Read the tensors for a model of this class, with scaled fp8 weights multiplied out."""
    held = load_file(file)
    tensors = {x: held[x] for x in own_keys(held, cls) if not _FOR_FP8_PRODUCTS.search(x)}
    for key in [*filter(_SCALE.search, tensors)]:
        if (name := _SCALE.sub(".weight", key)) not in tensors:
            continue  # and so it is left over
        weight, scale = tensors[name], tensors.pop(key)
        is_by_row = scale.shape[:1] == weight.shape[:1] and scale.numel() == len(weight)
        if not (weight.is_floating_point() and (scale.numel() == 1 or is_by_row)):
            raise ValueError(
                f"its {name} is quantised to integers or in blocks, as by NVFP4 or MXFP8. Use a "
                "bf16, fp8 or GGUF file"
            )
        scale = scale.float().reshape(-1, *[1] * (weight.ndim - 1))
        tensors[name] = (weight.float() * scale).to(dtype)
    return tensors


def for_diffusers(model: Any, tensors: Mapping[str, Tensor]) -> Tensors:
    """Return a file's tensors by the names that a diffusers model has. Raise unless they fit."""
    expected, plain = model.state_dict().keys(), {_stripped(k): x for k, x in tensors.items()}
    # It may have diffusers' names already. Some converters need the prefix, and others keep it.
    readings, lacking = [(plain, list[str]())], None
    for given in () if expected <= plain.keys() else (dict(plain), dict(tensors)):
        try:
            readings.append(_converted(model, given))
        except (LookupError, RuntimeError, ValueError) as error:
            lacking = lacking or [f"{error}".strip("'")]
    best, passed_over = max(readings, key=lambda reading: len(expected & reading[0].keys()))
    missing = expected - best.keys()
    # Where no reading gets far, the converter's error tells best what is absent.
    missing = {*lacking} if lacking and len(missing) > len(expected) / 2 else missing
    require_fit(model, missing, [*passed_over, *(best.keys() - expected)])
    return {key: best[key] for key in expected}


def _converted(model: Any, tensors: Tensors) -> tuple[Tensors, list[str]]:
    """Rename tensors with diffusers' converter. Return them, and the keys that it passed over."""
    converted = compat.single_file_converter(type(model))(checkpoint=tensors, config=model.config)
    converted = {key: x for key, x in converted.items() if x is not None}
    # A converter takes a tensor out of its input, or passes it on, perhaps as a view.
    used = {x.data_ptr() or id(x) for x in converted.values()}
    return converted, [
        _stripped(k) for k, x in tensors.items() if (x.data_ptr() or id(x)) not in used
    ]
