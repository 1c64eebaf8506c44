"""JEDI, OptiPrune, NAG and AnomalyDiffusion, beyond their trials in the conformance suite."""

import pytest
import torch
from PIL import Image

import diffattn
from diffattn import DiffAttnError, Reweight, TokenPrune
from diffattn.processors.guidance.jedi import JEDI
from diffattn.processors.guidance.nag import NAG
from diffattn.processors.guidance.optiprune import OptiPrune
from diffattn.processors.inpainting.anomaly import AnomalyDiffusion
from diffattn.recipe import registry
from tests import naive, naive_guidance, tiny
from tests.checks import check, distance
from tests.core.test_step_hooks import generate
from tests.trials import FORCED, QUICK, sparse
from tests.trials.guidance import SUBJECTS, UNWANTED, anomaly, first_inputs

SD = tiny.CASES["sd"]
SHORT = {"tries": 2, "iterations": 1, "final_iterations": 1, "neglect": 0}
ACTIVE = [JEDI(SUBJECTS, rate=0.05), OptiPrune(SUBJECTS, **SHORT), NAG(UNWANTED), anomaly(SD)]
PRUNE = TokenPrune(**FORCED | {"warmup_steps": 0})
each_method = pytest.mark.parametrize("processor", ACTIVE, ids=lambda each: type(each).__name__)


def seeded(*seeds):
    return {"generator": [torch.Generator().manual_seed(seed) for seed in seeds]}


@each_method
def test_an_output_does_not_depend_on_its_batch(processor):
    prompts = [tiny.PROMPT, "horse beside spotted cow"]
    both = generate("sd", processor, prompt=prompts, **seeded(1, 2))
    assert distance(both[1:], generate("sd", processor, prompt=prompts[1], **seeded(2))) < 1e-4


@each_method
def test_settings_survive_a_recipe(processor):
    assert registry.parse_use(registry.to_use(processor)).model_dump() == processor.model_dump()


@pytest.mark.parametrize("processor", ACTIVE[:2], ids=["JEDI", "OptiPrune"])
def test_a_prompt_without_the_subjects_is_left_alone(processor):
    prompts = [tiny.PROMPT, "a cat"]
    guided, plain = (generate("sd3", *each, prompt=prompts) for each in ([processor], []))
    assert torch.equal(guided[1], plain[1])
    assert not torch.equal(guided[0], plain[0])


def test_neutral_settings_change_nothing():
    jedi, search = JEDI(SUBJECTS, iterations=0), OptiPrune(SUBJECTS, neglect=1, conflict=1)
    assert torch.equal(generate("flux", jedi, search, NAG("cat", strength=1)), generate("flux"))
    assert 0 < jedi.score < 1


def test_jedis_updates_add_up_in_bfloat16_as_in_float32():
    """The gradient's sign is fixed and the denoiser predicts 0, so only JEDI moves the latents."""

    class Downwards(JEDI):
        def _loss(self, now, inputs):
            return inputs.latents.sum()

    case = tiny.CASES["flux"]
    pipe, latents = case.pipe().to(torch.bfloat16), torch.randn(1, 35, 16).bfloat16()
    pipe.transformer.proj_out.weight.zero_(), pipe.transformer.proj_out.bias.zero_()

    def moved(**settings):
        with diffattn.attach(pipe, Downwards(SUBJECTS, **settings)):
            return (latents - case.run(pipe, latents=latents, num_inference_steps=28)).float()

    assert (moved() - 18 * 0.003).abs().max() <= 2**-7  # half a step of bfloat16, below 4
    assert (moved(accumulate=False) == 0).float().mean() > 0.25


def test_jedi_raises_its_score_and_reports_it():
    watched, guided = JEDI(SUBJECTS, iterations=0), JEDI(SUBJECTS, rate=0.05, iterations=2)
    with diffattn.attach(tiny.shared_pipe("wan"), guided, watched) as run:
        tiny.CASES["wan"].run(tiny.shared_pipe("wan"), **QUICK)
    assert f"JEDI: disentanglement {guided.score[0]:.4g}" in str(run.report())
    generate("wan", watched)
    assert guided.score > 1.1 * watched.score


