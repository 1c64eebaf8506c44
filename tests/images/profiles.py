"""Display P3, as an ICC profile and as a formula."""

import struct

import numpy as np
from PIL import ImageCms

# Its red, green and blue in XYZ under D50, and its linear values as sRGB's.
PRIMARIES = {
    b"rXYZ": (0.51512, 0.24120, -0.00105),
    b"gXYZ": (0.29198, 0.69225, 0.04189),
    b"bXYZ": (0.15710, 0.06657, 0.78407),
}
TO_SRGB = np.array([(1.22494, -0.22494, 0), (-0.04206, 1.04206, 0), (-0.01964, -0.07864, 1.09827)])


def _display_p3():
    """sRGB's profile, whose curves it shares, with other primaries and another name."""
    data = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    for tag, xyz in PRIMARIES.items():
        (start,) = struct.unpack_from(">I", data, data.index(tag) + 4)
        struct.pack_into(">3i", data, start + 8, *(round(65536 * each) for each in xyz))
    names = (name.encode("utf-16-be") for name in ("sRGB built-in", "Display P3   "))
    return bytes(data).replace(*names)


DISPLAY_P3 = _display_p3()


def p3_to_srgb(pixels):
    x = pixels / 255
    linear = (np.where(x < 0.04045, x / 12.92, ((x + 0.055) / 1.055) ** 2.4) @ TO_SRGB.T).clip(0, 1)
    return 255 * np.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
