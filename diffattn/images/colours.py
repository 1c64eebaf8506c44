"""From a picture's own colour profile to sRGB, in which models draw and outputs are saved."""

import io

import numpy as np
from PIL import Image, ImageCms

from diffattn.errors import SettingError
from diffattn.images.reading import say, terms

_SRGB_PRIMARIES = (1, 2)  # in a HEIC's numbered profile: BT.709, or none stated
_PROBE = Image.fromarray((51 * np.indices((6, 6, 6))).astype(np.uint8).T.reshape(6, 36, 3).copy())


def in_srgb(picture: Image.Image, name: str) -> Image.Image:
    """Of mode L, RGB, RGBA or CMYK. It is returned as it is if there is nothing to convert."""
    if not (embedded := picture.info.get("icc_profile")):
        if picture.info.get("nclx_profile", {}).get("color_primaries", 1) not in _SRGB_PRIMARIES:
            fact = f"{name} has wide or HDR colours but no ICC profile"
            if terms().tidy_pictures and terms().levels == "auto":
                raise SettingError(
                    f"{fact}, and would come out pale. Export it in sRGB, or set `levels` to fixed "
                    "to take its values as they are."
                )
            say(f"{fact}, and is taken as sRGB.")
        return picture
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(embedded))
        is_grey = profile.profile.xcolor_space.strip() == "GRAY"
        mode = "CMYK" if picture.mode == "CMYK" else "L" if is_grey else "RGB"
        transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        say(f"{name} has a colour profile that cannot be used, and is taken as sRGB.")
        return picture
    probe = _PROBE.convert(mode)
    if np.abs(np.asarray(transform.apply(probe), int) - probe.convert("RGB")).max() <= 1:
        return picture  # one of the many profiles of sRGB itself
    label = " ".join((profile.profile.profile_description or "unnamed").split())[:60]
    if not terms().tidy_pictures:
        say(f"{name} has the colour profile {label!r}, which is ignored without `tidy_pictures`.")
        return picture
    say(f"{name} is converted from the colour profile {label!r} to sRGB.")
    converted = transform.apply(picture if picture.mode == mode else picture.convert(mode))
    if picture.mode == "RGBA":
        converted.putalpha(picture.getchannel("A"))
    return converted