@pytest.mark.parametrize(
    "processors",
    [ACTIVE[:1], ACTIVE[1:2], [ACTIVE[1], PRUNE]],
    ids=["JEDI", "OptiPrune", "OptiPrune and TokenPrune"],
)
def test_the_backward_pass_holds_no_matrix_of_picture_by_picture(processors):
    shapes = []

    def keep(x):
        shapes.append(x.shape)
        return x

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        generate("flux", *processors, height=40, width=56)
    assert max(sum(size >= 10 * 14 // 2 for size in shape) for shape in shapes) == 1


def test_optiprune_keeps_the_best_of_its_noises_and_stays_gaussian():
    case, pipe, costs = tiny.CASES["sd"], tiny.shared_pipe("sd"), []
    for tries, updates in ((1, 0), (8, 0), (8, 5)):
        search = OptiPrune(SUBJECTS, tries=tries, iterations=0, final_iterations=updates, neglect=0)
        plain, noise, _ = first_inputs("sd", search)
        layers = naive_guidance.attentions(case, pipe, plain | {"sample": noise}, (1 / 4, 5 / 8))
        costs.append(sum(naive_guidance.initno(layers, SUBJECTS)))
        assert abs(noise.std() - 1) < 0.15
    assert costs[0] > costs[1] > costs[2]


def test_optiprune_says_when_it_changed_nothing():
    pipe = tiny.shared_pipe("sd")
    with diffattn.attach(pipe, OptiPrune(SUBJECTS, neglect=1, conflict=1)) as run:
        SD.run(pipe, **QUICK)
    assert "own noise was kept in 1 of 1" in str(run.report())


def test_optiprune_searches_through_the_pruned_model():
    search = OptiPrune(SUBJECTS, **SHORT)
    alone = first_inputs("sd", search)[1]
    assert torch.equal(first_inputs("sd", search, Reweight({"cow": 3}))[1], alone)
    assert distance(first_inputs("sd", search, PRUNE)[1], alone) > 1e-3


def test_nag_leaves_the_prompts_word_weights_out_of_the_negative_side():
    case, pipe = SD, tiny.shared_pipe("sd")
    negative = naive_guidance.evaluations(case, pipe, UNWANTED, **QUICK)[1][0]
    hooks = naive_guidance.NAG(naive_guidance.attentions(case, pipe, negative), 5, 2.5, 0.25)
    stack = naive.Stack(weights={"spotted": 3}, density=0.25, hooks=(hooks,))
    processors = [Reweight({"spotted": 3}), sparse(), NAG(UNWANTED, during=(0, 0.5))]
    check((case, pipe), processors, stack, **QUICK)


@pytest.mark.parametrize("name", ["flux", "mochi", "wan 2.2"])
def test_nag_against_the_prompt_itself_changes_nothing_at_any_step(name):
    prompts, others = [tiny.PROMPT] * 2, [sparse()] * (name == "flux")
    plain = generate(name, *others, prompt=prompts)
    assert distance(generate(name, *others, NAG(tiny.PROMPT), prompt=prompts), plain) < 1e-4


def test_anomaly_diffusion_takes_a_learned_token_and_keeps_the_rest_of_the_picture():
    pipe = SD.pipe()
    pipe.load_textual_inversion({"<crack>": torch.randn(2, 16)})
    given = {"image": tiny.picture(48, 32), "mask": tiny.left_half(48, 32)}
    strong, weak = (
        generate(
            "sd", AnomalyDiffusion("<crack>", strength=n, **given), pipe=pipe, prompt="a <crack>"
        )
        for n in (3, 1)
    )
    assert torch.equal(strong[..., 6:], weak[..., 6:])
    assert distance(strong[..., :6], weak[..., :6]) > 1e-3


def test_anomaly_diffusion_takes_embeddings_by_their_positions():
    pipe, by_word = tiny.shared_pipe("sd"), picture_and(tiny.left_half(24, 16))
    ids = pipe.tokenizer(tiny.PROMPT).input_ids
    places = tuple(n for n, each in enumerate(ids) if each in pipe.tokenizer("cow").input_ids[1:-1])
    embeddings, _ = pipe.encode_prompt(tiny.PROMPT, "cpu", 1, False)
    by_place = AnomalyDiffusion([places], image=by_word.image, mask=by_word.mask)
    given = {"prompt": None, "prompt_embeds": embeddings}
    assert torch.equal(generate("sd", by_place, **given), generate("sd", by_word))


def picture_and(mask, size=(24, 16)):
    return AnomalyDiffusion("cow", image=tiny.picture(*size), mask=mask)


@pytest.mark.parametrize(
    ("name", "make", "arguments", "message"),
    [
        ("sd", lambda: JEDI(["cow"]), {}, "at least 2"),
        ("sd", lambda: JEDI(["cow", "dark"]), {}, "'dark' is not in the prompt"),
        ("sd", lambda: JEDI(["cow", "horse"]), {"prompt": ["cow", "horse"]}, "no one prompt"),
        ("sd", lambda: JEDI(["cow", "horse"]).score, {}, "no score yet"),
        ("sd", lambda: OptiPrune("cow", during=(0.5, 1)), {}, "start at 0"),
        ("sd", lambda: OptiPrune("cow", layers="*attn1"), {}, "attends to the text"),
        ("sd img2img", lambda: OptiPrune("cow"), {}, "starts from a picture"),
        ("sd", lambda: NAG(" "), {}, "at least 1 character"),
        ("sd", lambda: picture_and(Image.new("L", (24, 16))), {}, "is empty"),
        ("sd", lambda: picture_and(tiny.left_half(16, 16)), {}, "does not fit"),
    ],
)
def test_mistakes_are_refused(name, make, arguments, message):
    with pytest.raises(DiffAttnError, match=message):
        generate(name, make(), **arguments)
