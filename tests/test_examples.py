"""The scripts in examples/, on the bundled models."""

import runpy
import sys

import imageio.v3 as iio
import pytest
import torch

from diffattn import Recipe
from tests import ROOT
from tests.command import largest_difference, pixels
from training import judge
from training.scenes import PICTURES


@pytest.fixture
def example(tmp_path, monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_own_pipeline(example):
    assert "Regions" in example("own_pipeline.py")
    clip = torch.tensor(pixels("placed.png")).movedim(-1, 0)[None] / 255
    found = judge.find_objects(PICTURES, clip)
    sides = {(each.colour, each.centres[0][0] < PICTURES.size / 2) for each in found}
    assert sides == {("red", True), ("blue", False)}


def test_fast_video(example):
    assert "density" in example("fast_video.py", "demo:video-large", "2")
    assert iio.imread("fast.mp4", plugin="FFMPEG").shape[1:] == (128, 128, 3)


def test_new_method(example):
    example("new_method.py")
    stored = Recipe.read("sharp.png")
    assert stored.processors[0].words == ["red"]
    stored.changed(processors=[]).run().save("plain.png")
    assert largest_difference("plain.png", "sharp.png") > 0


def test_perturbed_attention(example):
    example("perturbed_attention.py")
    Recipe.read("pag.png").changed(processors=[]).run().save("plain.png")
    assert largest_difference("plain.png", "pag.png") > 0
