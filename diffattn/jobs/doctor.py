"""The checks behind `diffattn doctor`: the device, its kernel and speed, and what fits a model."""

import functools
import importlib.metadata
import math
import platform
import timeit
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from diffattn.core.generation.stack import Stack, unmet_requirement
from diffattn.errors import DiffAttnError, ModelError
from diffattn.kernels import backends, block_sparse_attention, piecewise_attention
from diffattn.kernels.backends import reference, selfcheck
from diffattn.kernels.backends.comparing import TOLERANCE
from diffattn.kernels.backends.cpu import native
from diffattn.loading import devices, offloading, pipelines
from diffattn.loading.pipeline_interface import interface_of
from diffattn.recipe import registry
from diffattn.recipe.diffusers_features import dtype_name
from diffattn.recipe.model import Recipe
from diffattn.timing import format_bytes

PACKAGES = ("diffattn", "torch", "diffusers", "transformers", "accelerate", "peft")
EXTRAS = ("triton", "triton-windows", "xformers", "torchvision", "bitsandbytes", "gguf")
XFORMERS_ADVICE = "has no attention: install the `mslk` built for your torch, from PyTorch's index"
KERNELS = {"cuda": "the Triton kernel", "cpu": "the C++ kernel"}  # by the type of device
# Heads and tokens of 81 frames at 832 × 480 in a 1.3B model, and a part of that for a CPU.
GPU_SHAPE, CPU_SHAPE = (12, (21, 30, 52)), (1, (5, 30, 52))
HEAD_SIZE, DENSITY = 128, 0.125


class Finding(NamedTuple):
    """One line of the doctor's report."""

    name: str
    text: str
    is_fault: bool = False


def machine(device: torch.device) -> Iterator[Finding]:
    """Report the versions, the device, its dtype and backend, and the backend's check and speed."""
    yield from versions()
    yield Finding("device", f"{device} ({_description(device)})")
    is_cpu = device.type == "cpu"
    dtype = torch.float32 if is_cpu else devices.native_dtype(torch.bfloat16, device)
    yield Finding("dtype", dtype_name(dtype) + ", or what a model's family needs" * (not is_cpu))
    reason = f"there is no kernel for {device.type}"
    if device.type in KERNELS:
        reason = backends.why_unavailable(device.type, device) or ""
    backend = "torch" if reason else device.type
    faults = {each: _fault(backend, device, each) for each in TOLERANCE}
    if not (reason or faults[dtype]):
        yield Finding("backend", f"{backend}, since {KERNELS[backend]} is available")
    elif is_cpu:
        yield Finding("backend", f"{backend}, since {reason}" if reason else backend)
    else:
        reason = reason or f"{KERNELS[backend]} fails its self-check"
        yield Finding("backend", f"none, so sparse methods stay dense, since {reason}")
    if failed := "; ".join(filter(None, faults.values())):
        yield Finding("self-check", f"FAILED on the {backend} backend: {failed}", is_fault=True)
    else:
        yield Finding("self-check", f"passed on the {backend} backend, in all three dtypes")
    if not faults[dtype] and (is_cpu or not reason):
        yield _speed(device, dtype)


def versions() -> Iterator[Finding]:
    """Report the system, and the versions of the packages that are installed."""
    yield Finding("system", f"{platform.platform(terse=True)}, Python {platform.python_version()}")
    for name, packages in (("packages", PACKAGES), ("extras", EXTRAS)):
        yield Finding(name, ", ".join(f"{x} {v}" for x in packages if (v := _version(x))) or "none")
    # xformers' kernels moved to mslk, whose release on PyPI is an empty 0.0.0.
    if _version("xformers") and _version("mslk") == "0.0.0":
        yield Finding("xformers", XFORMERS_ADVICE)


def _version(package: str) -> str | None:
    return next((each.version for each in importlib.metadata.distributions(name=package)), None)


def _description(device: torch.device) -> str:
    if device.type == "cuda":
        gpu, free = torch.cuda.get_device_properties(device), offloading.free_bytes(device, {})
        toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        return (
            f"{gpu.name}, capability {gpu.major}.{gpu.minor}, {toolkit}, {format_bytes(free)} free"
        )
    if device.type != "cpu":
        return platform.machine()
    kinds = torch.backends.cpu.get_cpu_capability()
    bfloat16 = native.bfloat16_instructions() or "no bfloat16 instructions"
    note = "" if torch.accelerator.is_available() else "; torch sees no GPU"
    return f"threads: {torch.get_num_threads()}, {kinds}, {bfloat16}{note}"


