"""The verdicts, from the benchmark that measures them to the places that show them."""

import re
import subprocess
import sys

import numpy as np
import pytest
import torch

from benchmarks import rig
from benchmarks.verdicts import __main__ as benchmark
from benchmarks.verdicts import editing, layout, pages, results, sparse, trials, truth, words
from benchmarks.verdicts.measures import MEASURES, NO_VERDICT, NOT_TESTABLE, PLAIN, Measure
from benchmarks.verdicts.results import Result, Scores
from diffattn import BlockSparse, Piecewise, Rectified
from diffattn.extend import Workflow
from diffattn.recipe import verdicts
from tests.command import command  # noqa: F401
from tests.public_names import built_in_methods
from training import judge
from training.scenes import PICTURES, Item

RED_CIRCLE, BLUE_SQUARE = Item("red", "circle"), Item("blue", "square")
NOISE = np.random.default_rng(0).normal(size=(400, 1))


def result(at_floor, own, claim="{}% were right", groups=16, method="DeLeak", **more):
    noise = NOISE[:groups] - NOISE[:groups].mean()
    return Result.of(method, "flux", Scores(claim, at_floor + 0 * noise, own + noise, **more))


def test_every_method_is_measured_or_says_why_not():
    measured = {each.method for each in MEASURES} - {PLAIN}
    assert sorted([*measured, *NOT_TESTABLE, *NO_VERDICT]) == sorted(built_in_methods())
    assert {name for names in pages.RECOMMENDED.values() for name in names} <= measured
    assert {each.method for each in results.read()} <= {*measured, PLAIN}


@pytest.mark.parametrize("model", trials.WORLDS)
def test_the_report_shares_no_prompt_or_seed_with_the_tuning(model):
    tune, report = (trials.Bed(model, 96, split).trials(2) for split in ("tune", "report"))
    assert len({seed for trial in report for seed in trial.seeds}) == 96
    assert not {trial.prompt for trial in tune} & {trial.prompt for trial in report}
    assert max(trial.seeds.stop for trial in tune) < min(trial.seeds.start for trial in report)


def test_an_interval_counts_prompts_and_not_their_seeds():
    own = NOISE.repeat(5, axis=1)
    found = Result.of("A", "dit", Scores("{}", 0 * own, own))
    assert (found.pairs, found.groups) == (2000, 400)
    assert (found.high - found.low) / 2 == pytest.approx(1.96 * NOISE.std() / 20, abs=0.01)


def test_a_pair_counts_only_if_both_of_its_sides_can_be_scored():
    at_floor = np.array([[1, np.nan], [3, 50], [np.nan, np.nan]])
    own = np.array([[2, 90], [6, np.nan], [70, 70]])
    found = Result.of("A", "dit", Scores("{}", at_floor, own))
    assert (found.pairs, found.groups, found.at_floor, found.own) == (2, 2, 2, 4)


@pytest.mark.parametrize(
    ("found", "verdict", "ending"),
    [
        ([result(30, 60)], "helps", "60% were right, against 30% without it."),
        ([result(30, 30.1)], "inconclusive", "which may be chance."),
        ([result(30, 60, groups=4)], "inconclusive", "which may be chance."),
        ([result(30, 60, less_is_better=True)], "harms", "so it harms."),
        ([result(30, 60), result(50, 20)], "harms", "against 50% without it, so it harms."),
        ([result(30, 30), result(20, 50)], "inconclusive", "which may be chance."),
    ],
)
def test_the_intervals_decide_the_verdict_and_its_sentence(found, verdict, ending):
    assert pages.standing("DeLeak", found) == verdict
    assert pages.summary("DeLeak", found).endswith(ending)


@pytest.mark.parametrize(
    ("before", "after", "right", "outcome"),
    [(40, 19, 50, "met"), (40, 21, 50, "missed"), (40, 19, 49, "missed"), (0, 0, 50, "missed")],
)
def test_deleak_must_halve_leaks_and_keep_right_pictures(before, after, right, outcome):
    found = [
        result(before, after, words.LEAKED, less_is_better=True),
        result(50, 50, words.RIGHT_IF_LEAKY),
        result(50, right, words.RIGHT),
    ]
    assert re.search(rf"`DeLeak`.*\|\**{outcome}", pages.targets_table(found))


def test_leaky_prompts_are_selected_on_seeds_that_are_not_scored(monkeypatch):
    def plain(model, chosen):
        """Draw true pictures, in which the fourth and sixth swap a colour and a shape."""
        tried.extend(chosen)
        items = [trial.prompt[0] for trial in chosen]
        for n in (3, 5):
            items[n] = items[n]._replace(shape=chosen[n].prompt[1].shape)
        clips = torch.stack([truth.picture(model, [(item, 0)]) for item in items])
        return trials.Run(model, chosen, clips[:, None])

    tried = []
    monkeypatch.setattr(trials, "plain", plain)
    chosen = words.leaky(trials.Bed("dit", 4))
    assert [trial.prompt for trial in chosen] == [tried[3].prompt, tried[5].prompt]
    assert not {x for each in tried for x in each.seeds} & {x for t in chosen for x in t.seeds}


