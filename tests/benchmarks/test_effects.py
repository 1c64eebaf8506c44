"""The instruments of `benchmarks.effects`."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.effects import __main__ as effects
from benchmarks.effects import entropy, intervals, piecewise, trials
from diffattn import EntropyScale, Piecewise
from training.scenes import Item

TRIAL = trials.Trial((Item("red", "circle", "left"),), range(2))


@pytest.mark.parametrize("model", trials.WORLDS)
def test_the_report_shares_no_prompt_or_seed_with_the_tuning(model):
    tune, report = (
        trials.usual_trials(model, 2, trials.Options(split, 200, (model,), Path()))
        for split in ("tune", "report")
    )
    assert len({seed for trial in report for seed in trial.seeds}) >= 200
    assert not {trial.prompt for trial in tune} & {trial.prompt for trial in report}
    assert max(trial.seeds.stop for trial in tune) < min(trial.seeds.start for trial in report)


def test_an_interval_counts_prompts_and_not_their_seeds():
    by_prompt = np.random.default_rng(1).normal(size=(400, 1))
    middle, low, high = intervals.interval(by_prompt.repeat(5, axis=1))
    assert middle == pytest.approx(by_prompt.mean())
    assert (high - low) / 2 == pytest.approx(1.96 * by_prompt.std() / 20, rel=0.05)
    assert intervals.share(np.ones((50, 4))) == "100.0% [98, 100]"


def test_the_gauge_scales_as_entropy_scale_does_and_measures_the_result():
    def drawn(*processors):
        return trials.generate("dit", TRIAL, processors, width=24, height=24, num_inference_steps=1)

    plain, scaled = entropy._Gauge(scales=False), entropy._Gauge(scales=True)
    assert torch.equal(drawn(plain), drawn())
    assert torch.equal(drawn(scaled), drawn(EntropyScale()))
    assert plain.entropies().shape == (2, 5)
    # The first block has the same inputs in both runs, and smaller logits spread its attention.
    assert (plain.entropies()[:, 0] < scaled.entropies()[:, 0]).all()
    assert scaled.entropies().max() < math.log(6 * 6 + 16)


def test_dropping_no_block_is_dense_attention(monkeypatch):
    def drawn(*processors):
        return trials.generate("video", TRIAL, processors, num_inference_steps=1)

    dropping = piecewise._Dropping(1 / 8, min_tokens=0)
    dense, sparse = drawn(), drawn(Piecewise(1 / 8, min_tokens=0))
    assert (sparse - dense).norm() < (drawn(dropping) - dense).norm()
    monkeypatch.setattr(piecewise, "exact_block_count", lambda _, blocks: blocks)
    torch.testing.assert_close(drawn(dropping), dense, atol=1e-4, rtol=0)


def test_the_command_prints_tables_and_draws_sheets(tmp_path, capsys):
    effects.main(["reweight", "maps", "--pairs", "2", "--model", "dit", "--out", str(tmp_path)])
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines()]
    areas = {row[2]: float(row[3]) for row in rows if "demo:dit, its phrase" in row}
    assert areas["0"] < areas["1"] < areas["4"]
    assert {file.name for file in tmp_path.iterdir()} == {"reweight-dit-phrase.png", "maps-dit.png"}
