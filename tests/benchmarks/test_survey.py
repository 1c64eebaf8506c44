"""The survey's stored results are today's, and what it says works does so rightly."""

import csv
import functools
import inspect
import types

import pytest
import torch

import diffattn
from benchmarks.survey.__main__ import RESULTS
from benchmarks.survey.denoisers import build, classes
from benchmarks.survey.trials import WORD, WORKS, finding, predicted
from diffattn.core.probe.inputs import text_name
from diffattn.extend.tensors import map_tensors
from tests import oracle
from tests.checks import distance

with RESULTS.open(encoding="utf-8") as file:
    STORED = {row["denoiser"]: row for row in csv.DictReader(file)}
CLASSES = {cls.__name__: cls for cls in classes()}
GRIDS = {
    "Kandinsky3UNet": (1, 12, 20),  # its first attention is a level down
    # These tell no grid, and their tokens count as one row.
    "JoyImageEditPlusTransformer3DModel": (1, 1, 60),
    "SanaWMLTX2RefinerTransformer3DModel": (1, 1, 72),
}
INFERRED = [
    name
    for name, row in STORED.items()
    if name in CLASSES
    and (row["is_described"], row["words"]) == ("False", WORKS)
    and row["medium"] in ("picture", "video")
]


@pytest.mark.parametrize("name", sorted(CLASSES.keys() & STORED.keys()))
def test_a_processor_acts_or_refuses_as_stored(name):
    found = finding(CLASSES[name])
    assert "WRONG" not in str(found)
    assert list(map(str, found)) == list(STORED[name].values())


@pytest.mark.parametrize("name", INFERRED)
def test_the_probe_finds_the_word_and_the_grid(name):
    specimen = build(CLASSES[name])
    run, inputs = functools.partial(predicted, specimen), specimen.inputs
    latents = next(iter(inspect.signature(specimen.model.forward).parameters))
    text = text_name(inputs)

    def with_other_word(x):
        x, axis = x.clone(), 0 if x.ndim == 2 else 2 if x.shape[1] == 1 else 1
        x.select(axis, WORD).neg_()
        return x

    noise = {latents: map_tensors(torch.cos, inputs[latents])}
    word = {text: map_tensors(with_other_word, inputs[text])}
    pipe = types.SimpleNamespace(transformer=specimen.model)
    others = (functools.partial(run, **changes) for changes in (noise, word))
    plain, expected = run(), oracle.with_ramp(pipe, run, GRIDS.get(name, specimen.grid), *others)
    with diffattn.attach(specimen.model, oracle.Ramp(word=WORD)):
        assert distance(run(), expected) < 0.02 * distance(plain, expected)
