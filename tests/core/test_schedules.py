"""`during`, `layers`, `heads` and `branch`, and what the report says about them."""

import diffusers
import pytest
import torch

import diffattn
from diffattn import EntropyScale, Piecewise, Reweight
from diffattn.extend import Processor, SelectiveProcessor
from tests import tiny

SD = tiny.CASES["sd"]


def calls_seen(case, pipe, **arguments):
    """(step, steps, branches) at each evaluation of the denoiser."""
    seen = []

    class Spy(Processor):
        def edits(self, call):
            if call.layer.name == call.state.setdefault("first", call.layer.name):
                seen.append((call.step, call.steps, [row.branch for row in call.batch.rows]))
            return ()

        def start(self):
            return {}

    with diffattn.attach(pipe, Spy()):
        case.run(pipe, **arguments)
    return seen


@pytest.mark.parametrize(
    ("scheduler", "steps"),
    [
        (diffusers.EulerDiscreteScheduler(), [0, 1, 2, 3]),
        (diffusers.HeunDiscreteScheduler(), [0, 0, 1, 1, 2, 2, 3]),
        (diffusers.PNDMScheduler(skip_prk_steps=True), [0, 0, 1, 2, 3]),
    ],
)
def test_steps_are_counted_whatever_the_sampler(scheduler, steps):
    pipe = SD.pipe()
    pipe.scheduler = scheduler
    assert calls_seen(SD, pipe) == [(step, 4, ["negative", "positive"]) for step in steps]


def test_image_to_image_counts_the_steps_that_it_runs():
    pipe = diffusers.StableDiffusionImg2ImgPipeline.from_pipe(SD.pipe())
    seen = calls_seen(SD, pipe, image=torch.rand(1, 3, 16, 16), strength=0.5)
    assert [each[:2] for each in seen] == [(0, 2), (1, 2)]


def test_without_guidance_every_row_is_positive(family):
    case, pipe = family
    off = {key: 1.0 for key in case.arguments if key.endswith("_scale")}
    assert calls_seen(case, pipe, **off) == [(step, 4, ["positive"]) for step in range(4)]


def test_skip_layer_guidance_adds_a_positive_evaluation():
    case = tiny.CASES["sd3"]
    seen = calls_seen(case, case.pipe(), skip_guidance_layers=[1], skip_layer_guidance_stop=0.5)
    assert [(step, len(rows)) for step, _, rows in seen] == [(0, 2), (1, 2), (1, 1), (2, 2), (3, 2)]
    assert seen[2][2] == ["positive"]


def test_a_window_leaves_earlier_steps_bit_identical(family):
    case, pipe = family

    def trajectory():
        kept = []
        case.run(pipe, callback_on_step_end=lambda *args: kept.append(args[-1]["latents"]) or {})
        return kept

    stock = trajectory()
    with diffattn.attach(pipe, Reweight({"cow": 9}, during=(0.5, 0.75))) as run:
        assert [*map(torch.equal, trajectory(), stock)] == [True, True, False, False]
    assert run.report().entries[0].steps == (2,)


def test_a_window_that_holds_no_step_is_reported():
    pipe = tiny.shared_pipe("sd")
    with (
        diffattn.attach(pipe, Reweight({"cow": 9}, during=(0.1, 0.2))) as run,
        pytest.warns(match="none of the 4"),
    ):
        idle = SD.run(pipe)
    assert torch.equal(idle, SD.run(pipe))
    assert "never active" in str(run.report())


@pytest.mark.parametrize(
    ("name", "layers", "expected"),
    [
        ("flux", [-1], ["single_transformer_blocks.0.attn"]),
        ("flux", "transformer_blocks.*", ["transformer_blocks.0.attn"]),
        ("wan", range(1, 2), ["blocks.1.attn2"]),
        ("wan", ["blocks.0.attn2.processor"], ["blocks.0.attn2"]),
        ("sd", 1, ["mid_block.attentions.0.transformer_blocks.0.attn2"]),
        ("sd", ["mid_block"], ["mid_block.attentions.0.transformer_blocks.0.attn2"]),
    ],
)
def test_layers_by_number_name_or_glob(name, layers, expected):
    pipe = tiny.shared_pipe(name)
    with diffattn.attach(pipe, Reweight({"cow": 2}, layers=layers)) as run:
        tiny.CASES[name].run(pipe)
    assert list(run.report().entries[0].layers) == expected


