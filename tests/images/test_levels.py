"""Pictures and masks whose white is not the largest value of their format."""

import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageFilter

from diffattn import Recipe
from diffattn.errors import SettingError
from diffattn.images.pictures import inline, read_mask, read_picture, read_rgba
from diffattn.images.reading import ReadOptions, using_options
from diffattn.images.regions import Region
from tests.images.test_files_as_saved import BLOB, NOISE, SQUARE
from tests.images.test_pictures import saved

OTHER = BLOB[..., 0] > 0
ON_WHITE = Image.fromarray(~SQUARE * np.uint8(255))
FIXED = ReadOptions(levels="fixed")


def png_of_16_bits(values, path):
    """Pillow writes only grey ones."""

    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    height, width, channels = np.atleast_3d(values).shape
    header = struct.pack(">IIBB3x", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels])
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    chunks = (b"IHDR" + header, b"IDAT" + rows, b"IEND")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks)))


WRITERS = {
    "png": png_of_16_bits,
    "tiff": lambda values, path: tifffile.imwrite(path, values),
    "big-endian tiff": lambda values, path: tifffile.imwrite(path, values, byteorder=">"),
    "compressed tiff": lambda values, path: tifffile.imwrite(path, values, compression="zlib"),
    "tiled tiff": lambda values, path: tifffile.imwrite(path, values, tile=(16, 16)),
}


def in_bits(values, bits):
    return (values / 255 * (2**bits - 1)).round().astype(np.uint16)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("values", [NOISE, NOISE[..., 0]], ids=["colour", "grey"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14])
def test_fewer_bits_stored_in_16_are_read_at_their_own_brightness(tmp_path, writer, values, bits):
    WRITERS[writer](in_bits(values, bits), file := tmp_path / "deep")
    with pytest.warns(UserWarning, match=f"read as one of {bits} bits.*`levels`"):
        assert (np.asarray(read_picture(file)) == np.atleast_3d(values)).all()
    with using_options(FIXED):
        assert np.asarray(read_picture(file)).max() <= 2 ** (bits - 8)


@pytest.mark.parametrize("colours", [1, 3])
@pytest.mark.parametrize("opaque", [4095, 65535])
def test_12_bits_keep_their_transparency(tmp_path, colours, opaque):
    values = np.dstack([in_bits(NOISE[..., :colours], 12), SQUARE * opaque])
    png_of_16_bits(values, file := tmp_path / "a.png")
    picture = np.asarray(read_rgba(file))
    assert (picture[..., :3] == NOISE[..., :colours]).all()
    assert np.array_equal(picture[..., 3], SQUARE * 255)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("values", [NOISE, NOISE // 8], ids=["bright", "dark"])
def test_a_picture_that_was_widened_to_16_bits_keeps_its_brightness(tmp_path, values):
    png_of_16_bits(values * 257, file := tmp_path / "a.png")
    assert np.array_equal(read_picture(file), values)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("labels", [(1, 2), (2, 2), (1, 120), (40, 80), (100, 100)])
def test_a_mask_without_white_means_all_its_labels(tmp_path, labels, dtype):
    mask = (SQUARE * labels[0] + OTHER * labels[1]).astype(dtype)
    with pytest.warns(UserWarning, match="all but its ground, 20.8% of it"):
        found = read_mask(saved(Image.fromarray(mask), tmp_path / "labels.png"))
    assert np.array_equal(found, (SQUARE | OTHER) * 255)


@pytest.mark.parametrize("quality", [50, 75, 95])
@pytest.mark.parametrize("colour", [(100, 100, 100), (128, 128, 128), (100, 0, 0), (255, 255, 255)])
def test_jpeg_noise_is_no_label(tmp_path, colour, quality):
    disc = np.hypot(*(np.indices((200, 300)) - 90)) < 50
    picture = Image.fromarray((disc[..., None] * colour).astype(np.uint8))
    found = np.asarray(read_mask(saved(picture, tmp_path / "a.jpg", quality=quality))) > 0
    assert (found != disc).mean() < 0.003


def test_hdr_without_a_profile_is_refused_unless_its_levels_are_fixed(tmp_path):
    tags = {"save_nclx_profile": True, "color_primaries": 9, "transfer_characteristics": 16}
    file = saved(Image.new("RGB", (64, 64), (90, 90, 90)), tmp_path / "a.heic", **tags)
    with pytest.raises(SettingError, match=r"^The picture \S+ has wide or HDR colours.*`levels`"):
        read_picture(file)
    with using_options(FIXED), pytest.warns(UserWarning, match="is taken as sRGB"):
        assert np.abs(np.asarray(read_picture(file), int) - 90).max() <= 2


def test_black_on_grey_is_as_doubtful_as_on_white():
    for paper in (100, 160):
        with pytest.raises(SettingError, match="its black part or its white part"):
            read_mask(~SQUARE * paper)
        assert np.array_equal(read_mask(~SQUARE * paper, part="black"), SQUARE * 255)


def test_a_dark_photograph_is_no_mask():
    with pytest.raises(SettingError, match="is empty"):
        read_mask(NOISE // 3)


def test_grey_beside_white_is_refused_until_its_part_is_named():
    mask = SQUARE * 100 + OTHER * 255
    with pytest.raises(SettingError, match="could mean its painted part or its white part"):
        read_mask(mask)
    assert np.array_equal(read_mask(mask, part="painted"), (SQUARE | OTHER) * 255)
    assert np.array_equal(read_mask(mask, part="white"), OTHER * 255)


@pytest.mark.parametrize("radius", [2, 10, 40])
def test_a_feathered_edge_is_no_label(radius):
    sharp = Image.fromarray(SQUARE * np.uint8(255)).resize((800, 600), Image.Resampling.NEAREST)
    soft = sharp.filter(ImageFilter.GaussianBlur(radius))
    assert np.array_equal(read_mask(soft), (np.asarray(soft) > 127) * 255)


def test_black_on_white_is_refused_in_every_form_of_a_picture(tmp_path):
    scan = saved(ON_WHITE.convert("1"), tmp_path / "scan.png")
    with Image.open(scan) as opened:
        for mask in (scan, opened, ON_WHITE, np.asarray(ON_WHITE), Recipe(mask=ON_WHITE).mask):
            with pytest.raises(SettingError, match="black on white"):
                read_mask(mask)
    with using_options(FIXED), pytest.warns(UserWarning, match="its white part, 87.5% of it"):
        assert read_mask(scan).tobytes() == ON_WHITE.tobytes()


@pytest.mark.filterwarnings("error")
def test_a_large_mask_that_is_known_to_be_white_is_taken():
    chosen = read_mask(ON_WHITE, part="white")
    stored = [Recipe(mask=each).mask for each in (chosen, ~SQUARE)]
    for mask in (chosen, ~SQUARE, ~SQUARE * 1.0, *stored):
        assert np.array_equal(read_mask(mask), ~SQUARE * 255)
    drawn = inline(ON_WHITE.convert("RGBA"))  # as the page's canvas gives it
    for region in (Region.of(drawn), Region.of(Region.of(~SQUARE).stored())):
        assert np.array_equal(region.cover((1, 60, 80))[0], ~SQUARE)


def test_the_file_of_a_region_names_its_part(tmp_path):
    file = saved(ON_WHITE, tmp_path / "sky.png")
    with pytest.raises(SettingError, match=r"Write \S+sky.png:black or \S+sky.png:white"):
        Region.of(file)
    for part, expected in (("black", SQUARE), ("white", ~SQUARE)):
        (regions,) = Recipe(processors=f"regions:sky={file}:{part}").processors
        assert regions.regions["sky"] == Region.of(expected)
