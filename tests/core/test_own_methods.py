"""Methods written as docs/guide/extending.md says: every family, missing words, and errors."""

import math
import re
import runpy
import traceback

import diffusers as d
import pytest
import torch
import torch.nn.functional as F

import diffattn
from diffattn import Emphasis, RegionalPrompts, Reweight
from diffattn.extend import (
    Attended,
    Bias,
    Channels,
    Correct,
    ExtraKeys,
    Gain,
    Inputs,
    Kernel,
    ModelError,
    Observe,
    Output,
    Probe,
    Processor,
    PromptError,
    Scale,
    SettingError,
    Sparse,
    Weight,
    Word,
)
from tests import ROOT, tiny
from tests.checks import distance
from tests.conformance import FORCED
from tests.core.test_step_hooks import generate, steering
from tests.tiny.modular import TWINS

IN_TURN = ["flux", "wan", "qwen-image"]
WITH_TEXT = [name for name in tiny.FIRST_OF_EACH_FAMILY if tiny.CASES[name].streams]


@pytest.fixture(scope="module")
def pag():
    return runpy.run_path(str(ROOT / "examples" / "perturbed_attention.py"))["PerturbedAttention"]


@pytest.fixture(scope="module")
def guide():
    """The classes of the guide's Python blocks."""
    page, names = (ROOT / "docs/guide/extending.md").read_text("utf-8"), {"__name__": "guide"}
    for code in re.findall("```python\n(.*?)\npipe = ", page, re.DOTALL):
        exec(code, names)
    return names


class _Double(Processor):  # a private name keeps it out of the registry
    words: list[Word]

    def edits(self, call):
        keys = call.find(self.words)
        yield Bias(keys.positions, math.log(2) * keys.members.sum(-1)[:, None, None])


@pytest.mark.parametrize("guidance", [1.0, 4.0])
@pytest.mark.parametrize(
    ("name", "cls", "theirs", "ours"),
    [
        ("sd", d.StableDiffusionPAGPipeline, "mid", "mid_block"),
        ("sd3", d.StableDiffusion3PAGPipeline, r"blocks\.0\.attn$", "transformer_blocks.0.attn"),
    ],
)
def test_the_example_equals_diffusers_perturbed_attention(pag, name, cls, theirs, ours, guidance):
    arguments = {"prompt": [tiny.PROMPT, "horse beside cow"], "guidance_scale": guidance}
    peer = cls.from_pipe(tiny.CASES[name].pipe(), pag_applied_layers=theirs)
    peer.set_progress_bar_config(disable=True)
    expected = generate(name, pipe=peer, pag_scale=3.0, **arguments)
    found = distance(generate(name, pag(layers=ours), **arguments), expected)
    plain = distance(generate(name, **arguments), expected)
    assert found < 1e-5 < plain / 100


@pytest.mark.parametrize("name", [each for each in tiny.FIRST_OF_EACH_FAMILY if each != "sana"])
def test_the_example_acts_on_every_family_that_has_attention_within_the_picture(pag, name):
    plain = generate(name)
    assert distance(generate(name, pag()), plain) > 1e-3
    assert distance(generate(name, pag(scale=0)), plain) < 1e-6


@pytest.mark.parametrize("name", ["sd3", "wan", "qwen-image"])
def test_the_example_gives_the_same_under_a_guider_as_in_the_classic_pipeline(pag, name):
    with diffattn.attach(pipe := TWINS[name].pipe(), pag()):
        found = TWINS[name].run(pipe, tiny.PROMPT)
    assert distance(found, generate(name, pag())) < 1e-3 * distance(found, generate(name))


@pytest.mark.parametrize("name", ["sd", "z-image", "flux", "wan", "wan 2.2"])
def test_guidance_is_added_once_and_whole_whether_branches_are_batched_or_run_in_turn(name):
    seen, terms = [], []

    def add(now, positive):
        assert distance(positive, now.run(now.inputs.only("positive"))) < 1e-4
        terms.append(torch.randn_like(positive))
        return terms[-1]

    keep = steering(after_step=lambda now, s: None if now.step else seen.append(s.prediction))
    generate(name, keep, prompt=[tiny.PROMPT, "cow"])
    generate(name, keep, steering(add_guidance=add), prompt=[tiny.PROMPT, "cow"])
    assert len(terms) == 2
    assert distance(seen[1] - seen[0], terms[0]) < 1e-4


