"""Every private name of torch and diffusers that diffattn relies on, in one place.

When a new release of theirs breaks something, tests/test_compat.py says what. diffusers is
imported late, since the kernels need only torch.
"""

import contextlib
import copy
import functools
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from diffattn.protocols import Denoiser, Pipeline, Scheduler

if TYPE_CHECKING:
    from pydantic._internal._model_construction import ModelMetaclass as ModelMetaclass

NEWEST_DIFFUSERS = "0.43"  # that was tested


@functools.cache
def warn_of_newer_diffusers() -> None:
    import diffusers
    from packaging.version import Version

    if Version(diffusers.__version__).release[:2] > Version(NEWEST_DIFFUSERS).release:
        warnings.warn(
            f"diffattn is tested up to diffusers {NEWEST_DIFFUSERS}, and this is "
            f"{diffusers.__version__}. If something fails, upgrade diffattn or install "
            f"'diffusers=={NEWEST_DIFFUSERS}.*'.",
            stacklevel=3,
        )


# torch

SDPA = torch._C._nn.scaled_dot_product_attention  # whatever has been patched over its public name
COMPILED_CALL = "_compiled_call_impl"  # the attribute that `module.compile()` sets


def uncompiled(model: Denoiser) -> Denoiser:
    """Return the module inside `torch.compile(module)`, or the model itself."""
    return getattr(model, "_orig_mod", model)


def node_in_backward() -> Any:
    """Return the node of the autograd graph that this thread is differentiating, or None."""
    return torch._C._current_autograd_node()


def may_be_recomputed() -> bool:
    """Return whether checkpointing may repeat this part of a pass that began with gradients."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None or not torch.is_grad_enabled()  # the reentrant kind turns them off


def version_of(x: Tensor) -> int:
    """Return a number that grows whenever the tensor is changed in place."""
    return 0 if x.is_inference() else x._version


def sdpa_with_lse(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float
) -> tuple[Tensor, Tensor] | None:
    """Return output and log-sum-exp from the fused kernel that SDPA would choose, or None."""
    aten = torch.ops.aten
    choice = SDPBackend(torch._fused_sdp_choice(q, k, v, bias, scale=scale))
    if choice == SDPBackend.FLASH_ATTENTION and not q.is_cuda:
        result = aten._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, attn_mask=bias, scale=scale
        )
    elif choice == SDPBackend.FLASH_ATTENTION and q.shape[3] % 8 == 0:
        result = aten._scaled_dot_product_flash_attention(q, k, v, scale=scale)
    elif choice == SDPBackend.CUDNN_ATTENTION:
        result = aten._scaled_dot_product_cudnn_attention(q, k, v, bias, True, scale=scale)
    elif choice == SDPBackend.EFFICIENT_ATTENTION:
        result = aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, scale=scale)
    else:
        return None
    return result[0], result[1].flatten(2)[..., : q.shape[2]]


# transformers and peft

ENCODE = "_encode_plus"  # sets a fast tokenizer's padding and truncation, and then encodes
ACTIVE_ADAPTERS = "_active_adapter"  # of a LoRA layer


def fast_tokenizers(pipe: Pipeline) -> list[Any]:
    """Return the pipeline's tokenizers that are not safe to call from two threads at once."""
    parts = (getattr(each, "tokenizer", each) for each in list(vars(pipe).values()))
    return [each for each in parts if hasattr(type(each), "set_truncation_and_padding")]


# diffusers: attention

MASKABLE_BACKENDS = ("xformers", "_native_cudnn", "_native_efficient", "_native_math")


def chosen_backend(of_layer: str | None) -> str | None:
    """Return the attention backend chosen for this layer or for all, or None for plain SDPA."""
    from diffusers.models import attention_dispatch

    active = attention_dispatch._AttentionBackendRegistry.get_active_backend()[0]
    chosen = attention_dispatch.AttentionBackendName(of_layer or active).value
    return None if chosen == "native" else chosen


def backend_of(attn_processor: object) -> str | None:
    """Return an attention processor's backend, or None if it uses plain SDPA or has no choice."""
    if not hasattr(attn_processor, "_attention_backend"):
        return None
    return chosen_backend(attn_processor._attention_backend)


