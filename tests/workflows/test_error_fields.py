"""An error about a workflow's picture or mask names that setting."""

import pytest
from PIL import Image

import diffattn
from diffattn.errors import SettingError
from diffattn.workflows.sizes import read_and_crop

PICTURE, EMPTY = Image.new("RGB", (32, 16), "red"), Image.new("L", (32, 16))
CORNER = EMPTY.copy()
CORNER.paste(255, (0, 0, 4, 4))


@pytest.mark.parametrize(
    ("image", "mask", "field", "message"),
    [
        ("missing.png", CORNER, "image", "Cannot read the picture"),
        (PICTURE, "missing.png", "mask", "Cannot read the mask"),
        (PICTURE, EMPTY, "mask", "is empty"),
        (PICTURE, CORNER, "mask", "marks nothing in the middle"),
    ],
)
@pytest.mark.filterwarnings("ignore:The picture is cropped")
def test_the_error_names_the_picture_at_fault(image, mask, field, message):
    with pytest.raises(SettingError, match=message) as caught:
        read_and_crop(diffattn.Inpaint(), image, mask, {"width": 16, "height": 16})
    assert caught.value.field == field
