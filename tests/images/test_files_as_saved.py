"""Pictures and masks as phones and editors save them give what clean ones give, or are refused."""

import struct
import subprocess
import sys
import warnings
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageDraw

from diffattn.errors import SettingError
from diffattn.images import reading
from diffattn.images.pictures import inline, read_mask, read_picture, read_rgba
from tests.images.profiles import DISPLAY_P3, p3_to_srgb
from tests.images.test_pictures import PIXELS, saved, with_alpha

SQUARE = np.zeros((60, 80), bool)
SQUARE[10:30, 40:70] = True
NOISE = np.random.default_rng(0).integers(0, 256, (60, 80, 3))
LINES = np.full((60, 80, 3), 255)
LINES[::7], LINES[:, ::9] = 0, 0
BLOB = np.zeros((60, 80, 3), int)
BLOB[35:55, 5:25] = 255


def drawn(colour, ground):
    return Image.fromarray(np.where(SQUARE[..., None], colour, ground).astype(np.uint8))


@pytest.mark.parametrize("suffix", [".png", ".tiff", ".webp", ".heic"])
def test_display_p3_is_converted_and_that_is_said(tmp_path, suffix):
    exact = {"quality": -1, "chroma": 444, "matrix_coefficients": 0} if suffix == ".heic" else {}
    file = tmp_path / f"photo{suffix}"
    saved(Image.fromarray(PIXELS), file, icc_profile=DISPLAY_P3, lossless=True, **exact)
    with pytest.warns(UserWarning, match="from the colour profile 'Display P3' to sRGB"):
        picture = read_picture(file)
    assert np.abs(picture - p3_to_srgb(PIXELS)).max() <= 2 < np.abs(picture - PIXELS * 1.0).max()
    assert not picture.info


def test_a_profile_spares_transparency_data_and_the_users_own_image():
    own = with_alpha(NOISE, SQUARE)
    own.info["icc_profile"] = DISPLAY_P3
    with pytest.warns(UserWarning, match="converted"):
        assert np.array_equal(read_rgba(own).getchannel("A"), SQUARE * 255)
    assert (own.info["icc_profile"], np.array_equal(own.convert("RGB"), NOISE)) == (DISPLAY_P3, 1)
    assert np.array_equal(read_picture(own.convert("RGB"), is_data=True), NOISE)


