"""Pictures and masks as people have them."""

import numpy as np
import pytest
import torch
from PIL import Image

from diffattn.errors import SettingError
from diffattn.extend import Settings
from diffattn.images.pictures import Picture, inline, read_mask, read_picture

PIXELS = np.random.default_rng(0).integers(0, 256, (7, 13, 3), dtype=np.uint8)
HOLE = np.zeros((7, 13), bool)
HOLE[1:4, 2:9] = True


def saved(picture, path, **options):
    picture.save(path, **options)
    return path


def with_alpha(colours, opaque):
    return Image.fromarray(np.dstack([colours, opaque * 255]).astype(np.uint8))


@pytest.mark.parametrize(
    "source",
    [PIXELS, PIXELS / 255, PIXELS.astype(np.uint16) * 257, torch.tensor(PIXELS).permute(2, 0, 1)],
    ids=["bytes", "floats", "16-bit", "channels first"],
)
def test_arrays(source):
    assert np.array_equal(read_picture(source), PIXELS)


def test_exif_rotation_turns_pictures_and_masks(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    photo = saved(Image.fromarray(PIXELS), tmp_path / "photo.png", exif=exif)
    mask = saved(Image.fromarray(HOLE), tmp_path / "mask.png", exif=exif)
    assert np.array_equal(read_picture(photo), np.rot90(PIXELS, -1))
    assert np.array_equal(read_picture(read_picture(photo)), np.rot90(PIXELS, -1))
    assert np.array_equal(read_mask(mask), np.rot90(HOLE, -1) * 255)


@pytest.mark.parametrize("suffix", [".png", ".tiff"])
def test_grey_of_16_bits_is_scaled_and_not_clipped(tmp_path, suffix):
    deep = Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257)
    picture = read_picture(saved(deep, tmp_path / f"deep{suffix}"))
    assert np.array_equal(picture, PIXELS[..., :1].repeat(3, -1))


def test_what_is_transparent_becomes_white(tmp_path):
    expected = np.where(HOLE[..., None], 255, PIXELS)
    assert np.array_equal(read_picture(with_alpha(PIXELS, ~HOLE)), expected)
    palette = Image.fromarray(HOLE.astype(np.uint8))
    palette.putpalette([200, 10, 30, 0, 0, 0])
    picture = read_picture(saved(palette, tmp_path / "palette.png", transparency=1))
    assert np.array_equal(picture, np.where(HOLE[..., None], 255, (200, 10, 30)))


MASKS = {
    "one bit": Image.fromarray(HOLE),
    "labels": Image.fromarray(HOLE.astype(np.uint8)),
    "16-bit": Image.fromarray((HOLE * 60000 + 300).astype(np.uint16)),
    "blue on black": Image.fromarray((HOLE[..., None] * (0, 0, 255)).astype(np.uint8)),
    "black strokes on nothing": with_alpha(PIXELS * 0, HOLE),
    "an erased photograph": with_alpha(PIXELS, ~HOLE),
    "a drawing with a clear margin": with_alpha(
        np.dstack([HOLE * 255] * 3), np.indices(HOLE.shape)[0] < 6
    ),
}


@pytest.mark.parametrize("kind", MASKS)
def test_masks(tmp_path, kind):
    assert np.array_equal(read_mask(saved(MASKS[kind], tmp_path / "mask.png")), HOLE * 255)


def test_a_scaled_mask_keeps_its_thinnest_stroke():
    mask = np.zeros((600, 901), bool)
    mask[305, 100:200] = True
    assert read_mask(mask, (30, 20)).getbbox() == (3, 10, 7, 11)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: read_mask(HOLE * 0), "is empty"),
        (lambda: read_mask(with_alpha(PIXELS, HOLE * 0)), "is empty"),
        (lambda: read_mask(HOLE, (7, 13)), "is 13x7 and does not fit the picture, which is 7x13"),
        (lambda: read_picture("absent.png"), "picture absent.png: No such file"),
        (lambda: read_picture(__file__), "not a PNG"),
        (lambda: read_picture(inline(Image.fromarray(PIXELS))[:122]), "the picture: .*truncated"),
        (lambda: read_picture(PIXELS * 1.0), "between 0 and 1"),
        (lambda: read_picture(np.zeros((2, 8, 8, 3))), "height, width"),
        (lambda: read_picture(None), "should be a path"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(SettingError, match=message):
        mistake()


def test_a_picture_setting_survives_json(tmp_path):
    class Example(Settings):
        image: Picture

    stored = Example.model_validate_json(Example(image=PIXELS).model_dump_json())
    assert np.array_equal(read_picture(stored.image), PIXELS)
    assert Example(image=tmp_path / "a.png").image == str(tmp_path / "a.png")