@contextlib.contextmanager
def attention_backend(models: Sequence[Denoiser], name: str) -> Iterator[int]:
    """Set the models' attention backend in this context, and yield how many layers obey it."""
    from diffusers.models.attention_dispatch import _AttentionBackendRegistry as registry

    active = registry._active_backend  # a model sets that of the whole process too
    processors: list[Any] = [
        getattr(module, "processor", None) for each in models for module in each.modules()
    ]
    before = {
        each: each._attention_backend for each in processors if hasattr(each, "_attention_backend")
    }
    try:
        for model in models:
            model.set_attention_backend(name)
        yield len(before)
    finally:
        registry._active_backend = active
        for processor, backend in before.items():
            processor._attention_backend = backend


def parallel_config(attn_processor: object) -> Any:
    """Return an attention processor's ParallelConfig, or None on one device."""
    return getattr(attn_processor, "_parallel_config", None)


def ulysses_group(context_parallel_config: Any) -> Any:
    """Return the process group of the devices that share the heads."""
    return context_parallel_config._ulysses_mesh.get_group()


def pag_processors(pipe: Pipeline) -> Sequence[object]:
    """Return the attention processors that perturbed-attention guidance sets during a call."""
    return getattr(pipe, "_pag_attn_processors", ())


# diffusers: models


class ModelHook(NamedTuple):
    name: str
    is_stateful: bool  # as the caches are


def model_hooks(model: Denoiser) -> list[ModelHook]:
    """Return diffusers' hooks on the model's modules, as for offloading, casting and caches."""
    registries = filter(None, (getattr(m, "_diffusers_hook", None) for m in model.modules()))
    return [
        ModelHook(name, hook._is_stateful)
        for registry in registries
        for name, hook in registry.hooks.items()
    ]


def offloading_of(model: Any) -> str:
    """Return how the model's weights are offloaded: "none", "model", "group" or "sequential"."""
    if any("group_offloading" in hook.name for hook in model_hooks(model)):
        return "group"
    if any(weight.is_meta for weight in model.parameters()):
        return "sequential"
    return "model" if "Offload" in type(getattr(model, "_hf_hook", None)).__name__ else "none"


def can_offload_groups(model: Any) -> bool:
    """Return whether group offloading works on the model. An int8 layer keeps its own weights."""
    is_int8 = getattr(model, "is_loaded_in_8bit", False)
    return getattr(model, "_supports_group_offloading", True) and not is_int8


def offload_models(pipe: Pipeline) -> None:
    """Under model offloading, move a classic pipeline's models off the device until they run."""
    for model in list(vars(pipe).values()):
        if type(getattr(model, "_hf_hook", None)).__name__ == "CpuOffload":
            model._hf_hook.init_hook(model)


def is_cached(model: Denoiser, hooks: Sequence[ModelHook] = ()) -> bool:
    """Return whether a step cache is on: cache-dit's, TeaCache, or one among these `hooks`."""
    is_marked = any(getattr(model, name, False) for name in ("_is_cached", "enable_teacache"))
    return is_marked or any(hook.is_stateful for hook in hooks)


def register_like(stock: type, wrapped: type) -> None:
    """Register a wrapped processor class like the stock one, for guiders that skip layers."""
    from diffusers.hooks._helpers import AttentionProcessorRegistry as registry

    with contextlib.suppress(ValueError):  # they do not know the stock one either
        registry.register(wrapped, registry.get(stock))


def skips_scores(attention_module: Any) -> bool:
    """Return whether a diffusers guider now makes this layer skip attention and return v."""
    registry = getattr(attention_module, "_diffusers_hook", None)
    hooks = registry.hooks.values() if registry else ()
    return any(getattr(hook, "skip_attention_scores", False) for hook in hooks)


def can_checkpoint(model: Denoiser) -> bool:
    return model._supports_gradient_checkpointing


def has_repeated_blocks(model: Denoiser) -> bool:
    """Return whether `compile_repeated_blocks` knows what to compile in this model."""
    return bool(model._repeated_blocks)


def stated_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a configuration without the entries that only took their class's default."""
    return {k: x for k, x in config.items() if k not in config.get("_use_default_values", ())}


def class_name(config: Mapping[str, Any]) -> str | None:
    """Return the name of the class that a saved configuration is for."""
    return config.get("_class_name")


