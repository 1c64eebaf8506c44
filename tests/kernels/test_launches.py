"""What one call asks of a GPU's host. Counted without running the programs, so on any machine."""

import pytest
import torch

from diffattn.kernels import backends, piecewise_attention
from diffattn.kernels.backends import comparing
from tests.kernels.conftest import Backend


@pytest.fixture
def call(monkeypatch):
    """`Piecewise()`'s call on 32,760 tokens, whose constant tables are already made."""
    device = Backend("cuda").device
    if reason := backends.why_unavailable("cuda", device):
        pytest.skip(reason)
    from benchmarks.launches import counting

    monkeypatch.setattr(comparing, "CHECKED_DEVICES", ())

    def call(text=0, **settings):
        q = torch.empty(1, text + 32_760, 2, 128, dtype=torch.float16, device=device)
        settings |= {"exact_keys": slice(text), "exact_queries": slice(text)}
        settings |= {"grid": (21, 30, 52), "block_size": (128, 64), "backend": "cuda"}
        with counting():
            piecewise_attention(*[q.transpose(1, 2)] * 3, **settings | {"groups": None})
        with counting() as launches:
            piecewise_attention(*[q.transpose(1, 2)] * 3, **settings)
        return launches

    return call


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("text", [0, 226])
def test_forming_blocks_takes_40_launches_at_most_and_keeping_them_12(call, text, adaptive):
    settings = {"groups": {}, "adaptive": adaptive}
    forming, keeping = call(text, **settings), call(text, **settings)
    assert {"cat", "project"} <= {*forming}  # so both kinds of launch are seen
    assert {"mean", "attend"} <= {*keeping}
    assert len(forming) <= 40
    assert len(keeping) <= 12
    assert not {"topk", "sort", "_local_scalar_dense", "nonzero", "lift_fresh"} & {*forming}


def test_a_tolerance_adds_4_launches_at_most_and_no_wait(call):
    plain, held = call(), call(tolerance=0.05)
    assert len(plain) < len(held) <= len(plain) + 4
    assert {*held} - {*plain} == {
        "draw_samples",
        "sample_blocks",
        "sample_errors",
        "mark_for_tolerance",
    }


def test_masked_keys_cost_no_launch_once_blocks_are_kept(call):
    groups, mask = {}, torch.ones(1, 32_760, dtype=torch.bool, device=Backend("cuda").device)
    call(groups=groups)
    assert call(groups=groups, key_mask=mask) == call(groups=groups)


def test_kept_orders_stay_on_the_device_in_16_bits(call):
    call(groups=(groups := {}))
    for order in groups.popitem()[1]:
        assert (order.device.type, order.itemsize) == (Backend("cuda").device.type, 2)
