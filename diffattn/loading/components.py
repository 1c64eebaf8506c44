"""Loading one part of a pipeline, which may be quantised."""

from typing import Any

import diffusers
import torch
import transformers
from safetensors.torch import load_file

from diffattn.errors import SettingError
from diffattn.families.published import PREFIX
from diffattn.loading import quiet
from diffattn.loading.stock import Part


def check_quantisable(name: str, part: Part, method: str) -> None:
    is_gguf = part.source.file and part.source.file.suffix.lower() == ".gguf"
    if is_gguf or not issubclass(part.cls, torch.nn.Module):
        cause = "is a GGUF file, which is quantised already" if is_gguf else "has no weights"
        raise SettingError(f"Cannot quantise {name} to {method}: it {cause}. Name others after @.")
    if method != "fp8":
        import bitsandbytes  # noqa: F401

        if issubclass(part.cls, diffusers.ModelMixin) and not torch.accelerator.is_available():
            raise SettingError(f"diffusers needs a GPU to quantise {name} to {method}. Use fp8.")
    elif not issubclass(part.cls, diffusers.ModelMixin):
        raise SettingError(
            f"fp8 is for diffusers' own models, and {name} is none. Use int8 or nf4."
        )


def load(part: Part, dtype: torch.dtype, quantisation: str | None = None) -> Any:
    cls, source, _, revision, variant = part
    place = {"subfolder": source.subfolder, "revision": revision}
    if issubclass(cls, diffusers.SchedulerMixin | diffusers.BaseGuidance):
        with quiet.new_guiders():
            return cls.from_pretrained(source.place, **place)
    if not issubclass(cls, torch.nn.Module):
        return cls.from_pretrained(source.place, trust_remote_code=False, **place)
    library = diffusers if issubclass(cls, diffusers.ModelMixin) else transformers
    options: dict[str, Any] = {"dtype": dtype}
    if quantisation in ("nf4", "fp4"):
        options["quantization_config"] = library.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type=quantisation, bnb_4bit_compute_dtype=dtype
        )
    elif quantisation == "int8":
        options["quantization_config"] = library.BitsAndBytesConfig(load_in_8bit=True)
    if source.file is None:
        place["variant"] = variant or source.variant()
        options |= {"trust_remote_code": False} if library is transformers else {}
        model = cls.from_pretrained(source.place, use_safetensors=True, **place, **options)
    else:
        model = (_own_file if library is diffusers else _encoder_file)(part, options)
    if quantisation == "fp8":
        model.enable_layerwise_casting(torch.float8_e4m3fn, dtype)
    elif quantisation in ("nf4", "fp4"):
        keep_odd_layers_unpacked(model)
    return model


def _own_file(part: Part, options: dict[str, Any]) -> Any:
    cls, source, config, *_ = part
    assert source.file
    weights: Any = str(source.file)
    if source.file.suffix.lower() == ".gguf":
        options["quantization_config"] = diffusers.GGUFQuantizationConfig(options["dtype"])
    elif "Transformer" in cls.__name__:  # not all of their converters take it off
        weights = {key.removeprefix(PREFIX): x for key, x in load_file(weights).items()}
    if config:
        options |= {"config": config.place, "subfolder": config.subfolder or None}
    try:
        return cls.from_single_file(weights, **options)
    except (NotImplementedError, KeyError) as error:  # the first is torch's for weights not loaded
        raise ValueError(f"it lacks some weights of {cls.__name__}") from error


def _encoder_file(part: Part, options: dict[str, Any]) -> Any:
    cls, source, home, *_ = part
    assert source.file
    assert home
    options["config"] = cls.config_class.from_pretrained(home.place, subfolder=home.subfolder)
    is_gguf = source.file.suffix.lower() == ".gguf"
    weights = {"gguf_file": source.file.name} if is_gguf else {"state_dict": load_file(source.file)}
    model, found = cls.from_pretrained(
        source.file.parent if is_gguf else None, output_loading_info=True, **weights, **options
    )
    if found["missing_keys"]:
        raise ValueError(f"it lacks some weights of {cls.__name__}")
    return model


def keep_odd_layers_unpacked(model: torch.nn.Module) -> None:
    """Stop bitsandbytes from repacking the 4-bit layers that do not fit its blocks.

    On a CPU with AVX-512's bfloat16 instructions it repacks every layer, and fails on those.
    """
    from bitsandbytes.nn import Linear4bit

    for layer in model.modules():
        if isinstance(layer, Linear4bit) and (layer.out_features % 32 or layer.in_features % 64):
            layer.support_avx512bf16_for_cpu = False