def _fault(backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Return how the backend differs from the reference in this dtype, or None if it agrees."""
    q, k, v = torch.randn(3, 1, 2, 192, 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    blocks = torch.ones(1, 1, 3, 3, dtype=torch.bool).tril()
    allowed = blocks.repeat_interleave(64, 2).repeat_interleave(64, 3)
    expected = reference.attention(q, k, v, allowed, 64**-0.5)[0]
    try:
        q, k, v, blocks = (x.to(device) for x in (q, k, v, blocks))
        actual = block_sparse_attention(q, k, v, blocks, backend=backend).cpu()
    except (DiffAttnError, RuntimeError, TypeError) as error:  # the last for a dtype that MPS lacks
        return str(error)
    deviation = (actual - expected).norm() / expected.norm()
    if not deviation < TOLERANCE[dtype]:
        return f"{dtype} is off the reference by {deviation:.2g}"
    return selfcheck.failure(backend, q, v, (128, 64), "tolerance")


def _speed(device: torch.device, dtype: torch.dtype) -> Finding:
    """Time one call of piecewise attention, with all its planning, against torch's dense one."""
    heads, grid = CPU_SHAPE if device.type == "cpu" else GPU_SHAPE
    shape = (1, heads, math.prod(grid), HEAD_SIZE)
    noise = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    call = functools.partial(piecewise_attention, density=DENSITY, grid=grid)
    try:
        q, k, v = noise.to(device, dtype)
        dense = _seconds(lambda: torch.nn.functional.scaled_dot_product_attention(q, k, v))
        sparse = _seconds(lambda: call(q, k, v))
    except (DiffAttnError, RuntimeError) as error:
        return Finding("speed", f"FAILED: {error}", is_fault=True)
    return Finding(
        "speed",
        f"{dense / sparse:.2f}× dense: piecewise_attention {1000 * sparse:.1f} ms at density "
        f"{DENSITY}, SDPA {1000 * dense:.1f} ms, on noise of {shape} in {dtype_name(dtype)}",
    )


def _seconds(call: Callable[[], torch.Tensor]) -> float:
    """Return the shortest of three calls, of which the first may compile. `item` waits for each."""
    return min(timeit.repeat(lambda: call()[0, 0, 0, 0].item(), number=1, repeat=3))


def fit(name: str, device: torch.device) -> Iterator[Finding]:
    """Report a model's dtype, its offloading and which processors fit, without its weights."""
    if not (spec := pipelines.read_spec(name)).denoisers:
        raise ModelError(f"{name} has neither a unet nor a transformer. Name another model.")
    models = spec.empty_models(spec.components)
    model = models[spec.denoisers[0]]
    stack = Stack({"model": model}, ())
    family, kinds = stack.family, Counter(layer.kind for layer in stack.layers)
    yield Finding("denoiser", type(model).__name__)
    yield Finding("family", "unknown" if family.is_guess else type(family).__name__)
    yield Finding("attention", ", ".join(f"{count} {kind}" for kind, count in kinds.items()))
    if not family.trained_latent_size(model.config):
        yield Finding("training size", "unknown: give it to EntropyScale")
    dtypes = pipelines.dtypes_for(spec, device)
    yield Finding("model's dtype", dtype_name(dtypes["default"]))
    models = {key: x.type(dtypes.get(key, dtypes["default"])) for key, x in models.items()}
    needs = offloading.needs_of(models, interface_of(spec.empty_pipeline()), Recipe())
    for key, part in spec.components.items():
        if part.source.file and part.source.is_gguf:
            needs.weights[key] = part.source.file.stat().st_size
    free = offloading.free_bytes(device, {})
    yield Finding("offloading", f"{'none' if free is None else needs.fastest(free)}; {needs}")
    classes = registry.processor_classes()
    reasons = {
        k: unmet_requirement(x.model_construct(), stack.layers, family) for k, x in classes.items()
    }
    misfits = [Finding(key, f"no. {reason}") for key, reason in reasons.items() if reason]
    yield Finding("processors", f"{len(classes) - len(misfits)} of {len(classes)} fit")
    yield from misfits
