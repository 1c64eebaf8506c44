"""A prompt and LoRAs for each region. The formula is checked in tests/trials/regional.py."""

import json

import numpy as np
import peft
import pytest
import torch

import diffattn
from diffattn import (
    DiffAttnError,
    Emphasis,
    Maps,
    PromptToPrompt,
    Recipe,
    RegionalPrompts,
    Reweight,
    Story,
)
from diffattn.core.steps.side_pass import PipelineEvaluation
from diffattn.jobs.plain import plain_of
from diffattn.recipe import registry
from tests import tiny
from tests.checks import distance, snapshot
from tests.command import command, pixels  # noqa: F401
from tests.trials import QUICK, sparse
from tests.trials.regional import check_regional

LEFT, RIGHT, WHOLE = (0, 0, 0.5, 1), (0.5, 0, 1, 1), (0, 0, 1, 1)
ONE_STEP = {"num_inference_steps": 1}
# The case, its part, and the layers that the LoRA changes.
PLACES = {
    "picture": ("sd3", "transformer", ["to_q", "to_v"]),
    "text stream": ("sd3", "transformer", ["add_k_proj", "add_v_proj"]),
    "modulation": ("sd3", "transformer", ["norm1.linear"]),
    "text's keys": ("sd", "unet", ["attn2.to_k", "attn2.to_v"]),
    "convolutions": ("sd", "unet", ["conv1", "conv2"]),
    "text encoder": ("sd", "text_encoder", ["v_proj"]),
    "video": ("wan", "transformer", ["to_v"]),
}


def with_loras(place, *names, **options):
    name, part, layers = PLACES[place]
    case, pipe = tiny.CASES[name], tiny.CASES[name].pipe()
    for each in names:
        settings = peft.LoraConfig(r=2, target_modules=layers, init_lora_weights=False, **options)
        getattr(pipe, part).add_adapter(settings, each)
    return case, pipe


def drawn(case, pipe, regions, *others, arguments=ONE_STEP, **settings):
    with diffattn.attach(pipe, RegionalPrompts(regions, **settings), *others):
        return case.run(pipe, **arguments)


@pytest.mark.parametrize("place", PLACES)
def test_a_lora_changes_its_regions_tokens_alone(place):
    """Within a step. The next step's passes see what it drew, as they see all of the picture."""
    case, pipe = with_loras(place, "style")
    stock = tiny.shared_pipe(PLACES[place][0])
    middle = (0.5, 0, 0.75, 1)  # and the base prompt has the last quarter
    without = drawn(case, stock, {"a cat": LEFT, "a cow": middle})
    own = drawn(case, pipe, {"a cat <lora:style>": LEFT, "a cow": middle})
    inside, outside = (own - without).abs().chunk(2, -1)
    assert inside.amax(1).min() > 0
    assert outside.max() == 0


@pytest.mark.parametrize("place", ["picture", "convolutions"])
def test_inside_its_region_a_lora_acts_as_on_the_whole_model_in_both_branches(place):
    case, pipe = with_loras(place, "first", "second", use_dora=place == "picture")
    expected = []
    for name, scale in [("first", 0.5), ("second", 1)]:
        pipe.set_adapters(name, scale)
        expected.append(case.run(pipe, **ONE_STEP))
    pipe.set_adapters(["first", "second"], [2, 1])
    own = drawn(case, pipe, {"<lora:first:0.25>": LEFT, "<lora:second>": RIGHT}, alone=0)
    for side, each in enumerate(expected):
        assert distance(own.chunk(2, -1)[side], each.chunk(2, -1)[side]) < 1e-5
    assert distance(*expected) > 1e-3


