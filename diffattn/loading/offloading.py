"""Estimating a job's memory, and placing its pipeline with the fastest offloading that fits."""

import math
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple, get_args

import psutil
import torch
from accelerate.hooks import remove_hook_from_module
from diffusers.hooks import apply_group_offloading
from tqdm import tqdm

from diffattn import compat
from diffattn.errors import ModelError, SettingError
from diffattn.extend.layers import layers_of
from diffattn.families import DENOISER_NAMES, family_of
from diffattn.loading import devices
from diffattn.loading.pipeline_interface import PipelineInterface, interface_of
from diffattn.protocols import Pipeline
from diffattn.recipe.model import Recipe
from diffattn.timing import format_bytes

GIB = 2**30
MODES = get_args(devices.Offload)  # the fastest first
SPARE = GIB  # for workspaces, fragmentation and a text's activations
# These leave room to decode, and to run a denoiser whose tokens cannot be counted.
PICTURE_HEADROOM, VIDEO_HEADROOM = 4 * GIB, 10 * GIB
ACTIVATIONS = 20  # a forward pass's peak, in sizes of the keys of its largest layer

Models = Mapping[str, Any]  # a pipeline's torch modules, by name


class Needs(NamedTuple):
    """Holds the bytes that a job needs on its device, and the offloading modes that work for it."""

    weights: dict[str, int]  # by component
    denoising: int  # for activations, and for what the methods keep
    decoding: int
    modes: list[str]

    def fastest(self, free: float) -> str:
        """Return the fastest mode that fits into `free` bytes, or else the leanest."""
        sizes = self.weights
        beside = sum(size for name, size in sizes.items() if name in ("vae", "controlnet"))
        in_turn = (
            size + (beside + self.denoising if name in DENOISER_NAMES else SPARE)
            for name, size in sizes.items()
        )
        peaks = {"none": sum(sizes.values()) + max(self.denoising, self.decoding)}
        peaks["model"] = max(in_turn)  # decoding falls back on tiles
        return next((mode for mode in self.modes if peaks.get(mode, 0) <= free), self.modes[-1])

    def most_rows(self, free: float, wanted: int) -> int:
        """Return how many of `wanted` outputs one call can make with the offloading of one."""
        each = self.denoising - SPARE
        calls = (self._replace(denoising=SPARE + rows * each) for rows in range(1, wanted + 1))
        return sum(call.fastest(free) == self.fastest(free) for call in calls)

    def __str__(self) -> str:
        weights, more = sum(self.weights.values()), max(self.denoising, self.decoding)
        return (
            f"the weights take {format_bytes(weights)}, and the job is allowed {format_bytes(more)}"
        )


def needs_of(models: Models, interface: PipelineInterface, recipe: Recipe) -> Needs:
    """Estimate what running the recipe needs. The models may be on the meta device."""
    weights = {name: sum(x.nbytes for x in model.parameters()) for name, model in models.items()}
    denoising = decoding = VIDEO_HEADROOM if interface.makes_video else PICTURE_HEADROOM
    if keys := _key_bytes(models, interface, recipe):
        kept = sum(x.kept_bytes(sum(keys)) for x in recipe.processors)
        kept += recipe.workflow.kept_bytes(sum(keys), "unet" in models) if recipe.workflow else 0
        denoising = int(SPARE + ACTIVATIONS * max(keys) + kept)
    return Needs(weights, denoising, decoding, _usable_modes(models, interface))


def _key_bytes(models: Models, interface: PipelineInterface, recipe: Recipe) -> list[float]:
    """Return the size of the picture's keys in each attention layer, or [] if that is unknown."""
    model = next((models[name] for name in DENOISER_NAMES if name in models), None)
    if model is None or (family := family_of(type(model))).is_guess or family.is_audio:
        return []
    in_time, in_space = family.usual_stride
    in_space = getattr(models.get("vae"), "config", {}).get("scale_factor_spatial") or in_space
    stated = {k: x.default for k, x in interface.parameters.items() if isinstance(x.default, int)}
    width, height = recipe.size or (stated.get("width"), stated.get("height"))
    axes = zip(
        (recipe.frames or stated.get("num_frames"), height, width),
        (in_time, in_space, in_space),
        family.trained_latent_size(model.config) or (None, None, None),
        (81 if family.is_video else 1, 1024, 1024),
        strict=True,
    )
    cells = (
        known if known and not x else math.ceil((x or usual) / n) for x, n, known, usual in axes
    )
    tokens = math.prod(cells) / math.prod(family.patch(model.config))
    layers = layers_of(model, family)
    widths = [
        next(x.in_features for x in layer.module.modules() if isinstance(x, torch.nn.Linear))
        for layer in [x for x in layers if x.kind != "cross"] or layers
    ]
    # A UNet's channels double where its tokens fall to a quarter.
    finest = model.config.block_out_channels[0] if family.halves_grid else None
    itemsize = 4 if model.dtype == torch.float32 else 2
    return [itemsize * x * tokens * ((finest or x) / x) ** 2 for x in widths]


def _usable_modes(models: Models, interface: PipelineInterface) -> list[str]:
    """List the modes that work. Group offloading, if it works, replaces the slower sequential."""
    modes = [mode for mode in MODES if not _obstacle(mode, models, interface)]
    return modes[: modes.index("group") + 1] if "group" in modes else modes


