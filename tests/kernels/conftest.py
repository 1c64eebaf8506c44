import pytest
import torch

from diffattn.kernels import backends

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_GPU)]


class Backend:
    """Runs a kernel on one backend, on its device, and brings the results back."""

    def __init__(self, name):
        self.name = name
        self.device = torch.device(
            "cuda" if name == "cuda" and torch.cuda.is_available() else "cpu"
        )

    def __call__(self, kernel, q, k, v, *args, **kwargs):
        if self.name == "cuda" and self.device.type == "cpu" and q.dtype == torch.bfloat16:
            pytest.skip("needs a GPU: Triton's interpreter cannot multiply bfloat16")
        q, k, v = (x.to(self.device) for x in (q, k, v))
        out, lse, *more = kernel(q, k, v, *args, **kwargs, backend=self.name, return_lse=True)
        assert (out.dtype, lse.dtype) == (q.dtype, torch.float32)
        return tuple(x.cpu() for x in (out, lse, *more))


@pytest.fixture(params=backends.BACKENDS)
def backend(request):
    backend = Backend(request.param)
    if reason := backends.why_unavailable(backend.name, backend.device):
        pytest.skip(reason)
    return backend


def settings_of(method):
    """The public settings that select one of GROUPED."""
    return {"refine": method != "grouped", "adaptive": method == "adaptive"}


TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def assert_matches(actual, expected):
    """Compare (output, log-sum-exp) pairs, to the rounding of the output's dtype."""
    tolerance = TOLERANCE[actual[0].dtype]
    for have, want in zip(actual, expected, strict=True):
        torch.testing.assert_close(have.double(), want.double(), atol=tolerance, rtol=tolerance)


def random_qkv(tokens, dim, batch=1, heads=2, keys=None, value_dim=None, dtype=torch.float32):
    shapes = [(tokens, dim), (keys or tokens, dim), (keys or tokens, value_dim or dim)]
    return [torch.randn(batch, heads, *shape).to(dtype) for shape in shapes]