def test_other_loras_act_everywhere_and_all_are_left_as_they_were():
    case, pipe = with_loras("picture", "all", "own")
    pipe.set_adapters("all")
    expected = case.run(pipe, **ONE_STEP)
    pipe.set_adapters(["own", "all"], [0.7, 1])
    pipe.transformer.requires_grad_(False)

    def held():
        layers = [x for x in pipe.transformer.modules() if hasattr(x, "lora_A")]
        is_trained = [each.requires_grad for each in pipe.transformer.parameters()]
        return [([*x.active_adapters], {**x.scaling}) for x in layers], is_trained, snapshot(pipe)

    before = held()
    own = drawn(case, pipe, {"a cat <lora:own:3>": LEFT})
    assert torch.equal(own.chunk(2, -1)[1], expected.chunk(2, -1)[1])
    assert held() == before
    with pytest.raises(DiffAttnError, match="'zebra' is not in the prompt"):
        drawn(case, pipe, {"a cat <lora:own:3>": LEFT}, Reweight({"zebra": 2}))
    assert held() == before


@pytest.mark.parametrize(
    ("prompt", "prepare", "message"),
    [
        ("a <lora:stile>", None, "not loaded. Add it with --lora.*Did you mean 'style'"),
        ("a <lora:style:much>", None, "Write <lora:name> or <lora:name:0.8>"),
        ("a <lora:style:nan>", None, "Write <lora:name>"),
        (" ", None, "needs a prompt or a LoRA"),
        ("a <lora:style>", "fuse_lora", "unfuse_lora"),
        ("a <lora:style>", "disable_lora", "enable_lora"),
    ],
)
def test_a_lora_that_cannot_be_kept_to_a_region_is_refused(prompt, prepare, message):
    case, pipe = with_loras("picture", "style")
    if prepare:
        getattr(pipe, prepare)()
    with pytest.raises(DiffAttnError, match=message):
        drawn(case, pipe, {prompt: LEFT})


@pytest.mark.parametrize("name", ["sd", "flux"])
def test_one_region_over_everything_is_its_prompt_and_no_strength_is_the_base(name):
    case, pipe = tiny.CASES[name], tiny.shared_pipe(name)
    own = drawn(case, pipe, {"a cat": WHOLE}, arguments=QUICK)
    assert distance(own, case.run(pipe, "a cat", **QUICK)) < 1e-5
    base = drawn(case, pipe, {"a cat": LEFT}, arguments=QUICK, strength=0)
    assert torch.equal(base, case.run(pipe, **QUICK))


@pytest.mark.parametrize("name", ["sd", "flux"])
def test_a_region_that_is_alone_sees_a_plain_ground_that_both_branches_share(name, monkeypatch):
    case, pipe = tiny.CASES[name], tiny.shared_pipe(name)
    seen, run = [], PipelineEvaluation.run

    def watched(now, inputs, edits):
        seen.append((now.step, now.latents[0], inputs.latents[0]))
        return run(now, inputs, edits)

    monkeypatch.setattr(PipelineEvaluation, "run", watched)
    drawn(case, pipe, {"a cat": LEFT}, arguments=QUICK, alone=0.5)
    early = [(x, own) for step, x, own in seen if step == 0]
    assert len(early) == len("".join(case.evaluations))
    for latents, own in early:
        assert distance(own.chunk(2, -1)[0], latents.chunk(2, -1)[0]) < 1e-5
        assert distance(own.chunk(2, -1)[1], latents.chunk(2, -1)[1]) > 0.5
        assert torch.equal(own, early[0][1])
    assert [torch.equal(x, own) for step, x, own in seen if step == 1] == [True]


def test_an_output_is_the_same_in_any_batch():
    case, pipe = tiny.CASES["sd3"], tiny.shared_pipe("sd3")

    def of(prompts, *seeds):
        generators = [torch.Generator().manual_seed(each) for each in seeds]
        given = {"prompt": prompts, "generator": generators, **QUICK}
        return drawn(case, pipe, {"a cat": LEFT}, arguments=given)

    assert distance(of(["a cow", "a horse"], 1, 2)[1:], of(["a horse"], 2)) < 1e-5


@pytest.mark.parametrize("name", ["sd", "flux"])
def test_weights_and_sparsity_reach_the_regions(name):
    # Only a region has a cat.
    others = Emphasis(weighting="attention"), Reweight({"cat": 3}), sparse()
    prompt = tiny.PROMPT.replace("spotted", "(spotted:4)")
    weights = {"spotted": 4, "cat": 3}
    check_regional(
        name, *others, cow="(spotted:4) cow", prompt=prompt, weights=weights, density=0.25
    )