def test_an_object_is_in_place_only_in_its_own_half():
    def share(*boxes):
        middles = torch.tensor(boxes).view(2, 2, 2).mean(1) * PICTURES.size
        nearest = torch.cdist(middles, truth.centres("dit")).argmin(1).tolist()
        picture = truth.picture("dit", [*zip(prompt, nearest, strict=True)])
        return layout.share_in_place(prompt, judge.find_objects(PICTURES, picture))

    prompt = RED_CIRCLE, BLUE_SQUARE
    assert (share(*layout.places(prompt)), share(*layout.places(prompt)[::-1])) == (1, 0)


def test_an_edit_counts_only_if_nothing_else_changed():
    def scored(first, place):
        after = truth.picture("dit", [(first, 0), (BLUE_SQUARE, place)])[0]
        return editing.is_recoloured_in_place("dit", (RED_CIRCLE, BLUE_SQUARE), before, after)

    before = truth.picture("dit", [(RED_CIRCLE, 0), (BLUE_SQUARE, -1)])[0]
    green = RED_CIRCLE._replace(colour="green")
    assert [scored(green, -1), scored(green, -2), scored(RED_CIRCLE, -1)] == [1, 0, 0]


def test_dropping_gets_no_less_density_than_the_method_beside_it():
    torch.manual_seed(0)
    sample, method = rig.random_sample((8, 8, 8), 1, 16), Rectified(**rig.EVERYWHERE)
    corrected, report = rig.run(sample, [method])
    density = report.entries[0].density
    floor = rig.run(sample, [sparse.dropping(density, 512, method)])[1].entries[0].density
    assert density <= floor < density + 1 / 32

    uncorrected, report = rig.run(sample, sparse.other_floors([method])[sparse.UNCORRECTED])
    assert report.entries[0].density == density
    assert not torch.allclose(uncorrected, corrected, atol=1e-3)


def test_the_benchmark_survives_a_failure_and_replaces_only_what_it_measured(
    tmp_path, monkeypatch, capsys
):
    def broken(method, bed):
        raise RuntimeError("It broke.")

    measures = [Measure("NAG", broken, 4, "dit"), Measure("Reweight", words.reweighted, 4, "dit")]
    monkeypatch.setattr(benchmark, "MEASURES", measures)
    monkeypatch.setattr(trials, "cache_folder", None)
    other, out = result(1, 2, method="Regions"), tmp_path / "results.json"
    results.record([other], out)
    results.record([other._replace(method="Reweight", model="dit")], out)
    with pytest.raises(SystemExit, match="These failed: NAG"):
        benchmark.main(["--out", str(out)])
    assert "It broke." in capsys.readouterr().err
    kept, new = results.read(out)
    assert (kept, new.method, new.pairs, new.own > new.at_floor) == (other, "Reweight", 4, True)
    assert benchmark.chosen(benchmark.parse(["--missing", "--out", str(out)])) == measures[:1]


def test_a_plain_run_is_drawn_once(tmp_path, monkeypatch):
    @trials.shared
    def drawn(value, **_):
        calls.append(value)
        return torch.tensor(value)

    calls = []
    monkeypatch.setattr(trials, "cache_folder", tmp_path)
    assert [drawn(1), drawn(2), drawn(1), drawn(1, width=8)] == [1, 2, 1, 1]
    assert calls == [1, 2, 1]


def test_the_list_names_every_method_on_one_screen_without_torch():
    script = (
        "import sys; from diffattn.cli import app; app(['list'], standalone_mode=False);"
        "assert 'torch' not in sys.modules"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert len(printed.splitlines()) <= 32
    assert max(map(len, printed.splitlines())) <= 100
    recommended, research = printed.split("Research methods")
    for name, cls in built_in_methods().items():
        is_research = name in verdicts.groups()["Research methods"]
        label = name + "*" * issubclass(cls, Workflow)
        assert label in (research if is_research else recommended).replace(",", "").split()
        assert is_research or verdicts.summary(cls) in " ".join(recommended.split())


def test_the_list_has_a_methods_figures_or_why_there_are_none(diffattn):
    def printed(cls):
        return " ".join(diffattn("list", cls.__name__)[1].split())

    (own,) = pages.by_model("Piecewise", results.read()).values()
    assert all(pages.in_full(each) in printed(Piecewise) for each in own)
    assert NO_VERDICT["BlockSparse"] in printed(BlockSparse)


def test_a_users_class_does_not_borrow_the_evidence_of_its_namesake():
    assert verdicts.summary(type("Piecewise", (), {})) == "Its effect has not been measured."
    assert verdicts.summary(Piecewise).startswith("On V-JEPA 2")
