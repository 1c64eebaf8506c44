import json

import numpy as np
import pytest
import torch
from PIL import Image

from diffattn import DiffAttnError
from diffattn.extend import Settings
from diffattn.images.regions import Region

LEFT, RIGHT = (0, 0, 0.5, 1), (0.5, 0, 1, 1)
CORNER = np.array([[1, 0, 0], [0, 0, 0]], bool)


class Holder(Settings):
    region: Region


@pytest.mark.parametrize(
    ("given", "grid", "cover"),
    [
        (LEFT, (1, 1, 3), [1, 0.5, 0]),
        ("0, 0, .5, 0.5", (1, 2, 2), [1, 0, 0, 0]),
        (["0", "0", "0.25", "1"], (2, 1, 2), [0.5, 0, 0.5, 0]),
        ([(0, 0, 0.25, 1), (0.75, 0, 1, 1)], (1, 1, 4), [1, 0, 0, 1]),
        (CORNER, (1, 1, 2), [1 / 3, 0]),
        (torch.from_numpy(CORNER), (1, 2, 6), [1, 1, *[0] * 10]),
        ({1: RIGHT, 0: LEFT}, (3, 1, 2), [1, 0, 0.5, 0.5, 0, 1]),
        ({0: CORNER, 0.6: RIGHT}, (3, 1, 2), [1 / 3, 0, 0, 1, 0, 1]),
    ],
)
def test_each_form_covers_its_tokens_and_survives_json(given, grid, cover):
    held = Holder(region=given)
    assert held.region.cover(grid).flatten().tolist() == pytest.approx(cover, abs=1e-5)
    assert Holder(**json.loads(held.model_dump_json())) == held == Holder(**held.model_dump())


def test_a_mask_outlives_its_file(tmp_path):
    Image.fromarray(CORNER).save(tmp_path / "mask.png")
    stored = Holder(region=str(tmp_path / "mask.png")).model_dump_json()
    (tmp_path / "mask.png").unlink()
    assert Holder(**json.loads(stored)) == Holder(region=CORNER)


def test_a_small_part_keeps_one_token():
    region = Region.of([(0, 0, 0.375, 1), (0.8, 0.1, 0.82, 0.2)])
    assert region.tokens((1, 1, 4)).flatten().tolist() == [True, True, False, True]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((0, 0, 256, 512), "not in pixels"),
        ((-0.1, 0, 1, 1), "from 0 to 1"),
        ((0, 0, float("nan"), 1), "from 0 to 1"),
        ((0.5, 0, 0.5, 1), "empty"),
        (np.zeros((4, 4)), "empty"),
        ((0, 0, 1), "a region is a box"),
        ([], "a region is a box"),
        (None, "a region is a box"),
        ({0: LEFT, 2: RIGHT}, "fractions of the clip"),
        ({}, "fractions of the clip"),
        ("no such file.png", "Cannot read"),
    ],
)
def test_mistakes_are_explained(given, message):
    with pytest.raises(DiffAttnError, match=message):
        Holder(region=given)