@pytest.mark.filterwarnings("error")
def test_clean_files_are_read_without_a_word(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    photo = saved(Image.fromarray(PIXELS).convert("RGBA"), tmp_path / "a.png", icc_profile=srgb)
    assert np.array_equal(read_picture(photo), PIXELS)
    for colour in (255, (255, 0, 0), (0, 0, 255)):
        file = saved(drawn(colour, (0, 0, 0)), tmp_path / "mask.jpg", quality=70)
        assert ((np.asarray(read_mask(file)) > 0) != SQUARE).mean() < 0.01


def test_a_heic_without_its_extra_names_that(tmp_path):
    file = saved(Image.fromarray(PIXELS), tmp_path / "photo.heic")
    code = "import sys; sys.modules['pillow_heif'] = None; import diffattn.images.pictures as p; "
    command = [sys.executable, "-c", code + f"p.read_picture({str(file)!r})"]
    assert "pip install '.[heif]'" in subprocess.run(command, capture_output=True, text=True).stderr


def test_a_heic_held_upright_is_turned_once(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    file = saved(drawn(255, (0, 0, 0)), tmp_path / "IMG_1.HEIC", exif=exif.tobytes(), quality=95)
    assert np.array_equal(read_mask(file), np.rot90(SQUARE, -1) * 255)


@pytest.mark.parametrize("suffix", [".heic", ".avif", ".jpg", ".webp"])
@pytest.mark.parametrize("share", [0.1, 0.7])
def test_a_cut_off_file_is_refused(tmp_path, suffix, share):
    file = saved(Image.fromarray(NOISE.astype(np.uint8)), tmp_path / f"a{suffix}")
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    with pytest.raises(SettingError, match="Cannot read the picture"):
        read_picture(file)


def test_what_is_ignored_is_said(tmp_path):
    first, second = drawn(255, (0, 0, 0)), drawn(0, (255, 0, 0))
    files = {
        "first is taken": saved(first, tmp_path / "a.gif", save_all=True, append_images=[second]),
        "cannot be used": saved(first, tmp_path / "a.png", icc_profile=b"damaged"),
        "become white": with_alpha(NOISE, SQUARE),
    }
    for message, file in files.items():
        with pytest.warns(UserWarning, match=message):
            read_picture(file)
    with pytest.warns(UserWarning, match="shades of grey"):
        read_mask(np.linspace(0, 1, 64)[None])
    with pytest.warns(UserWarning, match="its white part, 60.0% of it"):
        read_mask(saved(Image.fromarray(np.indices((60, 80))[1] < 48), tmp_path / "left.png"))


def test_the_erased_part_of_line_art_is_taken_and_named():
    with pytest.warns(UserWarning, match=r"its erased part, 12\.5% of it"):
        assert np.array_equal(read_mask(with_alpha(LINES, ~SQUARE)), SQUARE * 255)


DOUBTFUL = {
    "a white sheet with a hole": (with_alpha(BLOB * 0 + 255, ~SQUARE), "erased"),
    "white on black, with a hole": (with_alpha(BLOB, ~SQUARE), "erased"),
    "a cut-out": (with_alpha(NOISE, SQUARE | (BLOB[..., 0] > 0)), "painted"),
    "black on white": (drawn(0, (255,) * 3), "black"),
    "light grey on white": (drawn(200, (255,) * 3), "painted"),
    "red on white": (drawn((255, 0, 0), 255), "painted"),
    "pink on white": (drawn((255, 150, 150), 255), "painted"),
    "red on line art": (drawn((255, 0, 0), LINES), "painted"),
}


@pytest.mark.parametrize("kind", DOUBTFUL)
def test_a_mask_that_could_mean_two_things_is_refused_until_its_part_is_named(kind):
    mask, part = DOUBTFUL[kind]
    with pytest.raises(SettingError, match=f"could mean its {part} part or"):
        read_mask(mask)
    expected = SQUARE | (BLOB[..., 0] > 0) if kind == "a cut-out" else SQUARE
    assert np.array_equal(read_mask(mask, part=part), expected * 255)


def test_strokes_of_a_faint_brush_count():
    layer = Image.new("RGBA", (80, 60))
    ImageDraw.Draw(layer).rectangle((40, 10, 69, 29), (255, 0, 0, 90))
    with pytest.warns(UserWarning, match="painted part"):
        assert np.array_equal(read_mask(layer), SQUARE * 255)


def test_within_a_job_nothing_is_said_twice():
    with warnings.catch_warnings(record=True, action="always") as said, reading.using_options():
        for _ in range(2):
            with reading.using_options():
                read_picture(with_alpha(NOISE, SQUARE))
    assert len(said) == 1


def claiming(width, height, path):
    """A PNG whose header claims this size."""
    data = bytearray(saved(Image.new("L", (1, 1)), path).read_bytes())
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    return path


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(16385, 16385), (60_000, 60_000), (70_000, 1)])
def test_huge_dimensions_are_refused_from_the_header(tmp_path, size):
    before = Image.MAX_IMAGE_PIXELS
    with pytest.raises(SettingError, match="beyond the limit of 268,435,456 pixels"):
        read_picture(claiming(*size, tmp_path / "a.png"))
    assert before == Image.MAX_IMAGE_PIXELS


@pytest.mark.filterwarnings("error")
def test_the_largest_photograph_of_a_phone_is_within_the_limit(tmp_path):
    with pytest.raises(SettingError, match="truncated"):
        read_picture(claiming(16320, 12240, tmp_path / "a.png"))


def test_inline_text_holds_nothing_of_the_camera(tmp_path):
    exif = Image.Exif()
    exif[0x010F] = "a maker"
    file = saved(Image.fromarray(PIXELS), tmp_path / "a.png", exif=exif)
    assert inline(read_picture(file)) == inline(Image.fromarray(PIXELS))