def _obstacle(mode: str, models: Models, interface: PipelineInterface) -> str | None:
    """Return why an offloading mode would fail on these models, or None if it works."""
    if mode == "model" and getattr(interface.pipe, "model_cpu_offload_seq", "") is None:
        return f"{interface.name} does not say in which order its models run"
    if mode == "sequential" and compat.is_modular(interface.pipe):
        return "the pipeline is modular"
    for name, model in models.items():
        if mode == "sequential" and getattr(model, "quantization_method", None):
            return f"its {name} is quantised"
        if mode == "group" and not (_stays(name) or compat.can_offload_groups(model)):
            return f"diffusers cannot move its {name} in groups"
    return None


def _stays(name: str) -> bool:
    """Return whether group offloading leaves this component on the device.

    Decoders stay, since they are small. Groups would also undo a decoder's change to float32, and
    would prefetch its layers in the wrong order when it decodes in tiles.
    """
    return name.endswith(("vae", "movq", "vocoder"))


def _models(pipe: Pipeline) -> Models:
    return {name: x for name, x in pipe.components.items() if isinstance(x, torch.nn.Module)}


def free_bytes(device: torch.device, models: Models) -> int | None:
    """Return the memory that the models may take, with what they hold, or None off CUDA."""
    if device.type != "cuda":
        return None
    held = sum(x.nbytes for model in models.values() for x in model.parameters() if x.is_cuda)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached + held


def check_mode(mode: str | None, interface: PipelineInterface, models: Models) -> None:
    """Raise if a pipeline cannot take this offloading. Before loading, `models` is empty."""
    if mode and (reason := _obstacle(mode, models, interface)):
        others = " or ".join(reversed(_usable_modes(models, interface)))
        raise SettingError(
            f"This model cannot take {mode} offloading, since {reason}. Use {others}."
        )


def place(pipe: Pipeline, device: torch.device, offload: str | None, recipe: Recipe) -> None:
    """Move a pipeline to a device, by default with the fastest offloading that fits the recipe."""
    models, interface = _models(pipe), interface_of(pipe)
    check_mode(offload, interface, models)
    try:
        if offload not in (None, "none"):
            _offload(pipe, device, offload, needs_of(models, interface, recipe))
        elif offload or not make_room(pipe, device, recipe):
            pipe.to(device)
    except torch.OutOfMemoryError as error:
        raise ModelError(f"The model does not fit on {device}. {remedy(pipe, device)}") from error


def make_room(pipe: Pipeline, device: torch.device, recipe: Recipe) -> bool:
    """Offload more, and say so, if the recipe would not fit otherwise. Return whether it did."""
    if (free := free_bytes(device, models := _models(pipe))) is None:
        return False
    needs = needs_of(models, interface_of(pipe), recipe)
    if MODES.index(mode := needs.fastest(free)) <= _leanest_in(models):
        return False
    tqdm.write(
        f"Using {mode} offloading, since {device} has {format_bytes(free)} free, {needs}.",
        file=sys.stderr,
    )
    _offload(pipe, device, mode, needs)
    return True


def most_rows(pipe: Pipeline, recipe: Recipe, wanted: int) -> int:
    """Return how many of `wanted` outputs like the recipe's fit into one call of the pipeline."""
    if (free := free_bytes(compat.execution_device(pipe), models := _models(pipe))) is None:
        return wanted
    return needs_of(models, interface_of(pipe), recipe).most_rows(free, wanted)


def _leanest_in(models: Models) -> int:
    """Return the index in MODES of the strongest offloading that any of the models has."""
    return max((MODES.index(compat.offloading_of(x)) for x in models.values()), default=0)


def _offload(pipe: Pipeline, device: torch.device, mode: str, needs: Needs) -> None:
    models = _models(pipe)
    if mode == "group":
        getattr(pipe, "remove_all_hooks", lambda: None)()  # of model offloading, as below
        # Pinned memory is rounded up to powers of two, so it may take twice the weights' size.
        pinned = 2 * (sum(needs.weights.values()) + needs.denoising)
        options = {
            "use_stream": device.type == "cuda",
            "low_cpu_mem_usage": psutil.virtual_memory().available < pinned,
        }
        for name, model in models.items():
            remove_hook_from_module(model)
            if _stays(name):
                model.to(device)
            else:
                apply_group_offloading(model, device, offload_type="leaf_level", **options)
    else:
        interface_of(pipe).offload(device, mode, needs.denoising)
    if any(family_of(type(model)).is_video for model in models.values()):
        pipe.vae.enable_tiling()  # where the weights are a squeeze, a whole clip is too
    devices.free_memory()


def remedy(pipe: Pipeline, device: torch.device) -> str:
    """Return a sentence that says what this pipeline can do about a lack of memory."""
    smaller = "a smaller size" + " or fewer frames" * interface_of(pipe).makes_video
    if device.type not in ("cpu", "mps"):  # whose memory is the host's
        modes = _usable_modes(models := _models(pipe), interface_of(pipe))
        if leaner := [mode for mode in modes if MODES.index(mode) > _leanest_in(models)]:
            return f"Set `offload` to {' or else '.join(leaner)}, or ask for {smaller}."
    return f"Ask for {smaller}, or leave out methods that take gradients or keep references."
