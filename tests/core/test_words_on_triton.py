"""The key split as a GPU runs it. Without one, the Triton programs are interpreted."""

import functools

import pytest
import torch

import diffattn
from diffattn import DeLeak, Maps, Regions, Reweight
from diffattn.core.generation.generation import Generation
from diffattn.kernels import backends, explicit_keys
from diffattn.kernels.backends import comparing
from diffattn.kernels.explicit_keys import ExplicitKeys
from tests import naive, tiny
from tests.checks import check
from tests.kernels.conftest import Backend, assert_matches, random_qkv
from tests.trials import QUICK

DEVICE = Backend("cuda").device
pytestmark = pytest.mark.skipif(
    bool(reason := backends.why_unavailable("cuda", DEVICE)), reason=str(reason)
)


@pytest.fixture
def on_triton(monkeypatch):
    monkeypatch.setattr(comparing, "CHECKED_DEVICES", ())
    monkeypatch.setattr(backends, "for_device", lambda *_: "cuda")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("has_rest", [True, False])
def test_the_programs_equal_the_formula(dtype, has_rest):
    q, k, v = random_qkv(21, 24, batch=2, keys=50, value_dim=40, dtype=dtype)
    gain, bias, mask = torch.rand(2, 1, 21, 3), torch.randn(1, 2, 1, 3), torch.zeros(2, 1, 1, 50)
    bias[0, 0, 0, 1] = mask[1, ..., 30:36] = -torch.inf
    places = torch.tensor([7, 3, 5, 0, 1, 2, 4, 6, *range(8, 40 if has_rest else 50)])
    logits = 0.3 * q.double() @ k.double().mT
    rest = logits[..., 40:].softmax(-1) @ v[:, :, 40:].double(), logits[..., 40:].logsumexp(-1)
    logits[..., places[:3]] = logits[..., places[:3]] * gain + bias
    logits += mask
    expected = logits.softmax(-1) @ v.double(), logits.logsumexp(-1)

    for functions, device in ((backends.get("cuda"), DEVICE), (explicit_keys, "cpu")):
        moved = functools.partial(torch.Tensor.to, device=device)
        keys = ExplicitKeys(moved(places), 3, *map(moved, (gain, bias, mask)))
        given = (moved(rest[0].to(dtype)), moved(rest[1].float())) if has_rest else None
        out, lse = functions.merge(*map(moved, (q, k, v)), keys, given, 0.3)
        assert_matches((out.cpu().to(dtype), lse.cpu()), expected)
        alone = functions.merged_lse(moved(q), moved(k), keys, given and given[1], 0.3)
        torch.testing.assert_close(alone, lse)
        p = functions.probabilities(moved(q), moved(k), keys, lse, 0.3)
        torch.testing.assert_close(
            p.cpu(), logits.softmax(-1)[..., places].float(), atol=2e-3, rtol=0
        )


@pytest.mark.skipif(DEVICE.type == "cuda", reason="test_on_gpu.py does this on a GPU")
@pytest.mark.parametrize(("name", "few_keys"), [("wan", 128), ("sd3", 0), ("hunyuan video", 0)])
def test_a_stack_equals_the_reference(name, few_keys, on_triton, monkeypatch):
    monkeypatch.setattr("diffattn.core.executor.key_split.FEW_KEYS", few_keys)
    weights, subjects = {"spotted": 3, "brown": 0}, ("cow", "horse")
    processors = [
        Reweight(weights),
        DeLeak(subjects, smoothing=0, exclusive=True),
        Maps(["cow", "brown"]),
    ]
    reference = naive.Stack(weights, entities=subjects, mapped=("cow", "brown"))
    check((tiny.CASES[name], tiny.shared_pipe(name)), processors, reference, **QUICK)


SUBJECTS = ["cow", "horse"]
BOXES = {"cow": (0, 0, 0.5, 1), "horse": (0.5, 0, 1, 1)}


@pytest.mark.parametrize(
    ("processor", "most"),
    [
        (Reweight(dict.fromkeys(SUBJECTS, 2)), 2),
        (Regions(BOXES), 2),
        (Maps(SUBJECTS), 8),
        (DeLeak(SUBJECTS, gather=(0, 0.25), delay=0, smoothing=0), 2),
        (DeLeak(SUBJECTS, gather=(0, 1), delay=0, smoothing=0), 42),
    ],
    ids=["Reweight", "Regions", "Maps", "DeLeak", "DeLeak while it gathers"],
)
def test_launches_in_a_joint_call_where_the_stock_one_has_one(
    processor, most, on_triton, monkeypatch
):
    from benchmarks.launches import counting

    attend, calls = Generation.attend, []

    def counted(generation, *arguments):
        with counting() as launches:
            out = attend(generation, *arguments)
        calls.append(launches)
        return out

    monkeypatch.setattr(Generation, "attend", counted)
    monkeypatch.setattr("diffattn.core.executor.key_split.FEW_KEYS", 0)
    case = tiny.CASES["flux"]
    with diffattn.attach(pipe := case.pipe().to(DEVICE), processor):
        case.run(pipe, true_cfg_scale=1, negative_prompt=None)
    assert sum("scaled_dot_product" in name for name in calls[-1]) == 1
    assert 1 < len(calls[-1]) <= most
