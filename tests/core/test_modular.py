"""Modular pipelines and guiders, against their classic twins and the oracle."""

import functools

import diffusers as d
import pytest
import torch

import diffattn
from diffattn import NAG, DeLeak, Emphasis, EntropyScale, Maps, Piecewise, Regions, Reweight
from diffattn.extend import Processor
from tests import oracle, tiny
from tests.checks import distance
from tests.tiny.modular import CLASSIC_CHANGES, TWINS

STEPS = {"num_inference_steps": 4}
MARKED_UP = "a (spotted:1.5) cow and a brown horse"


@functools.cache
def modular(name):
    return TWINS[name].pipe()


def of_attention():
    return [
        Emphasis(),
        Reweight({"horse": 3}, during=(0.25, 0.75)),
        Regions({"cow": (0, 0, 0.5, 1)}),
        DeLeak(["cow", "horse"], preset="compact"),
        Piecewise(0.5, min_tokens=0, regroup_every=2),
    ]


def with_side_passes():
    return [Emphasis(), NAG("green apples")]


@pytest.mark.parametrize("stack", [of_attention, with_side_passes])
@pytest.mark.parametrize("name", TWINS)
def test_a_modular_pipeline_gives_its_twins_picture(name, stack):
    classic, pipe = tiny.shared_pipe(name), modular(name)
    with diffattn.attach(classic, *stack()):
        expected = tiny.CASES[name].run(classic, MARKED_UP, **STEPS, **CLASSIC_CHANGES[name])
    with diffattn.attach(pipe, *stack()):
        result = TWINS[name].run(pipe, MARKED_UP, **STEPS)
    plain = TWINS[name].run(pipe, tiny.PROMPT, **STEPS)
    assert distance(result, expected) < 0.02 * distance(plain, expected)


class Diary(Processor):
    def start(self):
        SEEN.clear()

    def edits(self, call):
        SEEN[call.step, call.steps, *call.batch.parts] = None
        return ()


SEEN = {}
SKIPPING = d.LayerSkipConfig(
    [1], fqn="transformer_blocks", skip_attention=False, skip_attention_scores=True
)
WHOLE = {"skip_layer_guidance_start": 0.0, "skip_layer_guidance_stop": 1.0}
GUIDERS = {
    "stops": (lambda: d.ClassifierFreeGuidance(2.0, stop=0.5), ["+-", "+-", "+", "+"]),
    "starts late": (lambda: d.ClassifierFreeGuidance(2.0, start=0.5), ["+", "+", "+-", "+-"]),
    "off": (lambda: d.ClassifierFreeGuidance(1.0), ["+"] * 4),
    "third branch": (
        lambda: d.SkipLayerGuidance(2.0, skip_layer_config=SKIPPING, stop=0.75, **WHOLE),
        ["+-", "+-~", "+-~", "+-"],  # alone, its perturbed branch reads the negative prompt
    ),
}


def guided(guider):
    job, pipe = TWINS["qwen-image"], TWINS["qwen-image"].pipe()

    def run(**changes):
        pipe.update_components(guider=GUIDERS[guider][0]())  # it would start at its last step
        return job.run(pipe, oracle.PROMPTS[0], oracle.NEGATIVE, **STEPS, **changes)

    return pipe, run


@pytest.mark.parametrize("guider", GUIDERS)
def test_steps_and_branches_follow_the_guider(guider):
    pipe, run = guided(guider)
    names = {"+": "positive", "-": "negative", "~": "perturbed"}
    with diffattn.attach(pipe, Diary()):
        run()
    assert [*SEEN] == [(n, 4, names[x]) for n, step in enumerate(GUIDERS[guider][1]) for x in step]


@pytest.mark.parametrize("guider", ["stops", "starts late"])
def test_words_are_edited_in_the_guiders_positive_branch(guider):
    pipe, run = guided(guider)
    plain, expected = run(), oracle.with_ramp(pipe, run, TWINS["qwen-image"].grid)
    with diffattn.attach(pipe, oracle.Ramp()):
        assert distance(run(), expected) < 0.02 * distance(plain, expected)


def test_a_layer_that_a_guider_perturbs_stays_perturbed():
    pipe, run = guided("third branch")
    plain = run()
    with diffattn.attach(pipe, Piecewise(0.5, min_tokens=0, warmup_layers=0, block_size=64)):
        assert distance(run(), plain) < 1e-5


def test_the_negative_branch_is_refused_where_the_guider_is_off():
    pipe, run = guided("off")
    with (
        diffattn.attach(pipe, EntropyScale(branch="negative")),
        pytest.raises(diffattn.DiffAttnError, match="does not have"),
    ):
        run()


def test_the_prompt_may_come_in_a_state():
    pipe, maps = modular("wan"), Maps("cow")
    with diffattn.attach(pipe, Emphasis(), maps):
        expected = TWINS["wan"].run(pipe, MARKED_UP)
        state = d.modular_pipelines.PipelineState()
        state.set("prompt", MARKED_UP)
        arguments = TWINS["wan"].arguments | {"generator": torch.Generator().manual_seed(1)}
        result = pipe(state, "latents", num_inference_steps=2, **arguments)
    assert torch.equal(result, expected)
    assert state.get("prompt") == MARKED_UP
    assert not any("progress_bar" in vars(x) for x in diffattn.compat.modular_blocks(pipe))
