"""A torch device that keeps its numbers on the CPU, enforces a GPU's rules, and counts its work.

It refuses mixed devices (but for 0-d CPU scalars, copies and CPU indices, as CUDA does),
`.numpy()`, a CPU generator and, as Apple's GPUs do, any float64 tensor that diffattn makes.

A tensor that holds a meta tensor is hollow: it has a shape and no numbers, and so has all that is
computed from it. That makes real shapes cheap. It reads as zeros, but `all()` holds for it.

Group offloading cannot run here, since `weight.data = ...` cannot cross from a plain tensor.
"""

import contextlib
import functools
import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.utils import backend_registration

import diffattn

NAME, aten = "simulated", torch.ops.aten
COPIES = {"copy_", "_to_copy", "_copy_from", "_has_compatible_shallow_copy_type", "is_same_size"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index"}
TAKES_SCALARS = {"where", "masked_fill", "masked_fill_", "fill", "fill_", "index_fill"}
TAKES_SCALARS |= {"index_fill_", "floor_divide", "rsub", "lerp", "linspace"}
READS = {"_local_scalar_dense", "nonzero", "_unique2", "unique_dim", "unique_consecutive", "equal"}
READS |= {"masked_select", "bincount", "allclose", "is_nonzero", "_linalg_check_errors"}
ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
FACTORIES = [
    "empty.memory_format", "empty_strided", "arange", "arange.start", "arange.start_step", "zeros",
    "ones", "full", "eye", "eye.m", "linspace", "scalar_tensor", "rand", "rand.generator", "randn",
    "randn.generator", "randint", "randint.low", "randint.generator", "randint.low_generator",
    "randperm", "randperm.generator",
]  # fmt: skip
PACKAGE = f"{Path(diffattn.__file__).parent}/"


@dataclass
class Work:
    """Holds what the host asked of the device: launches by name, and waits by name and place."""

    launches: Counter = field(default_factory=Counter)
    waits: Counter = field(default_factory=Counter)


_counts = [None]
_hollow_results = {}


@contextlib.contextmanager
def counting():
    """Count the work of this block, apart from that of any `counting` within it."""
    _counts.append(Work())
    try:
        yield _counts[-1]
    finally:
        _counts.pop()


def count(name, launches=True, waits=False):
    if (work := _counts[-1]) and launches:
        work.launches[name] += 1
    if work and waits:
        work.waits[f"{name} at {_caller()}"] += 1


def _caller():
    """Return the innermost line outside torch and this file."""
    frame = sys._getframe(1)
    while frame.f_back and ("/torch/" in (path := frame.f_code.co_filename) or path == __file__):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _mapped(change, x):
    """Apply `change` to the tensors in nested lists. torch's tree_map would take most of a run."""
    if isinstance(x, Tensor):
        return change(x)
    return tuple([_mapped(change, each) for each in x]) if isinstance(x, tuple | list) else x


class Simulated(Tensor):
    """A tensor on the simulated device. Its numbers are in `held`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, x, requires_grad=None):
        if requires_grad is not None:  # accelerate rebuilds a weight by `type(weight)(...)`
            return torch.nn.Parameter(x, requires_grad)
        # diffusers avoids float64 by the name "mps", so only our own lines are held to this.
        if x.dtype in (torch.float64, torch.complex128) and _caller().startswith(PACKAGE):
            raise TypeError("An Apple GPU has no float64.")
        self = Tensor._make_wrapper_subclass(
            cls, x.shape, x.stride(), x.storage_offset(), dtype=x.dtype, device=_device()
        )
        self.held = x
        return self

    def __repr__(self):
        return f"Simulated({self.held!r})"

    def __format__(self, spec):
        return format(self.item(), spec) if self.ndim == 0 else repr(self)

    def __deepcopy__(self, memo):
        return self.detach().clone().requires_grad_(self.requires_grad)

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("A tensor on a device cannot be converted to numpy. Use Tensor.cpu().")
        return self.detach().cpu().numpy()

    @property
    def data(self):
        return Tensor.data.__get__(self)

    @data.setter
    def data(self, other):  # as `module.half()` does it
        Tensor.data.__set__(self, other)
        self.held = other.held

    def data_ptr(self):
        return self.held.data_ptr()

    @classmethod
    def __torch_dispatch__(cls, operator, _, args=(), kwargs=None):
        if operator.namespace == "diffattn":  # its body must meet the device too
            body = torch._library.custom_ops.OPDEFS[operator._schema.name]._init_fn
            return body(*args, **kwargs or {})
        return _run(operator, args, kwargs or {})


@functools.cache
def _device():
    return torch.device(NAME, 0)


@functools.cache
def _facts(operator):
    """Return an operator's name, whether it launches anything, and whether it writes in place."""
    name = operator.overloadpacket.__name__
    is_free = operator.is_view or name in {*ALLOCATIONS, "_unsafe_view", "detach_"}
    return name, not is_free, operator._schema.is_mutable


def _require_one_device(operator, name, args, on_host):
    if name in INDEXING:
        is_allowed = isinstance(args[0], Simulated) and (
            len(args) < 3 or isinstance(args[2], Simulated) or args[2].ndim == 0
        )
    elif name == "cat":
        is_allowed = all(x.shape == (0,) for x in on_host)
    else:
        takes_scalars = torch.Tag.pointwise in operator.tags or name in TAKES_SCALARS
        writes_to_host = name.endswith("_") and not isinstance(args[0], Simulated)
        is_allowed = takes_scalars and not writes_to_host and not any(x.ndim for x in on_host)
    if not is_allowed and name not in COPIES:
        shapes = [tuple(x.shape) for x in on_host]
        raise RuntimeError(f"Expected one device in {operator}, but {shapes} are on the CPU.")


def _run(operator, args, kwargs):
    name, launches, is_mutable = _facts(operator)
    if name == "_fused_sdp_choice":
        return int(SDPBackend.FLASH_ATTENTION if _can_fuse(*args[:3]) else SDPBackend.MATH)
    own, on_host = [], []

    def unwrapped(x):
        (own if isinstance(x, Simulated) else on_host).append(x)
        return getattr(x, "held", x)

    held = _mapped(unwrapped, args)
    options = {key: _mapped(unwrapped, x) for key, x in kwargs.items() if key != "pin_memory"}
    if on_host:
        _require_one_device(operator, name, args, on_host)
    if options.get("generator"):
        raise RuntimeError(f"Expected a generator of the device in {operator}, not of the CPU.")
    if name in ("mm", "bmm", "addmm", "mv", "dot") and not args[0].is_floating_point():
        raise RuntimeError(f"A GPU has no {name} for {args[0].dtype}.")

    target = options.get("device") and torch.device(options["device"]).type
    downloads = target == "cpu" or (name == "copy_" and not isinstance(args[0], Simulated))
    by_mask = name in INDEXING and any(x is not None and x.dtype == torch.bool for x in args[1])
    reads = downloads or by_mask or name in READS
    count(name, launches, reads or any(x.ndim or name == "copy_" for x in on_host))

    if target:
        options["device"] = "cpu"
    if not any(x.held.is_meta for x in own):
        out = operator(*held, **options)
        out = out.zero_() if name in ALLOCATIONS else out  # for programs that are only counted
    elif operator is aten.all.default:
        out = torch.tensor(True)
    elif reads:
        out = operator(*_mapped(_as_zeros, held), **options)
    elif is_mutable and name.endswith("_") and torch.Tag.inplace_view not in operator.tags:
        return args[0]
    else:
        out = _run_hollow(operator, held, options, is_cached=launches and not is_mutable)
    if downloads:
        return out
    wrap = functools.partial(_rewrapped, own) if is_mutable else Simulated
    return list(_mapped(wrap, out)) if isinstance(out, list) else _mapped(wrap, out)


def _rewrapped(given, x):
    """Return the one of the `given` tensors that holds x, with any new shape, or else a new one."""
    own = next((each for each in given if each.held is x), None)
    if own is not None and (own.shape, own.stride()) != (x.shape, x.stride()):
        with torch._C._DisableTorchDispatch(), torch.no_grad():
            own.data = Simulated(x)
    return Simulated(x) if own is None else own


def _as_zeros(x):
    return torch.zeros(x.shape, dtype=x.dtype) if x.is_meta else x


def _run_hollow(operator, args, options, is_cached):
    """Return the results as meta tensors. torch works their shapes out slowly, in Python."""

    def run():
        on_meta = functools.partial(_mapped, lambda x: x.to("meta"))
        placed = options | {"device": "meta"} if "device" in options else options
        return operator(*on_meta(args), **{key: on_meta(x) for key, x in placed.items()})

    if not is_cached:
        return run()
    key = operator, str(_mapped(lambda x: (x.dtype, x.shape, x.stride()), (args, *options.items())))
    if key not in _hollow_results:
        _hollow_results[key] = run()
    return _mapped(Tensor.detach, _hollow_results[key])


def _can_fuse(q, k, v):
    return q.ndim == 4 and q.shape[1::2] == v.shape[1::2] and k.stride(3) == v.stride(3) == 1


def _attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """Run SDPA as one fused launch where that can be done. Unaided, torch would take it apart."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0, -torch.inf).to(q.dtype)
    if not (_can_fuse(q, k, v) and q.stride(3) == 1):
        unfused = aten._scaled_dot_product_attention_math
        return unfused(q, k, v, attn_mask, dropout_p, is_causal, **options)[0]
    if attn_mask is not None:
        attn_mask = attn_mask[(None,) * (4 - attn_mask.ndim)]
    return aten._scaled_dot_product_flash_attention_for_cpu(
        q, k, v, dropout_p, is_causal, attn_mask=attn_mask, scale=options.get("scale")
    )[0]


def _upload(source, target, non_blocking=False):
    """Copy numbers from Python to the device, for `torch.tensor(..., device=)`."""
    count("upload", waits=True)
    getattr(target, "held", target).copy_(getattr(source, "held", source))
    return target


def _made(operator, *args, **kwargs):
    return _run(operator, args, kwargs | {"device": _device()})


class _Module(backend_registration._DummyBackendModule):
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])
    get_rng_state = staticmethod(lambda device=None: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, device=None: torch.set_rng_state(state))
    empty_cache = synchronize = manual_seed = staticmethod(lambda *_: None)


@functools.cache
def install():
    """Register the device with torch. That cannot be undone, and makes it the accelerator."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
    library = torch.library.Library("aten", "IMPL")
    for each in FACTORIES:
        packet, _, overload = each.partition(".")
        operator = getattr(getattr(aten, packet), overload or "default")
        library.impl(each, functools.partial(_made, operator), "PrivateUse1")
    library.impl("_copy_from", _upload, "PrivateUse1")
    library.impl("scaled_dot_product_attention", _attention, "AutogradPrivateUse1")
    # These ask the C++ device guard, which a Python backend has only in part.
    torch.accelerator.empty_cache = torch.accelerator.synchronize = lambda *_: None
    torch.accelerator.device_index = lambda *_: contextlib.nullcontext()
    return library  # which the cache keeps alive
