"""Every processor on every family, through the stock pipeline's call."""

import functools
import inspect

import pytest
import torch

import diffattn
from diffattn import DiffAttnError
from diffattn.extend import SelectiveProcessor
from diffattn.families import FAMILIES
from tests import conformance, tiny
from tests.checks import check, snapshot
from tests.conformance import EVERY_TRIAL, FOUND, METHODS, QUICK, STACKED, TRIALS, listed
from tests.tiny.newer import NEWER

WITH_WORDS = [name for name, case in tiny.CASES.items() if case.streams]
# Each kind of attention and of guidance, for what depends on no more than that.
EACH_KIND = ("sd", "sd3", "flux", "wan", "cogvideox", "mochi")


def denoiser_class(name):
    return type(tiny.denoiser(tiny.shared_pipe(name))).__name__


def test_every_processor_and_family_takes_part():
    public = {name: getattr(diffattn, name) for name in diffattn.__all__}
    assert EVERY_TRIAL.keys() >= {name for name in public if hasattr(public[name], "edits")}
    ours = FAMILIES.keys() - {"Rig"}  # which the benchmarks register
    newer = {type(job.build().transformer).__name__ for job in NEWER.values()}
    assert set(map(denoiser_class, tiny.CASES)) | newer == ours
    firsts = sorted(map(denoiser_class, tiny.FIRST_OF_EACH_FAMILY))
    assert firsts == sorted(set(map(denoiser_class, tiny.CASES)))


@functools.cache
def stock(name):
    return tiny.CASES[name].run(tiny.shared_pipe(name), **QUICK)


def stacked(name):
    return [each for each in conformance.fitting(name) if each in STACKED]


def conforms(name, names, prompt=tiny.PROMPT, **arguments):
    case, pipe = tiny.CASES[name], tiny.shared_pipe(name)
    active, reference, marked_up = conformance.stack_of(case, names)
    marked = {"prompt": marked_up(prompt)}
    plain = stock(name) if prompt == tiny.PROMPT and not arguments else None
    first = check((case, pipe), active, reference, prompt, marked, plain, **QUICK, **arguments)
    return active, marked, first


@pytest.mark.parametrize("processor", TRIALS)
@pytest.mark.parametrize("name", tiny.FIRST_OF_EACH_FAMILY)
def test_each_equals_the_reference_or_is_refused(name, processor):
    case, pipe, trial = tiny.CASES[name], tiny.shared_pipe(name), TRIALS[processor]
    if processor not in conformance.fitting(name):
        with pytest.raises(DiffAttnError, match=r"needs .*(linear|no text|video model)"):
            diffattn.attach(pipe, *listed(trial.active(case))).detach()
        return
    words = ["Reweight", "Maps"] if processor in METHODS and case.streams else []
    active, marked, first = conforms(name, [processor, *words])
    if processor in METHODS and name in EACH_KIND:  # the others are stacked below
        with diffattn.attach(pipe, *active):
            assert torch.equal(case.run(pipe, **marked, **QUICK), first)
        with diffattn.attach(pipe, *listed(trial.neutral(case))):
            assert torch.equal(case.run(pipe, **QUICK), stock(name))


@pytest.mark.parametrize(
    ("name", "processor"),
    [(name, each) for each in FOUND for name in FOUND[each].cases or tiny.FIRST_OF_EACH_FAMILY],
)
def test_each_found_trial_holds_or_is_refused(name, processor):
    case, pipe, trial = tiny.CASES[name], tiny.shared_pipe(name), FOUND[processor]
    if reason := conformance.refusal(name, trial):
        with (
            pytest.raises(DiffAttnError, match=reason),
            diffattn.attach(pipe, *listed(trial.active(case))),
        ):
            case.run(pipe, **QUICK)
    elif trial.check:
        trial.check(name)
    else:
        conforms(name, [processor], **trial.arguments)


@pytest.mark.parametrize(
    ("name", "processor"), [(name, each) for each in FOUND for name in FOUND[each].stacked_on]
)
def test_each_found_trial_stacks_and_can_be_neutral(name, processor):
    case, pipe, trial = tiny.CASES[name], tiny.shared_pipe(name), FOUND[processor]
    before = snapshot(pipe)
    conforms(name, [processor, *trial.stacked_with], **trial.arguments)
    assert snapshot(pipe) == before
    if trial.neutral:
        with diffattn.attach(pipe, *listed(trial.neutral(case))):
            assert torch.equal(case.run(pipe, **QUICK), stock(name))


@pytest.mark.parametrize("name", tiny.CASES)
def test_the_stack_equals_the_reference_repeats_and_leaves_nothing_behind(name):
    case, pipe, names = tiny.CASES[name], tiny.shared_pipe(name), stacked(name)
    plain, before = stock(name), snapshot(pipe)
    active, marked, first = conforms(name, names)
    with diffattn.attach(pipe, *active):
        for _ in range(2):
            assert torch.equal(case.run(pipe, **marked, **QUICK), first)
    assert snapshot(pipe) == before
    with diffattn.attach(pipe, *(TRIALS[each].neutral(case) for each in names)):
        assert torch.equal(case.run(pipe, **QUICK), plain)


@pytest.mark.parametrize("name", [n for n in tiny.FIRST_OF_EACH_FAMILY if n in WITH_WORDS])
def test_several_prompts_of_unequal_length_with_several_outputs_each(name):
    parameters = inspect.signature(tiny.shared_pipe(name).__call__).parameters
    (copies,) = (each for each in parameters if each.endswith("_per_prompt"))
    prompts = [tiny.PROMPT, "horse beside cow"]
    conforms(name, stacked(name), prompts, **{copies: 2})


@pytest.mark.parametrize("name", WITH_WORDS)
def test_a_word_lies_where_changing_it_changes_the_embeddings(name):
    case, pipe = tiny.CASES[name], tiny.CASES[name].pipe()
    for part, module in pipe.components.items():
        if part.startswith("text_encoder") and module is not None:
            for path, weight in module.named_parameters():
                if path.endswith((".o.weight", "o_proj.weight", "out_proj.weight")):
                    weight.zero_()  # now no token hears of another
    texts, found = [], []

    def keep_text(model, args, kwargs):
        names = inspect.signature(model.forward).parameters
        texts.append({**dict(zip(names, args, strict=False)), **kwargs}[case.text_input])

    class Finder(SelectiveProcessor):
        def edits(self, call):
            if call.layer.kind != "self":
                keys = call.find(["cow"])
                rows = zip(call.batch.rows, keys.members[..., 0], strict=True)
                is_cow = [each for row, each in rows if row.branch == "positive"]
                found.extend(
                    torch.tensor(keys.positions)[each > 0] - call.text.start for each in is_cow
                )
            return ()

    tiny.denoiser(pipe).register_forward_pre_hook(keep_text, with_kwargs=True)
    longer = ["A  horse {} and cows", "a cat and the brown horse and a cat"]
    case.run(pipe, [each.format("cat") for each in longer], **QUICK)
    other, texts[:] = texts[0], []
    with diffattn.attach(pipe, Finder()):
        case.run(pipe, [each.format("cow") for each in longer], **QUICK)
    row = 2 * case.evaluations[0].index("+")
    changed = (texts[0][row] - other[row]).abs().amax(-1).nonzero().flatten()
    assert found[0].tolist() == changed.tolist() != []
