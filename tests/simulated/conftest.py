"""Fixtures that make diffattn take the routes of an NVIDIA GPU on the simulated device."""

import contextlib
import functools
from types import SimpleNamespace

import pytest

from tests.simulated import IS_ON

collect_ignore_glob = [] if IS_ON else ["test_*.py"]


@pytest.fixture
def nvidia(monkeypatch):
    """A GPU with torch's fused kernels and without Triton. Without this it is like Apple's."""
    from diffattn.core.executor import execute
    from diffattn.kernels import backends, dense, token_order
    from tests.simulated.device import NAME

    for module in (dense, execute):
        monkeypatch.setattr(module, "FUSED_DEVICES", {*dense.FUSED_DEVICES, NAME})
    monkeypatch.setitem(execute.FOLDING_RATIOS, NAME, execute.FOLDING_RATIOS["cuda"])
    monkeypatch.setattr(backends, "TRITON_DEVICES", {NAME})
    monkeypatch.setattr(backends, "_HAS_TRITON", False)
    monkeypatch.setattr(token_order, "LONG", 0)


@pytest.fixture
def triton(nvidia, monkeypatch):
    """A GPU with Triton, whose programs are only counted, so that every comparison is passed.

    Gives the variants that were launched in self-checks, and those that were `used` outside them.
    """
    pytest.importorskip("triton")
    from triton import JITFunction

    from diffattn.kernels import backends
    from diffattn.kernels.backends import comparing, cuda
    from tests.simulated import device

    variants = SimpleNamespace(checked=_checked, used=set())
    into = [variants.used]

    def launch(program, *args, grid, warmup, **kwargs):
        device.count(program.__name__)
        _, specialisation, options = _binder(program)(*args, **kwargs)
        into[-1].add((program.__name__, str(specialisation), str(options)))

    def mismatch(results, *_):
        into.append(variants.checked)
        with device.counting(), contextlib.ExitStack() as undo:
            undo.callback(into.pop)
            list(results)

    for program in vars(cuda.programs).values():
        if isinstance(program, JITFunction):
            monkeypatch.setattr(program, "run", functools.partial(launch, program))
    monkeypatch.setattr(comparing, "mismatch", mismatch)
    monkeypatch.setattr(comparing, "CHECKED_DEVICES", {device.NAME})
    monkeypatch.setattr(backends, "_HAS_TRITON", True)
    monkeypatch.setattr(cuda, "why_unavailable", lambda _: None)
    return variants


_checked = set()  # of the whole process, since each check runs only once in it


@functools.cache
def _binder(program):
    """Return Triton's own function from a launch's arguments to the variant that it compiles."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.jit import create_function_from_signature

    backend = make_backend(GPUTarget("cuda", 90, 32))
    return create_function_from_signature(program.signature, program.params, backend)
