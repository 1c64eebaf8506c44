"""Loading a diffusers pipeline by name, without downloaded code or pickles."""

import contextlib
import re
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import diffusers
import tokenizers
import torch
import transformers

from diffattn import compat
from diffattn.errors import SettingError, error_field
from diffattn.families import published
from diffattn.loading import devices, offloading
from diffattn.loading.components import Component, stock_class
from diffattn.loading.modular import ModularSpec
from diffattn.loading.pipeline_interface import interface_of
from diffattn.loading.pipeline_spec import BUILD_LOCK, NO_PART, Dtypes, PipelineSpec
from diffattn.loading.sources import Source, load_errors, locate, read_header
from diffattn.protocols import Pipeline
from diffattn.recipe.diffusers_features import dtype_name
from diffattn.recipe.model import Recipe


def load(
    name: str | Path,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    offload: devices.Offload | None = None,
    base: str | None = None,
) -> Any:
    """Load a pipeline from a hub id, a folder, a .safetensors or .gguf file, or "demo:dit".

    By default it runs on the best device, in float32 on a CPU and otherwise in the dtype that its
    family advises, with the fastest offloading that fits the GPU's free memory. `base` is the
    repository from which a single file takes its configuration and its other components.
    """
    target = devices.choose_device(device, offload)
    wanted = dtype_name(dtype) if dtype else None
    spec = read_spec(str(name), base)
    offloading.check_mode(offload, interface_of(spec.empty_pipeline()), {})
    pipe = build(spec, target, wanted)
    offloading.place(pipe, target, offload, Recipe())
    return pipe


@error_field("model")
def read_spec(name: str, base: str | None = None, parts: Mapping[str, str] = {}) -> PipelineSpec:
    """Return the PipelineSpec of the model `name`, without loading weights.

    `base` is the repository that supplies what a single file lacks. `parts` maps the names of
    components to the sources that replace them.
    """
    source = locate(name)
    if base and not source.file:
        raise SettingError(
            f"`base` is for a single file, and {name} is none. Leave it out.", field="base"
        )
    left_out = [component for component, each in parts.items() if each == NO_PART]
    with load_errors(name):
        header = read_header(source.file) if source.file else {}
    with error_field("base" if source.file else "model"), load_errors(name):
        base_repo = locate(base or _guess_base_repo(source.file, header)) if source.file else source
        spec = _read_index(name, base_repo, left_out)
        spec.header = header
        if source.file:
            spec.use_file(source, source.file, parts)
    for component, each in parts.items():
        with error_field("parts"), load_errors(each, component):
            if each == NO_PART:
                spec.check_optional(component)
            else:
                spec.replace(component, locate(each, component))
    return spec


def _read_index(name: str, repo: Source, left_out: Collection[str]) -> PipelineSpec:
    """Read a repository's model index, and return a PipelineSpec for it.

    If the index names no classic pipeline that diffusers has, the modular index is tried instead.
    """
    if repo.file or repo.subfolder:
        raise ValueError("a whole model is a folder or a hub id such as owner/name")
    try:
        index = diffusers.DiffusionPipeline.load_config(repo.repo)
    except OSError:
        if modular := ModularSpec.read(name, repo, left_out):
            return modular
        raise
    stated = getattr(diffusers, str(compat.class_name(index)), None)
    is_classic = isinstance(stated, type) and not issubclass(stated, diffusers.ModularPipeline)
    if not is_classic and (modular := ModularSpec.read(name, repo, left_out)):
        return modular
    listed = {key: x for key, x in index.items() if isinstance(x, list) and x[0]}
    own = {key: Component(stock_class(*x), repo.child(key)) for key, x in listed.items()}
    return PipelineSpec(name, repo, index, own)


def _guess_base_repo(file: Path, header: Mapping[str, torch.Tensor]) -> str:
    """Return the repository that a single file belongs to, by its header and then by its name."""
    candidates = published.base_repos(header)
    if len(candidates) == 1:
        return candidates[0].repository
    if not candidates:
        raise ValueError(
            "it is no checkpoint of a known model. If it is a LoRA, pass it as one; otherwise name "
            "the repository that it belongs to with --base"
        )
    choices = " or ".join(each.repository for each in candidates)
    named = [each for each in candidates if re.search(each.named, file.name, re.IGNORECASE)]
    if not (likely := named or [each for each in candidates if each.is_usual]):
        raise ValueError(f"its weights fit {choices}. Say which with --base")
    warnings.warn(
        f"{file.name} is taken for {likely[0].repository}. It fits {choices}: choose with --base.",
        stacklevel=2,
    )
    return likely[0].repository


def build(
    spec: PipelineSpec, device: torch.device, dtype: str | None, quantised: Mapping[str, str] = {}
) -> Any:
    """Load a pipeline in the dtypes that suit a device, without moving it there."""
    compat.warn_of_newer_diffusers()
    with BUILD_LOCK, error_field("model"), load_errors(spec.name):
        pipe = spec.build(dtypes_for(spec, device, dtype), quantised)
        _fix_llama_tokenizers(pipe, spec)
    return pipe


def dtypes_for(spec: PipelineSpec, device: torch.device, dtype: str | None = None) -> Dtypes:
    """Return the components' dtypes: the one named, or else the one that suits the device."""
    if dtype or device.type == "cpu":
        default = getattr(torch, dtype or "float32")
    else:
        config = spec.config_of(spec.denoisers[0]) if spec.denoisers else {}
        default = devices.native_dtype(spec.family.gpu_dtype(config), device)
    return {"default": default, **dict.fromkeys(spec.family.float32_components, torch.float32)}


def _fix_llama_tokenizers(pipe: Pipeline, spec: PipelineSpec) -> None:
    """Reload byte-level tokenizers that transformers 5 built as Llama 2's, which loses spaces."""
    for name, loaded in pipe.components.items():
        if isinstance(getattr(loaded, "tokenizer", loaded), transformers.LlamaTokenizer):
            with contextlib.suppress(OSError, ValueError):  # it has only SentencePiece's file
                _, source, _, revision, _ = spec.component(name)
                plain = transformers.PreTrainedTokenizerFast.from_pretrained(
                    source.repo, subfolder=source.subfolder, revision=revision
                )
                if isinstance(plain.backend_tokenizer.decoder, tokenizers.decoders.ByteLevel):
                    is_wrapped = hasattr(loaded, "tokenizer")
                    owner, key = (loaded, "tokenizer") if is_wrapped else (pipe, name)
                    setattr(owner, key, plain)


def hide_loading_bars() -> None:
    """Turn off the progress bars of diffusers and transformers for the whole process."""
    diffusers.logging.disable_progress_bar()
    transformers.logging.disable_progress_bar()