@pytest.mark.parametrize("name", ["sd", *IN_TURN])
def test_every_hook_reaches_the_positive_branch_of_its_own_step(name):
    found, expected = [], {}

    def run(now, result=None):
        found.append((now.step, now.run(now.inputs.only("positive"))))
        return result

    hooks = steering(
        change_inputs=lambda now: run(now, now.inputs),
        before_step=run,
        before_evaluation=run,
        add_guidance=lambda now, positive: expected.update({now.step: positive}),
        change_prediction=run,
        after_step=lambda now, _: run(now),
    )
    assert torch.equal(generate(name, hooks), generate(name))
    assert len(found) == 2 * (2 + 3 * len(tiny.CASES[name].evaluations))
    assert max(distance(each, expected[step]) for step, each in found) < 1e-4


def test_a_changed_negative_pass_does_not_lead_to_an_unchanged_positive_one():
    late = steering(before_evaluation=lambda now: now.inputs.at(0).only("positive"))
    with pytest.raises(ModelError, match="before any other change"):
        generate("wan", late)


@pytest.mark.parametrize("name", WITH_TEXT)
def test_a_word_edit_with_no_more_than_edits_touches_only_the_word(name):
    expected = generate(name, Reweight({"cow": 2}, branch="both"))
    assert distance(generate(name, _Double(["cow"])), expected) < 1e-5


@pytest.mark.parametrize("name", ["sd", *IN_TURN])
@pytest.mark.parametrize(
    "hooks",
    [
        {"edits": lambda call: call.find(["cow", "hors"]).positions[:0]},
        {"before_step": lambda now: now.find(["hors"])},
        {"before_step": lambda now: now.watch(now.inputs, lambda call: call.find("hors"))},
    ],
)
def test_a_word_that_no_prompt_has_raises(name, hooks):
    with pytest.raises(PromptError, match=r"'hors' is not in the prompt.*'horse'") as caught:
        generate(name, steering(**hooks))
    assert caught.value.field == "Steer"
    assert "Steer" in caught.value.__notes__[0]


@pytest.mark.parametrize("name", ["sd", "wan"])
@pytest.mark.parametrize(
    ("word", "others", "prompt"),
    [
        ("cat", [], [tiny.PROMPT, "a cat"]),
        ("blurry", [], tiny.PROMPT),
        ("cat", [RegionalPrompts({"a cat": (0, 0, 0.5, 1)})], tiny.PROMPT),
        ("cat", [Emphasis(grammar="a1111")], "a [cow:cat:0.5]"),
    ],
)
def test_a_word_may_be_in_only_some_rows_regions_or_steps(name, word, others, prompt):
    found = generate(name, _Double([word]), *others, prompt=prompt)
    assert distance(found, generate(name, *others, prompt=prompt)) > 1e-5


def test_a_word_may_be_only_in_the_text_of_a_side_pass():
    found = []

    def watch(now):
        inputs = now.inputs.only("positive").with_text(now.encode("a cat"))
        now.watch(inputs, lambda call: found.append(call.find(["cat"]).positions))

    generate("flux", steering(before_step=watch))
    assert min(map(len, found)) > 0


def test_required_words_lets_other_words_be_missing():
    class Lenient(_Double):
        def required_words(self):
            return self.words[:1]

    assert torch.equal(generate("sd", Lenient(["cow", "cat"])), generate("sd", _Double(["cow"])))


def ones(*shape, **options):
    return torch.ones(shape, **options)


def attended(q, k, v, *_):
    return v, q[..., 0]


def fail(*_):
    raise ZeroDivisionError("mine")


