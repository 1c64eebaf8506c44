"""Removing private data from the recipe that an output stores, and finding its inputs again.

People share outputs. So a stored recipe has none of their folders, and no pixel that they covered
with a mask or erased. It names each input, and holds a digest by which a replay finds it again.
"""

import contextlib
import hashlib
import itertools
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from diffattn.errors import SettingError
from diffattn.images import reading
from diffattn.images.pictures import inline, is_inline, read_mask, read_picture, read_rgba
from diffattn.recipe import input_files, plugins
from diffattn.recipe.model import Recipe

OUTPUT = "output"  # the key, beside the settings, for what an output knows of its own files
START_NAME = "start.png"  # for a picture that came without a name, and cannot be stored
_PICTURES_SEARCHED = 1000


def paths_of(recipe: Recipe) -> list[str]:
    """List the local files and folders that decide the recipe's result, plugins included."""
    return [
        *input_files.paths_in(recipe.model_dump(mode="json")),
        *plugins.sources_of(recipe.methods),
    ]


def files_read(recipe: Recipe) -> list[Path]:
    """List every local file that the recipe was made from or that running it reads."""
    from diffattn.images.regions import Region  # which imports torch

    settings = input_files.leaves([dict(each) for each in recipe.methods])
    masks = [file for each in settings if isinstance(each, Region) for file in each.files]
    return [file for path in (*paths_of(recipe), *masks) for file in input_files.files_at(path)]


def shareable(settings: dict[str, Any], digests: Mapping[str, str]) -> dict[str, Any]:
    """Return a copy of a recipe's dictionary that is safe to store in a file that gets shared.

    Paths are cut to file names, and the `digests` of those files are added. Embedded pictures lose
    what their user masked or erased.
    """
    names = input_files.bare_names([*digests, *input_files.paths_in(settings)])
    named = {names[path]: digest for path, digest in digests.items()}
    settings = input_files.replaced(settings, lambda text, _: names.get(text, text))
    terms = reading.ReadOptions(
        **{x: settings[x] for x in reading.ReadOptions._fields if x in settings}
    )
    with reading.using_options(terms, quiet=True):
        numbered = (f"start-{number}.png" for number in itertools.count(2))
        unused = (x for x in itertools.chain([START_NAME], numbered) if x not in names.values())
        stand_ins = dict(zip(dict.fromkeys(_covered(settings)), unused, strict=False))
        named |= {name: pixel_digest(text) for text, name in stand_ins.items()}
        settings = _without_hidden(settings, stand_ins)
    return settings | {OUTPUT: {"inputs": named}}


def _covered(settings: dict[str, Any]) -> Iterator[str]:
    """Yield each embedded picture that is used with a mask.

    These must not be stored in an output, since the masked area may be private.
    """
    control, args = settings.get("control") or {}, settings.get("args") or {}
    for each in (settings, settings.get("workflow") or {}, *settings.get("processors", ())):
        if each.get("mask") or (each is settings and args.get("mask_image")):
            yield from filter(is_inline, (each.get("image"), control.get("image")))


def _without_hidden(value: Any, stand_ins: Mapping[str, str]) -> Any:
    """Return a copy of the settings without the pixels that their user meant to hide.

    Embedded pictures in `stand_ins` are replaced by the file names given there. Others lose the
    colours under transparent areas, and masks become black and white.
    """
    if isinstance(value, list):
        return [_without_hidden(each, stand_ins) for each in value]
    if is_inline(value):
        return stand_ins.get(value) or _without_erased(value)
    if not isinstance(value, dict):
        return value
    seen = {}
    if is_inline(value.get("mask")):  # which may be the picture itself, painted on or erased
        mask = read_mask(value["mask"], part=value.get("mask_part"), is_drawn=True)
        seen = {"mask": inline(mask.convert("1")), "mask_part": value.get("mask_part") and "white"}
    if is_inline(image := value.get("image", "")) and image not in stand_ins and _is_clear(image):
        seen["image"] = inline(read_picture(image))  # on white, as the model got it
    return {key: seen.get(key) or _without_hidden(each, stand_ins) for key, each in value.items()}


def _is_clear(text: str) -> bool:
    return read_rgba(text).getchannel("A").getextrema() != (255, 255)


def _without_erased(text: str) -> str:
    """Blank the colours that a picture still has where it is fully transparent."""
    picture = read_rgba(text)
    shown = picture.getchannel("A").point(lambda alpha: 255 * bool(alpha))
    blanked = Image.composite(picture, Image.new("RGBA", picture.size), shown)
    return text if blanked == picture else inline(blanked)


def pixel_digest(source: str | Path) -> str:
    """Return "WxH:hash" of a picture's pixels, to identify a picture that has no file name."""
    picture = read_rgba(source)
    return f"{reading.size_text(picture.size)}:{hashlib.sha256(picture.tobytes()).hexdigest()[:16]}"


def with_paths(settings: dict[str, Any], output: Path) -> dict[str, Any]:
    """Return the settings stored in the file `output`, with paths to its input files filled in.

    An output stores only the name and the hash of each input, so the files are searched for.
    """
    match settings.pop(OUTPUT, None):
        case {"inputs": dict(named)}:
            paths = {name: _found(str(name), str(x), output) for name, x in named.items()}
            return input_files.replaced(settings, lambda text, _: paths.get(text, text))
    return settings


def _found(name: str, digest: str, output: Path) -> str:
    """Search for the file with this name and digest from which `output` was made; return its path.

    If none matches, warn, and return a changed file of that name or else `name` itself.
    """
    size, by_pixels, _ = digest.partition(":")
    places = input_files.candidates(name, digest, output.parent)
    if name.endswith(".py"):  # only the user loads a plugin
        places = (Path(x) for x in plugins.sources_of() if Path(x).name == Path(name).name)
    others = _pictures_of_size(size, output.parent) if by_pixels else ()
    first = None
    for place in itertools.chain(places, others):
        with contextlib.suppress(SettingError), reading.using_options(quiet=True):
            if (pixel_digest if by_pixels else input_files.digest_of)(place) == digest:
                return str(place)
        first = first or (place if place.name == Path(name).name else None)
    if first:
        problem = f"{first} has changed since {output.name} was made, so the result will differ."
    else:
        problem = f"{output.name} needs {name}. Put that in the working folder, or name it anew."
    warnings.warn(problem, stacklevel=2)
    return str(first or name)


def _pictures_of_size(size: str, beside: Path) -> Iterator[Path]:
    paths = (each for folder in (Path(), beside) for each in folder.iterdir())
    for path in itertools.islice(filter(os.path.isfile, paths), _PICTURES_SEARCHED):
        sizes = []
        with contextlib.suppress(Exception), Image.open(path) as picture:
            sizes = [picture.size, picture.size[::-1]]  # its camera may have been turned
        if size in map(reading.size_text, sizes):
            yield path