def test_the_map_of_a_regions_word_lies_in_the_region():
    case, pipe, maps = tiny.CASES["sd3"], tiny.shared_pipe("sd3"), Maps(["cat"])
    with diffattn.attach(pipe, Emphasis(), RegionalPrompts({"a (cat:2)": LEFT}), maps) as run:
        case.run(pipe, **QUICK)
    inside, outside = maps["cat"].chunk(2, -1)
    assert inside.min() > 0 == outside.max()
    assert "no weights" not in str(run.report())


@pytest.mark.parametrize("workflow", [PromptToPrompt("a horse"), Story(["at sea", "by night"])])
def test_a_workflow_that_follows_its_own_prompts_is_refused(workflow):
    with pytest.raises(DiffAttnError, match=f"{type(workflow).__name__} .* RegionalPrompts"):
        workflow.run(tiny.shared_pipe("sd"), RegionalPrompts({"a cat": LEFT}), prompt="a cow")


def test_a_compiled_denoiser_follows_each_generations_regions():
    case, pipe = tiny.CASES["sd3"], tiny.CASES["sd3"].pipe()
    expected = [drawn(case, pipe, {"a cat": each}) for each in (LEFT, RIGHT)]
    pipe.transformer.compile(backend="eager")
    for place, each in zip((LEFT, RIGHT), expected, strict=True):
        assert distance(drawn(case, pipe, {"a cat": place}), each) < 1e-5


def test_a_recipe_keeps_one_of_its_loras_to_a_region(diffattn, tmp_path):
    tiny.CASES["sd"].pipe().save_pretrained("sd")
    _, pipe = with_loras("convolutions", "default")
    weights = peft.get_peft_model_state_dict(pipe.unet)
    pipe.save_lora_weights("loras", weights, weight_name="style.safetensors")
    job = ("generate", "a cow", "--model", "sd", "--steps", 2, "--seed", 0, "--size", 16)
    lora = ("--lora", "loras/style.safetensors")

    def made(name, tag, *more):
        use = f"regionalprompts:a (cat:2) {tag}=[0,0,0.5,1]"
        status, printed = diffattn(*job, "--use", use, *more, "--out", f"{name}.png")
        return printed if status else pixels(f"{name}.png")

    plain, own = made("plain", ""), made("own", "<lora:style:0.5>", *lora)
    assert np.array_equal(made("off", "<lora:style:0>", *lora), plain)
    assert not np.array_equal(own, plain)
    assert diffattn("generate", "--recipe", "own.png", "--out", "again.png")[0] == 0
    assert np.array_equal(pixels("again.png"), own)
    assert "Add it with --lora" in made("lacking", "<lora:style>")


def test_a_batch_finds_words_in_the_regions(diffattn, tmp_path):
    (tmp_path / "jobs.txt").write_text("a blue square\n")
    uses = ("--use", "regionalprompts:a red circle=[0,0,0.5,1]", "--use", "reweight:red=2")
    status, printed = diffattn("batch", "jobs.txt", *uses, "--dry-run")
    assert status == 0
    assert "Reweight" in printed


def test_the_plain_run_of_a_comparison_lacks_the_regions_loras_and_words():
    stack = [RegionalPrompts({"a cat <lora:own>": LEFT}), Maps(["cat", "cow"]), Maps(["cat"])]
    plain = plain_of(Recipe(prompt="a cow", processors=stack, loras=["all:0.5", "me/own"]))
    assert [each.scale for each in plain.loras] == [0.5, 0]
    assert [each.words for each in plain.processors] == [("cow",)]


def test_prompts_with_commas_and_masks_are_stored_and_written_as_use():
    own = RegionalPrompts({"a cat, (red:1.2) <lora:a/b:0.5>": LEFT, "a = b": np.eye(4) > 0})
    assert registry.parse_use(registry.to_use(own)) == own
    stored = json.loads(Recipe(prompt="a", processors=[own]).model_dump_json())
    assert Recipe.from_settings(stored).processors == (own,)