WRONG_EDITS = [
    (lambda a: Bias((0, 1), ones(3)), r"`amount` .* shape \(3,\), and must broadcast to \(1, 2, "),
    (lambda a: Bias((0,), ones(1, 1, 1, 1, 1)), "shape"),
    (lambda a: Bias((0,), ones(1, dtype=torch.bool)), "floating-point.*torch.bool"),
    (lambda a: Bias((0,), ones(1, device="meta")), "device meta. Make it on cpu"),
    (lambda a: Bias((0,), [1.0]), "floating-point.*list"),
    (lambda a: Bias((-1,), ones(1)), "whole numbers from 0"),
    (lambda a: Bias((0, 0), ones(1)), "different"),
    (lambda a: Observe((a.k.shape[2],), print), "whole numbers from 0"),
    (lambda a: Gain(torch.tensor([0]), ones(1)), "whole numbers"),
    (lambda a: Gain((0,), ones(3, 1, 1)), "`factor`"),
    (lambda a: Weight((0,), ones(a.q.shape[2], 1)), "`factor`"),
    (lambda a: Scale(ones(a.q.shape[3])), "`factor`"),
    (lambda a: Channels(ones(1, 2), ones(1, 1)), "`keys`"),
    (lambda a: ExtraKeys(a.k, a.v[:, :, :1]), "`v`"),
    (lambda a: ExtraKeys(a.k, a.v, query_bias=ones(a.q.shape[2])), "`query_bias`"),
    (lambda a: ExtraKeys(a.k, a.v, channels=Channels(ones(1, 1), ones(3, 1))), "`keys`"),
    (lambda a: Inputs(lambda q, k, v: (q, k[:, :, 1:], v)), "`k`"),
    (lambda a: Inputs(lambda q, k, v: q), "return q, k and v"),
    (lambda a: Output(lambda out, _: out.transpose(1, 2)), "`out`"),
    (lambda a: Probe((0,), lambda _: [Bias((0,), ones(3))]), "`amount`"),
    (lambda a: Probe((0,), lambda _: [Bias((1,), ones(1))]), "of its own keys"),
    (lambda a: Kernel(lambda q, k, v, *_: (v, q), "mine"), "`lse`"),
    (lambda a: Kernel(lambda q, k, v, *_: v, "mine"), "log-sum-exp"),
    (lambda a: a.q, "not an edit"),
]


@pytest.mark.parametrize(("edit", "message"), WRONG_EDITS)
def test_an_edit_that_does_not_fit_names_its_processor_among_several(edit, message):
    wrong = steering(edits=lambda call: [edit(call.attention)])
    with pytest.raises(SettingError, match=message) as caught:
        generate("flux", Reweight({"cow": 2}), wrong, _Double(["horse"]))
    assert caught.value.field == "Steer"
    assert "Steer's " in str(caught.value)


def test_a_correction_that_does_not_fit_names_its_processor_and_not_the_kernels(guide):
    wrong = steering(edits=lambda call: [Correct(lambda found: (call.picture, 1.0, found.out))])
    with pytest.raises(SettingError, match="`residual` of Steer's Correct"):
        generate("flux", guide["OwnRow"](**FORCED), wrong)


@pytest.mark.parametrize("kind", [Gain, Bias, Weight])
@pytest.mark.parametrize("two", [2, 2.0, 2 * ones(1, dtype=torch.float64), 2 * ones(1).half()])
def test_numbers_of_any_precision_make_the_same_edit(kind, two):
    given, plain = (steering(edits=lambda _, x=x: [kind([1], x)]) for x in (two, 2 * ones(1)))
    assert distance(generate("flux", given), generate("flux", plain)) < 1e-6


@pytest.mark.parametrize(
    ("hook", "result"),
    [
        ("change_inputs", lambda now: None),
        ("change_inputs", lambda now: now.inputs.only("positive")),
        ("before_step", lambda now: now.latents[:, :, 0]),
        ("add_guidance", lambda now, positive: positive.to("meta")),
        ("change_prediction", lambda now, prediction: None),
        ("change_prediction", lambda now, prediction: prediction[1:]),
        ("after_step", lambda now, stepped: stepped.latents.long()),
    ],
)
def test_a_hooks_result_that_does_not_fit_names_the_hook(hook, result):
    with pytest.raises(SettingError, match=f"The result of Steer.{hook} "):
        generate("sd", steering(**{hook: result}))


