"""The newer families, and models that are known only by probing, against the oracle."""

import functools

import pytest

import diffattn
from diffattn import NAG, DeLeak, DiffAttnError, Maps, Piecewise, Regions, Reweight
from tests import oracle
from tests.checks import distance
from tests.tiny.newer import NEWER
from tests.tiny.undescribed import UNDESCRIBED

JOBS = NEWER | UNDESCRIBED
WITH_WORDS = [name for name in JOBS if name != "latte"]
WITH_SOFTMAX = [name for name in JOBS if name != "sana video"]


@functools.cache
def prepared(name):
    """The pipeline, a call with prompts of two lengths where it takes them, and its result."""
    job = JOBS[name]
    pipe, prompts = job.pipe(), [*oracle.PROMPTS] if job.takes_list else oracle.PROMPTS[0]
    run = functools.partial(job.run, pipe, prompts, oracle.NEGATIVE if job.takes_negative else None)
    return pipe, run, run()


def edited(name, *processors):
    pipe, run, _ = prepared(name)
    with diffattn.attach(pipe, *processors) as attachment:
        return run(), attachment.report()


@pytest.mark.parametrize("name", WITH_WORDS)
def test_an_edit_lands_on_the_words_keys_in_its_branch_and_on_no_others(name):
    pipe, run, plain = prepared(name)
    expected = oracle.with_ramp(pipe, run, JOBS[name].grid)
    assert distance(expected, plain) > 1e-4
    assert distance(edited(name, oracle.Ramp())[0], expected) < 0.02 * distance(expected, plain)


@pytest.mark.parametrize("name", WITH_WORDS)
def test_watching_changes_nothing_and_gives_maps_of_the_whole_picture(name):
    maps = Maps(["cow"])
    result, _ = edited(name, Reweight({"cow": 1}), maps)
    assert distance(result, prepared(name)[2]) < 1e-5
    assert maps["cow"].shape[-2:] == JOBS[name].grid[1:]


@pytest.mark.parametrize("name", WITH_SOFTMAX)
def test_piecewise_is_exact_in_one_block_and_close_in_many(name):
    errors = []
    for block_size in (256, 4):
        sparse = Piecewise(0.5, min_tokens=0, warmup_layers=0, block_size=block_size)
        result, report = edited(name, sparse)
        assert report.entries[0].density is not None
        errors.append(distance(result, prepared(name)[2]))
    assert errors[0] < 1e-5 < errors[1] < 0.1


@pytest.mark.parametrize("name", NEWER)
def test_words_regions_and_sparsity_stack(name):
    stack = (
        Reweight({"spotted": 2}),
        Regions({"cow": (0, 0, 0.5, 1)}),
        DeLeak(["cow", "spotted"], preset="compact"),
    )
    dense, report = edited(name, *stack)
    assert all(entry.layers for entry in report.entries)
    sparse, _ = edited(name, *stack, Piecewise(0.5, min_tokens=0, block_size=256))
    assert distance(sparse, dense) < 0.02 * distance(dense, prepared(name)[2])


def test_methods_that_run_the_denoiser_themselves_need_a_description():
    with pytest.raises(DiffAttnError, match=r"NAG .*inputs.*register"):
        edited("cogview4", NAG("blurry"))
