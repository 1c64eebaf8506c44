"""Users' own attention processors are intercepted however they reach their attention function."""

import functools

import pytest
import torch
import torch.nn.functional as F
from diffusers.models import attention_dispatch
from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn
from diffusers.models.attention_processor import AttnProcessor2_0
from torch.nn.functional import scaled_dot_product_attention as renamed

import diffattn
from diffattn import DeLeak, DiffAttnError, Reweight
from tests import tiny
from tests.checks import distance
from tests.conformance import QUICK

SD = tiny.CASES["sd"]
STACK = Reweight({"cow": 5}), DeLeak(["cow", "horse"], preset="compact")


def decorated(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class Own:
    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        text = hidden_states if encoder_hidden_states is None else encoder_hidden_states
        projected = attn.to_q(hidden_states), attn.to_k(text), attn.to_v(text)
        q, k, v = [x.unflatten(-1, (attn.heads, -1)).transpose(1, 2) for x in projected]
        return attn.to_out[0](self.attend(q, k, v).transpose(1, 2).flatten(2))

    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v)


class Decorated(Own):
    __call__ = torch.no_grad()(decorated(Own.__call__))


class Static(Own):
    @staticmethod
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v)


class FullPath(Own):
    def attend(self, q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v)


class Renamed(Own):
    def attend(self, q, k, v):
        return renamed(query=q, key=k, value=v)


class ByPosition(Own):
    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, None, 0.0, False)


class Partial(Own):
    attend = staticmethod(functools.partial(F.scaled_dot_product_attention, dropout_p=0.0))


class Dispatched(Own):
    def attend(self, *qkv):
        return dispatch_attention_fn(*[x.transpose(1, 2) for x in qkv], None, 0.0).transpose(1, 2)


class DispatchedByFullPath(Own):
    def attend(self, *qkv):
        out = attention_dispatch.dispatch_attention_fn(*[x.transpose(1, 2) for x in qkv])
        return out.transpose(1, 2)


class Delegating:
    def __init__(self):
        self.inner = AttnProcessor2_0()

    def __call__(self, attn, *args, **kwargs):
        return self.inner(attn, *args, **kwargs)


class DecoratedStock(AttnProcessor2_0):
    __call__ = decorated(AttnProcessor2_0.__call__)


@functools.cache
def expected():
    with diffattn.attach(pipe := tiny.shared_pipe("sd"), *STACK):
        return SD.run(pipe, **QUICK)


def pipe_with(processor):
    (pipe := SD.pipe()).unet.set_attn_processor(processor)
    return pipe


@pytest.mark.parametrize("cls", [Own, *Own.__subclasses__(), Delegating, DecoratedStock])
def test_it_gives_what_the_stock_processor_does(cls):
    pipe = pipe_with(cls())
    plain = SD.run(pipe, **QUICK)
    with diffattn.attach(pipe, *STACK):
        assert distance(SD.run(pipe, **QUICK), expected()) < 1e-5 < distance(plain, expected())
    with diffattn.attach(pipe, Reweight({"cow": 1})):
        assert torch.equal(SD.run(pipe, **QUICK), plain)


@pytest.mark.parametrize("cls", [Dispatched, DispatchedByFullPath])
def test_its_chosen_backend_is_seen(cls):
    pipe = pipe_with(cls())
    with attention_backend("_native_math"), diffattn.attach(pipe, *STACK) as run:
        SD.run(pipe, **QUICK)
    assert "set the '_native_math' attention backend aside" in str(run.report())


COUNTING = """
class Counting(Own):
    def attend(self, q, k, v):
        global calls
        calls += 1
        return F.scaled_dot_product_attention(q, k, v)
"""


def test_one_that_calls_sdpa_runs_in_its_own_module():
    exec(COUNTING, module := {"__name__": "mine", "F": F, "Own": Own, "calls": 0})
    pipe = pipe_with(module["Counting"]())
    with diffattn.attach(pipe, *STACK):
        SD.run(pipe, **QUICK)
    assert module["calls"] == 2 * len(pipe.unet.attn_processors)


def test_dropout_is_refused_by_name():
    class Dropping(Own):
        def attend(self, q, k, v):
            return F.scaled_dot_product_attention(q, k, v, None, 0.5)

    pipe = pipe_with(Dropping())
    with diffattn.attach(pipe, *STACK), pytest.raises(DiffAttnError, match="uses dropout"):
        SD.run(pipe, **QUICK)


@pytest.mark.parametrize("cls", [FullPath, Dispatched])
def test_it_compiles_whole(cls):
    torch.compiler.reset()
    pipe = pipe_with(cls())
    pipe.unet.compile_repeated_blocks(backend="eager", fullgraph=True)
    with diffattn.attach(pipe, *STACK):
        assert distance(SD.run(pipe, **QUICK), expected()) < 1e-5