HOOKS = ["edits", "start", "holding", "layer_kinds", "change_inputs", "before_step", "after_step"]
FAILING_EDITS = [
    Inputs(fail),
    Output(fail),
    Observe((0,), fail),
    Probe((0,), lambda _: map(fail, [0])),
    Kernel(fail, "mine"),
    Kernel(attended, "mine", audit=fail),
    Kernel(lambda *given: Attended(*attended(*given), correct=fail), "mine"),
]


@pytest.mark.parametrize(
    "hooks",
    [
        *({name: fail} for name in [*HOOKS, "add_guidance", "change_prediction"]),
        *({"edits": lambda _, edit=edit: [edit]} for edit in FAILING_EDITS),
    ],
)
def test_an_exception_of_ones_own_keeps_its_traceback_and_names_the_processor(hooks):
    with pytest.raises(ZeroDivisionError) as caught:
        generate("flux", Reweight({"cow": 2}), steering(**{"edits": lambda _: ()} | hooks))
    assert caught.value.__notes__ == ["This was raised in the method Steer."]
    assert traceback.extract_tb(caught.tb)[-1].name == "fail"


def test_an_exception_within_anothers_side_pass_names_only_the_processor_that_raised_it():
    regions = RegionalPrompts({"a cat": (0, 0, 0.5, 1)})
    mine = steering(edits=lambda call: call.batch.chosen and fail())
    with pytest.raises(ZeroDivisionError) as caught:
        generate("flux", regions, mine)
    assert caught.value.__notes__ == ["This was raised in the method Steer."]


@pytest.mark.parametrize("name", ["sd", "sd3", "z-image", "hunyuan video", "mochi", *IN_TURN])
def test_the_guides_kernel_equals_attention_with_a_mask_and_stacks(guide, name):
    def masked(call):
        row = torch.arange(math.prod(call.geometry.grid)) // call.geometry.grid[2]
        others = (call.picture.start, call.attention.q.shape[2] - call.picture.stop)
        apart = F.pad(torch.where(row[:, None] == row, 0, -math.inf), (0, 0, *others))
        return [Bias(range(call.picture.start, call.picture.stop), apart)]

    mask = steering(edits=masked, layer_kinds=lambda: ("self", "joint"))
    expected = generate(name, mask, _Double(["cow"]))
    assert distance(generate(name, guide["OwnRow"](**FORCED), _Double(["cow"])), expected) < 1e-4
    assert distance(generate(name, _Double(["cow"])), expected) > 1e-3


@pytest.mark.parametrize("name", ["sd", *IN_TURN])
def test_the_guides_other_methods_act(guide, name):
    for method in (guide["OwnTile"](**FORCED), guide["Leftwards"]("cow")):
        assert distance(generate(name, method), generate(name)) > 1e-3


def test_a_kernel_that_states_no_density_still_has_its_error_reported():
    class Itself(Sparse):
        def attend(self, sparse, q, k, v):
            return Attended(v, sparse.scale * (q * k).sum(-1))

    with diffattn.attach(pipe := tiny.shared_pipe("wan"), Itself(**FORCED)) as run:
        tiny.CASES["wan"].run(pipe, num_inference_steps=1)
    assert "Itself: off dense attention by" in str(run.report())


def test_a_sparse_method_that_forgets_the_log_sum_exp_is_told_so():
    class Forgets(Sparse):
        def attend(self, sparse, q, k, v):
            return v

    with pytest.raises(SettingError, match=r"Forgets.attend must return Attended\(out, lse\)"):
        generate("sd3", Forgets(**FORCED))


@pytest.mark.parametrize("name", ["sd", *IN_TURN])
def test_methods_of_ones_own_stack_in_bfloat16(guide, pag, name):
    pipe = tiny.CASES[name].pipe().to(torch.bfloat16)
    stack = [_Double(["cow"]), guide["OwnRow"](**FORCED), pag(scale=1)]
    found = generate(name, *stack, pipe=pipe)
    assert found.isfinite().all()
    assert distance(found.float(), generate(name, *stack[:2], pipe=pipe).float()) > 1e-3
