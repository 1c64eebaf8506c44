"""With xformers: the real one on a GPU, and on a CPU a stand-in that is as strict about masks."""

import types

import pytest
import torch
import torch.nn.functional as F
from diffusers.models import attention_processor

from diffattn import DeLeak, EntropyScale, Maps, Reweight, attach
from tests import tiny
from tests.checks import attached, before_and_after, distance
from tests.conformance import QUICK
from tests.kernels.conftest import DEVICES

PROCESSORS = {
    "sd": attention_processor.XFormersAttnProcessor,
    "sd3": attention_processor.XFormersJointAttnProcessor,
    "pixart": attention_processor.XFormersAttnProcessor,
}


def stand_in(q, k, v, attn_bias=None, op=None, scale=None):
    assert q.ndim == 3
    if attn_bias is not None:
        assert attn_bias.shape == (*q.shape[:2], k.shape[1])
        assert attn_bias.dtype == q.dtype
        assert all(stride % 4 == 0 for stride in attn_bias.stride()[:2])
    return F.scaled_dot_product_attention(q, k, v, attn_bias, scale=scale)


def real_attention():
    attention = pytest.importorskip("xformers.ops").memory_efficient_attention
    try:
        attention(*torch.ones(3, 1, 8, 8, device="cuda"))
    except NotImplementedError:
        pytest.skip("needs an xformers that was built for this torch")
    return attention


@pytest.fixture(params=DEVICES)
def xformers(request, monkeypatch):
    """The device, and a list that grows with each call of xformers."""
    module, calls = types.ModuleType("xformers"), []
    real = stand_in
    if request.param == "cuda":
        real = real_attention()

    def counted(*args, **kwargs):
        calls.append(None)
        return real(*args, **kwargs)

    module.ops = types.SimpleNamespace(memory_efficient_attention=counted)
    monkeypatch.setattr(attention_processor, "xformers", module)
    return request.param, calls


@before_and_after
@pytest.mark.parametrize("name", PROCESSORS)
def test_weights_scales_and_maps_stay_on_xformers(name, is_first, xformers):
    (device, calls), case = xformers, tiny.CASES[name]
    pipe = case.pipe().to(device)
    layers = {"layers": "*.attn"} if name == "sd3" else {}
    stack = [Reweight({"cow": 9}), EntropyScale(**layers), Maps("cow")]
    with attach(pipe, *stack):
        expected, expected_map = case.run(pipe, **QUICK), stack[-1]["cow"]

    def switch_on(pipe):
        tiny.denoiser(pipe).set_attn_processor(PROCESSORS[name]())

    with attached(pipe, stack, switch_on, is_first) as (run, _):
        actual = case.run(pipe, **QUICK)
    edited_calls = len(calls)
    assert distance(actual, expected) < distance(case.run(pipe, **QUICK), expected) / 20
    torch.testing.assert_close(stack[-1]["cow"], expected_map, atol=1e-4, rtol=1e-2)
    assert len(calls) == 2 * edited_calls > 0
    assert all(entry.backends.keys() == {"stock"} for entry in run.report().entries)


def test_an_edit_that_xformers_cannot_express_sets_it_aside(xformers):
    case = tiny.CASES["sd"]
    pipe = case.pipe().to(xformers[0])
    with attach(pipe, DeLeak(["cow", "horse"], preset="compact")) as run:
        expected = case.run(pipe, **QUICK)
        pipe.unet.set_attn_processor(PROCESSORS["sd"]())
        assert distance(case.run(pipe, **QUICK), expected) < 1e-3
    assert "set the 'xformers' attention backend aside" in str(run.report())


@pytest.mark.parametrize("device", DEVICES[1:])
def test_xformers_as_the_backend_of_a_transformer(device):
    real_attention()
    from diffusers.models.attention_dispatch import attention_backend

    case = tiny.CASES["flux"]
    pipe = case.pipe().to(device)
    with attach(pipe, Reweight({"cow": 9})) as run:
        expected = case.run(pipe, **QUICK)
        with attention_backend("xformers"):
            actual = case.run(pipe, **QUICK)
    assert distance(actual, expected) < distance(case.run(pipe, **QUICK), expected) / 20
    assert run.report().entries[0].backends.keys() == {"stock"}
