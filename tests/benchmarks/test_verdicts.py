"""The verdicts, from the benchmark that writes them to the places that show them."""

import pytest

from benchmarks.verdicts import __main__ as benchmark
from benchmarks.verdicts.measures import MEASURES
from diffattn import Reweight
from diffattn.recipe import verdicts
from diffattn.recipe.verdicts import Verdict
from tests.command import command  # noqa: F401
from tests.public_names import built_in_methods


def test_every_measure_has_a_verdict_on_each_of_its_models():
    assert MEASURES.keys() <= built_in_methods().keys()
    wanted = {
        (name, f"demo:{x}", each.text) for name, each in MEASURES.items() for x in each.models
    }
    assert {each[:3] for each in verdicts.read(verdicts.FILE)} == wanted


@pytest.mark.parametrize(
    ("low", "high", "effect"), [(1, 5, "helps"), (0, 5, "shows no effect"), (-5, -1, "harms")]
)
def test_the_interval_decides(low, high, effect):
    assert Verdict("A", "demo:dit", "%", 8, 50, 52, low, high).effect == effect


def test_the_benchmark_replaces_only_what_it_measured(tmp_path):
    (out := tmp_path / "verdicts.json").write_bytes(verdicts.FILE.read_bytes())
    benchmark.main(["Reweight", "--model", "dit", "--pairs", "4", "--out", str(out)])
    (new,) = set(verdicts.read(out)) - set(verdicts.read(verdicts.FILE))
    assert (new.method, new.pairs, new.own > new.plain) == ("Reweight", 4, True)
    assert len(verdicts.read(out)) == len(verdicts.read(verdicts.FILE))


def test_the_list_shows_them(diffattn):
    printed = " ".join(diffattn("list", "reweight")[1].split())
    assert verdicts.of(Reweight)
    assert all(each.change in printed for each in verdicts.of(Reweight))