def single_file_kind(checkpoint: Mapping[str, Tensor]) -> tuple[str, str]:
    """Return the model type that diffusers sees in these weights, and that type's repository."""
    from diffusers.loaders import single_file_utils

    kind = single_file_utils.infer_diffusers_model_type(checkpoint)
    paths = single_file_utils.DIFFUSERS_DEFAULT_PIPELINE_PATHS[kind]
    return kind, paths["pretrained_model_name_or_path"]


def single_file_converter(cls: type) -> Any:
    """Return the function that renames a single file's weights for this class, or None."""
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES as known

    return known.get(cls.__name__, {}).get("checkpoint_mapping_fn")


def clip_from_single_file(cls: type, checkpoint: Mapping[str, Tensor], **options: Any) -> Any:
    """Build a CLIP text encoder from its weights in a file that holds a whole pipeline."""
    from diffusers.loaders import single_file_utils

    return single_file_utils.create_diffusers_clip_model_from_ldm(cls, checkpoint, **options)


def ignored_weights(model: Any) -> list[re.Pattern[str]]:
    """Return patterns for the weights that a model's published files have and it does not need."""
    return [*map(re.compile, model._keys_to_ignore_on_load_unexpected or ())]


def single_file_error() -> type[Exception]:
    from diffusers.loaders import single_file_utils

    return single_file_utils.SingleFileComponentError


# diffusers: pipelines and schedulers

ORIGIN = "_name_or_path"  # in a pipeline's configuration

# UniPC and SA-Solver rebuild the sample from the one before, which would undo every change to it.
CORRECTORS = ("multistep_uni_c_bh_update", "stochastic_adams_moulton_update")


# A guider calls one of these for each branch, with a `tuple_index` and an `identifier`.
GUIDER_BATCHES = ("_prepare_batch", "_prepare_batch_from_block_state")


def reads_negative(guider: Any) -> bool:
    """Return whether the guider uses the negative prompt in any step."""
    whole_run = copy.copy(guider)
    whole_run._num_inference_steps = None  # or it answers for the step at which it last was
    return whole_run.num_conditions > 1


def is_modular(pipe: object) -> bool:
    return any(cls.__name__ == "ModularPipeline" for cls in type(pipe).__mro__)


def modular_blocks(pipe: Pipeline) -> list[Any]:
    """Return all blocks that a modular pipeline runs, the outermost first, and not copies."""
    found = [pipe._blocks]
    for block in found:
        found += block.sub_blocks.values()
    return found


def execution_device(pipe: Pipeline) -> torch.device:
    """Return the device on which the pipeline computes, even while its weights are offloaded."""
    return pipe._execution_device


@contextlib.contextmanager
def without_progress_bar(pipe: Pipeline) -> Iterator[None]:
    before = getattr(pipe, "_progress_bar_config", {})
    pipe.set_progress_bar_config(disable=True)
    try:
        yield
    finally:
        pipe.set_progress_bar_config(**before)


def cleaned_caption(pipe: Pipeline, text: str, clean_caption: bool) -> str:
    """Return the text as PixArt's and Sana's pipelines hand it to their tokenizer."""
    return pipe._text_preprocessing(text, clean_caption)[0]


def rotary_embeddings(pipe: Pipeline, size: int, frames: int, device: torch.device) -> Any:
    """Return the cosines and sines that CogVideoX's pipeline computes for a square clip."""
    return pipe._prepare_rotary_positional_embeddings(size, size, frames, device)


def alpha_and_sigma(scheduler: Scheduler, sigma: Tensor) -> tuple[float, float] | None:
    """Return a multistep solver's weights of clean latents and of noise, or None for others."""
    if not hasattr(scheduler, "_sigma_to_alpha_sigma_t"):
        return None
    of_clean, of_noise = scheduler._sigma_to_alpha_sigma_t(sigma)
    return float(of_clean), float(of_noise)


def blocks_name(index: Mapping[str, Any]) -> str | None:
    """Return the name of the blocks' class in a modular pipeline's index."""
    return index.get("_blocks_class_name")


def modular_origin(pipe: Pipeline) -> str | None:
    """Return the folder or repository that a modular pipeline was loaded from."""
    return pipe._pretrained_model_name_or_path
