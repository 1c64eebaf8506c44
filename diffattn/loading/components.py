"""Loading one component of a pipeline, which may be quantised."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import diffusers
import torch
import transformers

from diffattn import compat
from diffattn.errors import SettingError
from diffattn.loading import weights
from diffattn.loading.sources import Source, read_header

# diffusers logs these for every new guider, and for every block that an error passes through.
_NOISY_MESSAGES = ("Guiders are currently an experimental", "Error in block")
_NOISY_LOGGERS = ("guiders.guider_utils", "modular_pipelines.modular_pipeline")


class Component(NamedTuple):
    """The class of a pipeline's component, and where to load it from."""

    cls: Any
    source: Source
    config_source: Source | None = None  # for a single file
    revision: str | None = None  # only a modular index states a revision or a variant
    variant: str | None = None


def stock_class(library: str, name: object) -> Any:
    """Look up a class that a repository names, in diffusers or transformers and nowhere else."""
    libraries = {"diffusers": diffusers, "transformers": transformers}
    module = libraries.get(library) or getattr(diffusers.pipelines, library, None)
    found = getattr(module, str(name), None) or getattr(
        module, str(name).removesuffix("Fast"), None
    )
    if found is None and library != "transformers":  # diffusers maps transformers' old names
        raise ValueError(f"{name} is not part of this diffusers, and downloaded code is not run")
    return found or object


@contextlib.contextmanager
def quiet_diffusers() -> Iterator[None]:
    """Hide diffusers' log messages about experimental guiders and about failing blocks."""

    def keeps(record: logging.LogRecord) -> bool:
        return not record.getMessage().lstrip().startswith(_NOISY_MESSAGES)

    with contextlib.ExitStack() as undo:
        for name in _NOISY_LOGGERS:
            (logger := logging.getLogger(f"diffusers.{name}")).addFilter(keeps)
            undo.callback(logger.removeFilter, keeps)
        yield


def check_quantisable(name: str, component: Component, method: str) -> None:
    """Raise unless this machine can quantise the component by that method."""
    is_gguf = component.source.is_gguf
    is_diffusers = issubclass(component.cls, diffusers.ModelMixin)
    if is_gguf or not issubclass(component.cls, torch.nn.Module):
        cause = "is a GGUF file, which is quantised already" if is_gguf else "has no weights"
        raise SettingError(f"Cannot quantise {name} to {method}: it {cause}. Name others after @.")
    if method != "fp8":
        import bitsandbytes  # noqa: F401

        if is_diffusers and not torch.accelerator.is_available():
            raise SettingError(f"diffusers needs a GPU to quantise {name} to {method}. Use fp8.")
    elif not is_diffusers:
        raise SettingError(
            f"fp8 is for diffusers' own models, and {name} is none. Use int8 or nf4."
        )


def load(component: Component, dtype: torch.dtype, quantisation: str | None = None) -> Any:
    """Load a model, tokenizer, scheduler or guider, without pickles or downloaded code."""
    cls, source = component.cls, component.source
    where = {"subfolder": source.subfolder, "revision": component.revision}
    if issubclass(cls, diffusers.SchedulerMixin | diffusers.BaseGuidance):
        with quiet_diffusers():
            return cls.from_pretrained(source.repo, **where)
    if not issubclass(cls, torch.nn.Module):
        return cls.from_pretrained(source.repo, trust_remote_code=False, **where)
    library = diffusers if issubclass(cls, diffusers.ModelMixin) else transformers
    options: dict[str, Any] = {"dtype": dtype}
    if quantisation in ("nf4", "fp4"):
        options["quantization_config"] = library.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type=quantisation, bnb_4bit_compute_dtype=dtype
        )
    elif quantisation == "int8":
        options["quantization_config"] = library.BitsAndBytesConfig(load_in_8bit=True)
    if source.file is None:
        where["variant"] = component.variant or source.variant([dtype])
        options |= {"trust_remote_code": False} if library is transformers else {}
        model = _pretrained(cls, source.repo, use_safetensors=True, **where, **options)
    else:
        from_file = _diffusers_file if library is diffusers else _transformers_file
        model = from_file(cls, source, component.config_source, options)
    if quantisation == "fp8":
        model.enable_layerwise_casting(torch.float8_e4m3fn, dtype)
    elif quantisation in ("nf4", "fp4"):
        keep_odd_layers_unpacked(model)
    return model


def _pretrained(cls: Any, folder: Any, **options: Any) -> Any:
    """Call `from_pretrained`, and raise where it would only log that the weights do not fit."""
    try:
        model, found = cls.from_pretrained(folder, output_loading_info=True, **options)
    except NotImplementedError as error:  # torch's, for moving weights that were not loaded
        raise ValueError(f"it lacks some weights of {cls.__name__}") from error
    weights.require_fit(model, found["missing_keys"], found["unexpected_keys"])
    return model


def _diffusers_file(cls: Any, source: Any, config: Any, options: dict[str, Any]) -> Any:
    if not compat.single_file_converter(cls):
        raise ValueError(f"diffusers reads no single file of a {cls.__name__}. Give its folder")
    subfolder = config.subfolder or None
    with torch.device("meta"):
        empty = cls.from_config(cls.load_config(config.repo, subfolder=subfolder))
    if source.is_gguf:
        header = read_header(source.file)
        given: Any = str(source.file)
        weights.for_diffusers(empty, {key: header[key] for key in weights.own_keys(header, cls)})
        options["quantization_config"] = diffusers.GGUFQuantizationConfig(options["dtype"])
    else:
        given = weights.for_diffusers(empty, weights.read(source.file, cls, options["dtype"]))
    try:
        return cls.from_single_file(given, config=config.repo, subfolder=subfolder, **options)
    except (NotImplementedError, KeyError) as error:  # the first is torch's for weights not loaded
        raise ValueError(f"it lacks some weights of {cls.__name__}") from error


def _transformers_file(cls: Any, source: Any, config: Any, options: dict[str, Any]) -> Any:
    file, dtype = source.file, options["dtype"]
    tensors = {} if source.is_gguf else weights.read(file, cls, dtype)
    if "CLIPText" in cls.__name__ and weights.prefixed(tensors, cls):  # perhaps as OpenCLIP's
        where = {"config": config.repo, "subfolder": config.subfolder}
        clip = compat.clip_from_single_file(cls, tensors, torch_dtype=dtype, **where)
        tensors = {key: x for key, x in clip.state_dict().items() if not x.is_meta}
    options["config"] = cls.config_class.from_pretrained(config.repo, subfolder=config.subfolder)
    if source.is_gguf:
        return _pretrained(cls, file.parent, gguf_file=file.name, **options)
    named = {name: tensors[key] for key, name in weights.own_keys(tensors, cls).items()}
    return _pretrained(cls, None, state_dict=named, **options)


def keep_odd_layers_unpacked(model: torch.nn.Module) -> None:
    """Stop bitsandbytes from repacking the 4-bit layers that do not fit its blocks.

    On a CPU with AVX-512's bfloat16 instructions it repacks every layer, and fails on those.
    """
    from bitsandbytes.nn import Linear4bit

    for layer in model.modules():
        if isinstance(layer, Linear4bit) and (layer.out_features % 32 or layer.in_features % 64):
            layer.support_avx512bf16_for_cpu = False
