"""The checks behind `diffattn doctor`: versions, kernel backends, and what fits a model."""

import importlib.metadata
import platform
import sys
from collections import Counter
from typing import NamedTuple

import torch

from diffattn.core.generation.stack import Stack, unmet_requirement
from diffattn.errors import DiffAttnError
from diffattn.kernels import backends, block_sparse_attention
from diffattn.kernels.backends import reference, selfcheck
from diffattn.kernels.backends.cpu import native
from diffattn.loading import devices, pipelines
from diffattn.recipe import registry

PACKAGES = ("diffattn", "torch", "diffusers", "transformers", "accelerate")
EXTRAS = ("triton", "xformers", "torchvision", "bitsandbytes", "gguf")
XFORMERS_ADVICE = "has no attention: install the `mslk` built for your torch, from PyTorch's index"


class Finding(NamedTuple):
    """One line of the doctor's report."""

    name: str
    text: str
    is_fault: bool = False


def versions() -> list[Finding]:
    """Report the versions of Python and the packages, and the default device."""
    device = devices.choose_device(None)
    if device.type == "cuda":
        detail = torch.cuda.get_device_name(device)
    else:
        detail = f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
        detail += f", {native.bfloat16_instructions() or 'no bfloat16 instructions'}"
    # xformers' kernels moved to mslk, whose release on PyPI is an empty 0.0.0.
    lacks_kernels = _version("xformers") != "not installed" and _version("mslk") == "0.0.0"
    return [
        Finding("python", platform.python_version()),
        *(Finding(package, _version(package)) for package in PACKAGES + EXTRAS),
        *([Finding("xformers", XFORMERS_ADVICE)] if lacks_kernels else []),
        Finding("device", f"{device} ({detail})"),
    ]


def _version(package: str) -> str:
    if package == "triton" and sys.platform == "win32":
        package = "triton-windows"
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def kernel_backends() -> list[Finding]:
    """Report whether each kernel backend is usable here and agrees with the reference."""
    findings = []
    for backend in backends.BACKENDS:
        device = devices.choose_device(None) if backend == "torch" else torch.device(backend)
        if backend == "cuda" and not torch.cuda.is_available():
            findings.append(Finding(backend, "not usable: torch sees no NVIDIA GPU"))
        elif reason := backends.why_unavailable(backend, device):
            findings.append(Finding(backend, f"not usable: {reason}"))
        elif faults := [
            f for dtype in selfcheck.TOLERANCE if (f := _fault(backend, device, dtype))
        ]:
            findings.append(Finding(backend, f"FAILED: {'; '.join(faults)}", is_fault=True))
        else:
            findings.append(Finding(backend, "passed its self-check in all three dtypes"))
    return findings


def _fault(backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    q, k, v = torch.randn(3, 1, 2, 192, 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    blocks = torch.ones(1, 1, 3, 3, dtype=torch.bool).tril()
    allowed = blocks.repeat_interleave(64, 2).repeat_interleave(64, 3)
    expected = reference.attention(q, k, v, allowed, 64**-0.5)[0]
    q, k, v, blocks = (x.to(device) for x in (q, k, v, blocks))
    try:
        actual = block_sparse_attention(q, k, v, blocks, backend=backend).cpu()
    except (DiffAttnError, RuntimeError) as error:
        return str(error)
    deviation = (actual - expected).norm() / expected.norm()
    if not deviation < selfcheck.TOLERANCE[dtype]:
        return f"{dtype} is off the reference by {deviation:.2g}"
    return selfcheck.failure(backend, q, v, (128, 64), "tolerance")


def fit(name: str) -> list[Finding]:
    """Report a model's family and which processors work on it, without reading its weights."""
    model = pipelines.empty_denoiser(name)
    stack = Stack({"model": model}, ())
    family, kinds = stack.family, Counter(layer.kind for layer in stack.layers)
    trained = family.trained_latent_size(model.config)
    findings = [
        Finding("denoiser", type(model).__name__),
        Finding("family", "unknown" if family.is_guess else type(family).__name__),
        Finding("attention", ", ".join(f"{count} {kind}" for kind, count in kinds.items())),
        Finding("training size", "known" if trained else "unknown: give it to EntropyScale"),
    ]
    for processor, cls in registry.processor_classes().items():
        reason = unmet_requirement(cls.model_construct(), stack.layers, family)
        findings.append(Finding(processor, f"no. {reason}" if reason else "fits"))
    return findings