def test_a_table_of_heads_by_layer():
    case, pipe = tiny.CASES["flux"], tiny.shared_pipe("flux")
    with diffattn.attach(pipe, Reweight({"cow": 5}, heads={0: [1], "single*": 0})):
        by_table = case.run(pipe)
    with diffattn.attach(
        pipe, Reweight({"cow": 5}, layers=0, heads=1), Reweight({"cow": 5}, layers=1, heads=0)
    ):
        assert torch.equal(case.run(pipe), by_table)


def test_heads_and_branches_add_up_to_the_whole():
    pipe = tiny.shared_pipe("sd")
    with diffattn.attach(pipe, EntropyScale()):
        whole = SD.run(pipe)
    parts = [EntropyScale(heads=[h], branch=b) for h in (0, 1) for b in ("positive", "negative")]
    with diffattn.attach(pipe, *parts):
        torch.testing.assert_close(SD.run(pipe), whole)
    with diffattn.attach(pipe, *parts[1:]):
        assert not torch.allclose(SD.run(pipe), whole)


def test_piecewise_reports_its_warm_up_and_real_density():
    pipe = tiny.shared_pipe("wan")
    sparse = Piecewise(0.3, warmup_steps=0.5, warmup_layers=0.5, min_tokens=0, backend="torch")
    with diffattn.attach(pipe, sparse) as run:
        tiny.CASES["wan"].run(pipe)
    (entry,) = run.report().entries
    assert (entry.layers, entry.steps, entry.backends) == (
        ("blocks.1.attn1",),
        (2, 3),
        {"torch": 4},
    )
    assert entry.density == pytest.approx(0.3, abs=0.5 / 12**2)
    assert entry.seconds > 0
    assert entry.notes == ("dense for the first 2 of 4 steps", "dense in the first 1 of 2 blocks")


def test_piecewise_says_when_a_sequence_is_too_short():
    pipe = tiny.shared_pipe("sd")
    with (
        diffattn.attach(pipe, Piecewise()) as run,
        pytest.warns(match="no attention call was sparse"),
    ):
        SD.run(pipe)
    assert "dense on layers of 96 tokens, too short to gain" in str(run.report())


def test_a_users_own_processor_stacks_with_ours():
    from diffattn.extend import Bias

    class Hide(SelectiveProcessor):
        word: str

        def edits(self, call):
            if call.layer.kind != "self":
                keys = call.find([self.word])
                yield Bias(keys.positions, (1 - keys.members).log().mT[:, None])

    pipe = tiny.shared_pipe("sd")
    with diffattn.attach(pipe, Hide(word="cow"), Reweight({"horse": 2})):
        theirs = SD.run(pipe)
    with diffattn.attach(pipe, Reweight({"cow": 0, "horse": 2})):
        assert torch.equal(SD.run(pipe), theirs)


@pytest.mark.parametrize(
    ("every", "steps", "times"),
    # By default blocks that were formed on pure noise, or in a short run, serve for one step.
    [(1, 4, 4), (3, 4, 2), (4, 4, 1), (None, 4, 4), (None, 13, 4)],
)
def test_piecewise_regroups_each_layer_and_branch_on_schedule(every, steps, times, monkeypatch):
    from diffattn.kernels.planning import token_grouping

    calls, by_content = [], token_grouping.by_content
    monkeypatch.setattr(
        token_grouping, "by_content", lambda *args: calls.append(1) or by_content(*args)
    )
    pipe = tiny.shared_pipe("wan")
    with diffattn.attach(pipe, Piecewise(min_tokens=0, regroup_every=every, warmup_steps=0)):
        tiny.CASES["wan"].run(pipe, num_inference_steps=steps)
    assert len(calls) == 2 * 2 * times
