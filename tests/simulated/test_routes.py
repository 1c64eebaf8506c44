"""The routes that only a GPU takes give the right numbers."""

import math

import pytest
import torch

import diffattn
from diffattn import compat
from diffattn.errors import SettingError
from diffattn.kernels import dense, piecewise_attention
from diffattn.kernels.backends import reference
from tests import tiny
from tests.checks import distance
from tests.kernels.conftest import assert_matches, random_qkv
from tests.simulated import runs
from tests.simulated.device import NAME


@pytest.mark.parametrize("method", ["Reweight", "Regions", "Views", "Maps"])
def test_an_apple_gpu_gives_what_the_cpu_does(method):
    case = tiny.CASES["sd3"]
    processors, arguments = runs.processors_of(method, case)
    expected, found = (
        runs.run(case, case.pipe().to(each), processors, **arguments) for each in ("cpu", NAME)
    )
    assert distance(found.output.cpu(), expected.output) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_no_infinite_bias_reaches_a_fused_kernel(dtype, nvidia, monkeypatch):
    fused, biases = compat.sdpa_with_lse, []
    monkeypatch.setattr(compat, "sdpa_with_lse", lambda *x: biases.append(x[3]) or fused(*x))
    q, k, v = random_qkv(37, 16, keys=21, dtype=dtype)
    allowed = torch.rand(1, 1, 37, 21) < 0.7
    allowed[:, :, 5] = False
    given = (x.to(NAME) for x in (q, k, v, torch.where(allowed, 0.0, -math.inf)))
    out, lse = dense.dense_attention(*given, 0.3)
    assert biases[0].isfinite().all()
    assert_matches((out.cpu(), lse.cpu()), reference.attention(q, k, v, allowed, 0.3))


def test_a_kernel_function_warns_of_the_torch_backend_unless_that_was_asked_for(nvidia, recwarn):
    qkv = [x.to(NAME) for x in random_qkv(16, 8)]
    expected = piecewise_attention(*qkv, variant="pisa", backend="torch")
    assert not recwarn
    with pytest.warns(match="pip install triton.*slower than dense"):
        assert torch.equal(piecewise_attention(*qkv, variant="pisa"), expected)


def test_a_method_in_training_stays_sparse_without_triton():
    case, pipe = tiny.CASES["flux"], tiny.CASES["flux"].pipe().to(NAME)
    method = diffattn.SLA(min_tokens=0, layers=0)
    trainable = diffattn.Trainable(method, pipe, lambda: case.run(pipe, num_inference_steps=1))
    assert runs.run(case, pipe, [trainable.method]).report.entries[0].backends.keys() == {"torch"}


def test_sparse_methods_cannot_be_surveyed_without_triton():
    from diffattn.fitting.survey import survey

    case, pipe = tiny.CASES["flux"], runs.placed("flux", "device")

    def sample(processors):
        return runs.run(case, pipe, processors, height=64, width=64).output

    with pytest.raises(SettingError, match="NVIDIA GPU"), pytest.warns(match="stays dense"):
        survey([sample], [diffattn.Piecewise(min_tokens=0)], 1)
