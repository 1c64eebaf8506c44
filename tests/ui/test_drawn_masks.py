"""A mask on the page means what was drawn, and an uploaded one what its user says."""

import json

import numpy as np
import pytest

from diffattn.images.masks import DoubtfulMask
from diffattn.images.pictures import inline, read_mask
from tests.images.test_files_as_saved import SQUARE
from tests.images.test_levels import ON_WHITE

pytest.importorskip("gradio", reason="the page needs the ui extra")

from diffattn.ui.composing.media import Sketch, inline_mask


@pytest.mark.filterwarnings("error")
def test_a_drawn_mask_may_cover_most_of_the_picture():
    drawn = json.dumps(inline(ON_WHITE.convert("RGBA")))
    value = Sketch("mask", "Mask", shape="mask").from_browser(drawn)
    assert np.array_equal(read_mask(value), ~SQUARE * 255)


def test_an_uploaded_black_on_white_mask_offers_both_parts(tmp_path):
    ON_WHITE.save(file := tmp_path / "mask.png")
    with pytest.raises(DoubtfulMask) as caught:
        inline_mask(file)
    for part, expected in zip(caught.value.parts, (SQUARE, ~SQUARE), strict=True):
        assert np.array_equal(read_mask(inline_mask(file, part)), expected * 255)
